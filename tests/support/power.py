"""Records the file operations under a folder, and rebuilds every state that a power cut could leave.

A file's data survives only if the file was flushed. Each change to a folder survives or not on its own,
until that folder is flushed. What a failed flush covered is lost for good, as on Linux.
"""

import itertools
import os
import stat
import threading

_OPERATIONS = ("open", "pwrite", "write", "fsync", "replace", "rename", "link", "unlink", "mkdir", "rmdir")


class Recorder:
    def __init__(self, root, patch, *, skip_flush=None, fail=None):
        """`skip_flush` is the number of a flush to drop. `fail` is an operation's number and an errno."""
        self._root, self._skip_flush, self._fail = str(root), skip_flush, fail
        self._real = {name: getattr(os, name) for name in _OPERATIONS}
        self._lock, self._held, self._spoiled = threading.RLock(), [], set()
        self._data, self._entries, self._pending = {}, {}, {}
        self._top = self._node(self._root)
        self.operations = self.flushes = self.acknowledged = 0
        self.failed = None
        self.states = {}  # each state, with the newest save that had been acknowledged while it was possible
        for name in _OPERATIONS:
            patch.setattr(os, name, lambda *args, name=name, **kwargs: self._call(name, *args, **kwargs))

    def close(self):
        for descriptor in self._held:
            os.close(descriptor)

    def acknowledge(self, number):
        self.acknowledged = number
        self._cut()

    def _node(self, path):
        self._held.append(self._real["open"](path, os.O_RDONLY))  # so that its inode number is never reused
        status = os.fstat(self._held[-1])
        if stat.S_ISDIR(status.st_mode):
            self._entries.setdefault(status.st_ino, {})
        return status.st_ino

    def _call(self, name, first, *args, **kwargs):
        path = os.readlink(f"/proc/self/fd/{first}") if isinstance(first, int) else os.fspath(first)
        if not path.startswith(self._root) or (name == "open" and not args[0] & os.O_CREAT):
            return self._real[name](first, *args, **kwargs)
        with self._lock:
            self.operations += 1
            if self._fail and self._fail[0] == self.operations:
                self.failed = name
                if name == "fsync":
                    self._spoiled.add(self._node(path))
                    self._spoiled -= self._entries.keys()
                raise OSError(self._fail[1], os.strerror(self._fail[1]))
            result = None if name == "fsync" else self._real[name](first, *args, **kwargs)
            if name == "fsync":
                self._flush(path)
            elif name in ("replace", "rename"):
                self._change({path: None, args[0]: self._node(args[0])})
            elif name in ("unlink", "rmdir"):
                self._change({path: None})
            elif name == "link":
                self._change({args[0]: self._node(path)})
            elif name in ("open", "mkdir") and not path.endswith(("-draft", ".lock")):  # readers ignore those
                self._change({path: self._node(path)})
            self._cut()
            return result

    def _change(self, paths):
        (folder,) = {os.stat(os.path.dirname(path)).st_ino for path in paths}
        self._pending.setdefault(folder, []).append({os.path.basename(path): node for path, node in paths.items()})

    def _flush(self, path):
        node = self._node(path)
        if node in self._entries or os.path.getsize(path):  # an empty file has nothing to lose
            self.flushes += 1
            if self.flushes == self._skip_flush or node in self._spoiled:
                return
        if node in self._entries:
            for change in self._pending.pop(node, ()):
                self._entries[node].update(change)
        else:
            with open(path, "rb") as file:
                self._data[node] = file.read()

    def _outcomes(self, node):
        if node not in self._entries:
            return {self._data.get(node, b"")}
        outcomes, pending = set(), self._pending.get(node, [])
        for survivors in itertools.product((False, True), repeat=len(pending)):
            entries = dict(self._entries[node])
            for change in itertools.compress(pending, survivors):
                entries.update(change)
            choices = [[(name, each) for each in self._outcomes(child)] for name, child in entries.items() if child]
            outcomes.update(map(frozenset, itertools.product(*choices)))
        return outcomes

    def _cut(self):
        self.states.update(dict.fromkeys(self._outcomes(self._top), self.acknowledged))


def rebuild(state, folder):
    folder.mkdir()
    for name, content in state:
        (folder / name).write_bytes(content) if isinstance(content, bytes) else rebuild(content, folder / name)

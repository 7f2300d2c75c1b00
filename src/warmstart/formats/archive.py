"""Zips and tars. One that is no format of its own is a folder, with a checkpoint somewhere inside."""

from __future__ import annotations

import contextlib
import posixpath
import re
import tarfile
from collections.abc import Callable, Mapping

from warmstart.core.index import Index
from warmstart.core.source import Source
from warmstart.errors import CorruptError, FormatError, UnsupportedError, listing, printable
from warmstart.formats import model_files, table
from warmstart.formats.contracts import File, Folder, Opener, Zip
from warmstart.formats.zip import Archive
from warmstart.stores.listed import ListedPath, Listing
from warmstart.stores.views import Window, buffered

_OBJECTS_PER_MEMBER = 16
_MOST_SHOWN = 100
_TAR_BLOCK_BYTES = 512
_HEAD_BYTES = 4096
# The formats whose first bytes are enough to tell a member that has no suffix from the other things in an archive.
_TELLING = ("warmstart", "safetensors", "npy", "pickle", "GGUF", "HDF5", "msgpack")
_ZIPPED_ARRAYS = re.compile(rb"PK\x03\x04.{26}[^\0]*?(\.npy|/data\.pkl)", re.DOTALL)  # by its first member's name


def _is_litter(name: str) -> bool:
    """Tell what macOS adds to an archive."""
    return name.startswith("__MACOSX/") or posixpath.basename(name).startswith(("._", ".DS_Store"))


def read_zip(file: File) -> Index:
    archive = Archive(file.source)
    zipped = Zip(archive, file.opener, [name for name in archive.infos if not name.startswith("__MACOSX/")])
    return file.opener.read_zip(zipped)


def read_zipped_files(zipped: Zip) -> Index:
    sizes = {name: zipped.archive.infos[name].file_size for name in zipped.names}
    index = _read_files(zipped.name, sizes, zipped.open, zipped.opener)
    index.checksummed |= zipped.archive.checksummed
    return index


def read_tar(file: File) -> Index:
    source, members = file.source, _tar_members(file.source)
    if members.keys() >= {"storages", "tensors", "pickle"}:
        from warmstart.formats.torch import tar

        return tar.read_index(source, members)

    def open_member(name: str) -> Source:
        if members[name].issparse():
            raise UnsupportedError(f"its member {printable(name)!r} is sparse. Unpack the archive first.")
        member = Window(source, members[name].offset_data, members[name].size).packed_in(source)
        member.name = f"{source.name}/{printable(name)}"
        return member

    return _read_files(file.name, {name: info.size for name, info in members.items()}, open_member, file.opener)


def _tar_members(source: Source) -> dict[str, tarfile.TarInfo]:
    """List the files, and the links that lead to one of them."""
    members, links = {}, {}
    try:
        with tarfile.open(fileobj=buffered(source), mode="r:") as archive:
            for info in archive:
                source.allowance.spend(objects=_OBJECTS_PER_MEMBER)
                name = posixpath.normpath(info.name)
                if info.isreg():
                    members[name] = info
                elif info.islnk() or info.issym():
                    start = posixpath.dirname(name) if info.issym() else ""
                    links[name] = posixpath.normpath(posixpath.join(start, info.linkname))
            stop_bytes = archive.offset
    except tarfile.TarError as error:
        raise CorruptError(f"its tar archive is cut short or damaged ({error}). Fetch the file again.") from None
    # tarfile takes a damaged header for the end of the archive.
    is_torch = "pickle" in members
    if not is_torch and any(source.read(stop_bytes, _TAR_BLOCK_BYTES)):
        raise CorruptError(f"its tar archive is damaged at byte {stop_bytes}. Fetch the file again.")
    return members | {name: members[target] for name, target in links.items() if target in members}


def _read_files(name: str, sizes: Mapping[str, int], open_member: Callable[[str], Source], opener: Opener) -> Index:
    members = {posixpath.normpath(f"/{each}").strip("/"): each for each in sizes if not _is_litter(each)}
    opened: dict[str, Source] = {}
    read: set[str] = set()

    def open_once(key: str) -> Source:
        read.add(key)
        if key not in opened:
            opened[key] = open_member(members[key])
        return opened[key]

    top = ListedPath(Listing(name, {key: sizes[member] for key, member in members.items()}, open_once))
    folder = Folder(top, top.entries(), opener)
    while len(folder.entries) == 1 and folder.folders and not _is_checkpoint(folder):
        folder = folder.below(folder.folders[0])
    names = None if _is_checkpoint(folder) else _checkpoints_in(folder)
    read.clear()  # so far, members have only been looked at
    index = opener.read_place(folder.place) if names is None else _read_several(folder, names)
    index.details.unread = [key for key in members if key not in read][:_MOST_SHOWN] or None
    return index


def _is_checkpoint(folder: Folder) -> bool:
    """Tell whether a folder's layout says what to read in it."""
    if any(name in model_files.MODEL_FILES or model_files.is_index(name) for name in folder.files):
        return True
    if any(name.endswith(".weights.json") for name in folder.files):
        return True
    return folder.opener.knows_layout(folder)


def _is_checkpoint_file(folder: Folder, name: str) -> bool:
    """Go by the suffix, since a look at a compressed member unpacks all of it. Without one, go by the first bytes."""
    if "." in name:
        return name.endswith(model_files.SUFFIXES)
    with contextlib.closing(folder.place.child(name).open()) as source:
        file = File(source, folder.opener, bytes(source.read(0, min(_HEAD_BYTES, source.size_bytes))), None)
        return bool(_ZIPPED_ARRAYS.match(file.head)) or any(
            format.sniff(file) for format in table.FILES if format.name in _TELLING
        )


def _checkpoints_in(folder: Folder) -> list[str]:
    names = [name for name in model_files.without_companions(folder.files) if _is_checkpoint_file(folder, name)]
    for name in folder.folders:
        below = folder.below(name)
        names += [name] if _is_checkpoint(below) else [f"{name}/{each}" for each in _checkpoints_in(below)]
    return names


def _read_several(folder: Folder, names: list[str]) -> Index:
    """One checkpoint is the tree. Several, as stable-baselines3 keeps, become its branches."""
    names = names or (folder.files if len(folder.entries) == 1 else [])
    if not names:
        raise FormatError(f"{folder.name} is an archive with no checkpoint in it. It holds: {listing(folder.entries)}.")
    model_files.check_none_is_a_shard(folder.place, names)
    parts = {name: folder.opener.read_place(folder.place.child(name)) for name in names}
    if len(parts) == 1:
        return parts[names[0]]
    stems = [posixpath.splitext(name)[0] for name in names]
    keys = stems if len(set(stems)) == len(stems) else names
    tree = {key: part.tree for key, part in zip(keys, parts.values())}
    return Index.of(folder.name, "archive", tree, *parts.values())

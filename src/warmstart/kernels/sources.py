"""Everything besides the device that an OpenCL binary depends on: source, included headers and options."""

from __future__ import annotations

import codecs
import hashlib
import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

_INCLUDE = re.compile(rb'(?:^[ \t]*#[ \t]*include\b|__has_include\s*\()\s*(?:["<]([^">\n]+)[">])?', re.MULTILINE)
_COMMENT = re.compile(rb'("(?:\\.|[^"\\\n])*"|<[^<>\s]*>)|/\*.*?\*/|//[^\n]*', re.DOTALL)
_FORCED_OPTIONS = ("PYOPENCL_BUILD_OPTIONS", "POCL_EXTRA_BUILD_FLAGS")


class _SourceFile(NamedTuple):
    text: bytes
    folder: str  # where its own includes are looked for first


def fingerprint(source: bytes, options: Sequence[str], default_folders: Sequence[str]) -> str | None:
    """Give None if an #include is computed by a macro, since then the headers cannot be known.

    Headers count by content and not by place, so a checkout in another folder still hits.
    """
    words = iter(shlex.split(" ".join([*options, *(os.environ.get(name, "") for name in _FORCED_OPTIONS)])))
    folders, flags = [], []
    for word in words:
        if word in ("-I", "-isystem"):
            folders.append(next(words, ""))
        elif word.startswith("-I"):
            folders.append(word.removeprefix("-I"))
        elif word == "-include":
            source = b'#include "%s"\n%s' % (os.fsencode(next(words, "")), source)
        else:
            flags.append(word)
    hasher, seen = hashlib.sha256(repr(flags).encode()), set()
    pending = [_SourceFile(source, os.curdir)]
    while pending:
        text, home = pending.pop()
        hasher.update(b"%d\0%s" % (len(text), text))
        for include in _INCLUDE.finditer(_without_comments(text)):
            if (name := include[1]) is None:
                return None
            # Drivers search in different orders, so every candidate counts.
            for folder in (home, *folders, os.curdir, *default_folders):
                path = os.path.realpath(os.path.join(folder, os.fsdecode(name)))
                if path not in seen and os.path.isfile(path):
                    seen.add(path)
                    with open(path, "rb") as header:
                        pending.append(_SourceFile(header.read(), os.path.dirname(path)))
                    hasher.update(name + b"\0")
    return hasher.hexdigest()


def _without_comments(text: bytes) -> bytes:
    """Join continued lines and blank out comments, as the preprocessor does before it looks for directives."""
    joined = text.replace(b"\r", b"").replace(b"\\\n", b"")
    bare = _COMMENT.sub(lambda match: match[1] or b" ", joined)  # the group is a quoted text, which stays
    return bare.removeprefix(codecs.BOM_UTF8)

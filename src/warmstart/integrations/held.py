"""Checks a trainer's checkpoint for a resume, and keeps what was read, so that the restore reads nothing twice."""

from __future__ import annotations

import contextlib
import errno
import os
from pathlib import Path

from warmstart.core.index import Index
from warmstart.engine import holding
from warmstart.engine.reader import contents_of
from warmstart.engine.snapshot import Buffers
from warmstart.errors import CorruptError, printable
from warmstart.formats.contracts import listing_of
from warmstart.series import sealed, verifying
from warmstart.series.names import DRAFT, OF_A_TRAINER, PIECES, TRAINER_STATE
from warmstart.series.opening import Opened
from warmstart.stores.local import LocalPath
from warmstart.stores.paths import ReadablePath


class HeldFiles:
    """The files of ours that have been checked for a resume, with their data in the memory of the first save."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._indexes: dict[str, Index] = {}
        self._open = contextlib.ExitStack()

    def check(self, path: Path) -> bool:
        """Raise CorruptError unless a checkpoint is whole. Tell whether it has pieces, which all ranks check."""
        if not path.is_dir():
            raise FileNotFoundError(errno.ENOENT, "No such checkpoint", str(path))
        sealed.finish(path)
        folder = listing_of(LocalPath(str(path)))
        if not folder.entries.keys() & {*OF_A_TRAINER, DRAFT}:
            raise CorruptError(
                f"{printable(path)} lacks {TRAINER_STATE}, so its save did not finish. Use an earlier one."
            )
        is_ours = sealed.is_sealed(folder)
        verifying.verify_bundle(folder, self._hold if is_ours else verifying.read_through, but_pieces=True)
        return is_ours and PIECES in sealed.checksums_of(path)

    def _hold(self, place: ReadablePath) -> Index:
        index = self._open.enter_context(Opened(place))
        self._open.enter_context(holding.checked(index, contents_of(index), self._buffers))
        self._indexes[os.path.realpath(place.path)] = index
        return index

    def opened(self, path: Path) -> contextlib.AbstractContextManager[Index]:
        held = self._indexes.get(os.path.realpath(path))
        return Opened(path) if held is None else contextlib.nullcontext(held)

    def release(self) -> None:
        self._indexes.clear()
        self._open.close()

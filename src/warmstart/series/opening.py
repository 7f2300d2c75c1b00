"""Where every reader meets the series. A program that names only files imports no more of them."""

from __future__ import annotations

import functools
from collections.abc import Collection

from warmstart.core.index import Index
from warmstart.core.source import Source
from warmstart.formats.contracts import Folder, FolderListing, changed
from warmstart.formats.model_files import USUAL_NAMES
from warmstart.formats.opening import OpenedAsNamed
from warmstart.series.names import CHECKSUMS, OF_A_TRAINER
from warmstart.stores.paths import ReadablePath


class Opened(OpenedAsNamed):
    """Takes any folder for the checkpoint that it stands for. If that is damaged, an older one never stands in."""

    def knows_layout(self, folder: FolderListing) -> bool:
        from warmstart.series import recorded, series

        if super().knows_layout(folder) or folder.entries.keys() & {*OF_A_TRAINER}:
            return True
        return bool(series.series_in(folder) or recorded.latest(folder))

    def read_folder(self, folder: Folder) -> Index:
        from warmstart.series import choosing, series, weights

        if (found := series.series_in(folder)) is None:
            return weights.read_weights(folder)
        entry = choosing.standing_for(found, folder)
        try:
            index = self.read_place(folder.place.child(entry.name))
        except FileNotFoundError:
            raise changed(folder.place) from None
        if index.details.step is None and entry.step >= 0:
            index.details.step = entry.step
        return index

    def read_file(self, source: Source, place: ReadablePath | None = None) -> Index:
        index = super().read_file(source, place)
        if not index.checksummed and place is not None and place.can_list and place.base_name in USUAL_NAMES:
            index.check_files = functools.cache(functools.partial(_check_seal, place.parent(), self._sources))
        return index


def _check_seal(folder: ReadablePath, sources: Collection[Source]) -> None:
    """What another library wrote into a trainer's folder of ours has its checksums beside it."""
    if folder.child(CHECKSUMS).is_file():
        from warmstart.series import sealed

        sealed.check_sources(folder, sources)

"""Where the table of formats meets a version that is only a delta, and a delta's files."""

from __future__ import annotations

import errno

from warmstart.core.index import Index
from warmstart.errors import CorruptError, FormatError
from warmstart.formats.contracts import File, Folder
from warmstart.formats.feed import names
from warmstart.formats.feed.chain import Chain
from warmstart.formats.feed.versions import Versions
from warmstart.stores.local import LocalPath


def version(folder: Folder) -> Index:
    place = LocalPath(folder.place.identity()) if isinstance(folder.place, LocalPath) else folder.place
    if (match := names.VERSION_NAME.fullmatch(place.base_name)) is None:
        raise FormatError(
            f"{folder.name} is a delta, which can only be read in its feed, under the name that it has there. To "
            "get whole weights out of a feed, use `warmstart convert`."
        )
    versions = Versions(place.parent())
    try:
        route = versions.route_from_full(int(match[1]))
        return Chain(versions, route, folder.opener.keep).index(folder.opener.rank)
    except CorruptError:
        if not names.is_committed(folder.place.entries()):
            raise FileNotFoundError(
                errno.ENOENT, "Pruned or removed while it was being read", folder.place.path
            ) from None
        raise


def one_file(file: File) -> Index:
    raise FormatError(f"{file.name} is part of a feed's delta, and holds no weights. Name its folder, or the feed's.")

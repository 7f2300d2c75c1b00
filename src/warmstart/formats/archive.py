"""Tells the kinds of zip apart by their members."""

from __future__ import annotations

from warmstart.errors import FormatError, listing
from warmstart.formats.zip import Archive
from warmstart.model.index import Index
from warmstart.model.source import Source


def read_index(source: Source) -> Index:
    archive = Archive(source)
    names = sorted((name for name in archive.infos if not name.startswith("__MACOSX/")), key=len)
    roots = [name for name in names if name.rpartition("/")[2] in ("data.pkl", "model.json")]
    if roots:
        from warmstart.formats.torch import archive as torch_archive

        index = torch_archive.read_index(archive, roots[0])
    elif all(name.endswith(".npy") for name in names):
        from warmstart.formats import numpy

        index = numpy.read_archive(archive, [name for name in archive.infos if not name.startswith("__MACOSX/")])
    else:
        raise FormatError(
            f"it is a zip, but neither torch's nor NumPy's. It holds {listing(names)}. "
            "Unzip it, and open the checkpoint inside."
        )
    index.contents, index.checksummed, index.sequential = (archive.contents(), archive.checksummed, archive.deflated)
    return index

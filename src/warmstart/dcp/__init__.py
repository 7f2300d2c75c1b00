"""A storage layer for torch.distributed.checkpoint: pass these as `storage_writer` and `storage_reader`."""

from warmstart.dcp.reader import StorageReader
from warmstart.dcp.writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]

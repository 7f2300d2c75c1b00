"""Which store serves which URLs. A store's module has a `path_at(url, options)`, and is imported at its first use."""

from __future__ import annotations

import importlib
import importlib.util
from dataclasses import dataclass

from warmstart.stores.paths import ReadablePath, StorageOptions


@dataclass(frozen=True, slots=True)
class Store:
    module: str
    schemes: tuple[str, ...]
    is_writable: bool = False

    def path_at(self, url: str, options: StorageOptions) -> ReadablePath:
        path: ReadablePath = importlib.import_module(f"warmstart.stores.{self.module}").path_at(url, options)
        return path


STORES = (
    Store("bucket", ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss"), is_writable=True),
    Store("web", ("https", "http")),
    Store("hub", ("hf",)),
)
_ANY_OTHER = Store("fsspec", ())


def store_for(scheme: str) -> Store:
    return next((store for store in STORES if scheme in store.schemes), _ANY_OTHER)


def is_scheme(name: str) -> bool:
    if store_for(name) is not _ANY_OTHER:
        return True
    return bool(importlib.util.find_spec("fsspec")) and name in importlib.import_module("fsspec").available_protocols()

"""Kinds of memory, and the copies between them."""

from warmstart.devices import registry
from warmstart.model.storage import Storage

Storage._runtime = registry

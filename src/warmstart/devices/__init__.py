"""Kinds of memory, and the copies between them."""

from warmstart.core.storage import Storage
from warmstart.devices import registry

Storage._runtime = registry

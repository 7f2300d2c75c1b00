"""What the system tells of the file system that a path lies on."""

from __future__ import annotations

import contextlib
import os
import pathlib
import re
from typing import NamedTuple

_ON_A_NETWORK = re.compile(r"nfs|cifs|smb|lustre|gpfs|ceph|beegfs|wekafs|panfs|fuse\.(?!fuse-overlayfs)")
_WITH_OPTIONAL_LOCKS = re.compile(r"nfs|cifs|smb|lustre")
# With these options of NFS, SMB and Lustre, a lock succeeds and no other machine hears of it.
_KEEP_LOCKS_LOCAL = {"nolock", "local_lock=all", "local_lock=posix", "local_lock=flock", "nobrl", "localflock"}


class Mount(NamedTuple):
    kind: str = ""
    options: frozenset[str] = frozenset()

    @property
    def is_on_a_network(self) -> bool:
        return _ON_A_NETWORK.match(self.kind) is not None

    @property
    def is_smb(self) -> bool:
        return self.kind in ("cifs", "smb3")

    @property
    def has_optional_locks(self) -> bool:
        """Whether another machine may have mounted it with one of those options."""
        return _WITH_OPTIONAL_LOCKS.match(self.kind) is not None

    @property
    def keeps_locks_local(self) -> bool:
        return self.is_on_a_network and not self.options.isdisjoint(_KEEP_LOCKS_LOCAL)


def mount_of(path: str) -> Mount:
    import psutil

    mounts = {}
    with contextlib.suppress(OSError):
        for each in psutil.disk_partitions(all=True):
            mounts[pathlib.PurePath(each.mountpoint)] = Mount(each.fstype, frozenset(each.opts.split(",")))
    real = pathlib.PurePath(os.path.realpath(path))
    return next((mounts[point] for point in (real, *real.parents) if point in mounts), Mount())

"""A lock for a store that has none: a record that its holder keeps replacing, on condition that nobody else has."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import pathlib
import secrets
import socket
import time
from typing import Generic

import xxhash

from warmstart.errors import Error
from warmstart.runtime.threads import Latch, start_thread
from warmstart.stores.lease_place import LeasePlace, Record, Sighting, Version
from warmstart.stores.locks import Busy, Lock

RENEW_S = 5.0
EXPIRY_S = 30.0
_POLL_S = 0.25
_HAS_LOCK = "locked_"  # begins the token of a holder that also has a lock which other machines see


class Lease(Lock, Generic[Version]):
    def __init__(self, place: LeasePlace[Version], identity: str, folder_name: str) -> None:
        super().__init__(identity, folder_name)
        self._place = place
        self._token = ""  # set from the first attempt to the release
        self._version: Version | None = None  # only ever that of a record which names us as the holder
        self._written_at = -math.inf  # when the request for that version was begun
        self.is_lost = False
        self.has_lock = False
        self._released = Latch()
        self._renewal: Latch | None = None  # the last in the background, which is set when it has ended

    def _take(self, wait: bool) -> None:
        self._place.refresh()
        self._token, self.is_lost = self._token or _HAS_LOCK * self.has_lock + secrets.token_hex(16), False
        self._claim_once_free(wait)
        self._released.set()  # for the thread of a call that Ctrl-C cut short
        self._released = released = Latch()
        if self.is_enforced:
            start_thread(lambda: self._keep_alive(released))

    def _claim_once_free(self, wait: bool) -> None:
        """Watch the lease until it is released or has expired. A renewal shows that its holder lives."""
        watched, deadline = None, 0.0
        while True:
            found = self._place.read()
            if found is None or found.record.holder in ("", self._token) or self._has_gone(found.record):
                if self._claim(found):
                    return
            elif found.version != watched:
                if watched is not None and not wait:
                    self._token = ""
                    raise Busy(in_this_process=False)
                # The age rests on two machines' clocks, so it never excuses less than two missed renewals.
                left_s = min(EXPIRY_S, max(EXPIRY_S - found.age_s, 2 * RENEW_S))
                watched, deadline = found.version, time.monotonic() + left_s
            elif time.monotonic() > deadline and self._claim(found):
                return
            time.sleep(_POLL_S)

    def _has_gone(self, record: Record) -> bool:
        """A holder whose lock we have is not waited for."""
        return (self.has_lock and record.holder.startswith(_HAS_LOCK)) or _is_dead(record)

    def _claim(self, found: Sighting[Version] | None) -> bool:
        record = found.record if found else Record()
        is_takeover = record.holder not in ("", self._token) and (
            self._place.has_late_writes or not self._has_gone(record)
        )
        self.may_have_rival = record.was_taken_over or is_takeover
        try:
            self._version = self._swap(found.version if found else None, self._token)
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            self.is_enforced = False
            return True
        return self._version is not None

    def _swap(self, old: Version | None, holder: str, *, brief: bool = False) -> Version | None:
        record = Record(holder, _this_machine(), os.getpid(), self.may_have_rival, secrets.token_hex(8))
        begun_at = time.monotonic()
        if (new := self._place.swap(old, record, brief=brief)) is not None:
            self._written_at = begun_at
        return new

    def _is_fresh(self, found: Sighting[Version] | None) -> bool:
        """Tell whether the lease is ours, and too new to need writing. GCS and R2 take one write a second."""
        return found is not None and found.record.holder == self._token and self._is_new()

    def _is_new(self) -> bool:
        return time.monotonic() - self._written_at < RENEW_S / 4

    def _renew(self, *, brief: bool = False) -> bool:
        if self._is_new() and not self.is_lost and self._token and self._is_fresh(self._place.read(brief=brief)):
            return True
        old = self._version
        while (token := self._token) and not self.is_lost:
            if (new := self._swap(old, token, brief=brief)) is not None:
                self._version = new
                return True
            found = self._place.read(brief=brief)
            if token != self._token or self._released.is_set:
                break
            if found is None:  # it was deleted, perhaps by an earlier holder's late request, and nobody has taken it
                old = None
            elif found.record.holder == token:  # a reply was lost, or our other thread has changed it
                old = found.version
            else:
                self.is_lost = True
        return False

    def _keep_alive(self, released: Latch) -> None:
        while not released.wait(RENEW_S) and not self.is_lost:
            self._renewal = renewal = Latch()
            try:
                with contextlib.suppress(OSError):  # an outage loses the lease only if someone else takes it
                    if not released.is_set:
                        self._renew(brief=True)
            finally:
                renewal.set()

    def check(self) -> None:
        self._place.refresh()
        if self.is_enforced and not self._renew():
            raise self.lost()

    def release(self, *, remove: bool = False) -> None:
        self.is_held = False
        self._released.set()
        if self.is_enforced and (token := self._token) and not self.is_lost:
            if self._renewal is not None:  # if that came after the removal, MinIO would make the lease again
                self._renewal.wait(EXPIRY_S)
            with contextlib.suppress(OSError, Error):  # it expires instead
                # The record of a takeover stays, because the old holder may wake at any time.
                self._let_go(token, (remove or self._place.is_always_removed) and not self.may_have_rival)
        self._token = ""

    def _let_go(self, token: str, remove: bool) -> None:
        """A bucket's delete has no condition, so only a lease that is too new to be taken over is removed."""
        while (found := self._place.read(brief=True)) and found.record.holder == token:
            needs_no_renewal = remove and self._is_fresh(found)
            new = found.version if needs_no_renewal else self._swap(found.version, token if remove else "", brief=True)
            if new is not None:
                if not remove or self._place.delete(new):
                    return
                remove = False

    def _disown(self) -> None:
        self._token = ""


def _this_machine() -> str:
    """Name the space in which a process number means something, where Linux tells."""
    try:
        boot = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        space = f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""
    return xxhash.xxh3_128_hexdigest(space.encode())  # which fits in a file's name


def _is_dead(record: Record) -> bool:
    if not record.machine or record.machine != _this_machine() or record.pid <= 0:
        return False
    try:
        os.kill(record.pid, 0)
    except (OSError, OverflowError) as error:
        return not isinstance(error, PermissionError)
    return False

"""Passes the shards that one rank holds in memory to the ranks that need them too.

A borrower calls once for each block, with the passwords of `dialing`. It checks what it gets against the shard's own
checksums, and reads from the store whatever it cannot get. So a lender that is out of reach only costs time.
"""

from __future__ import annotations

import contextlib
import functools
import re
import secrets
import socket
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import msgspec

from warmstart.core.bases import DataFile, Extent, Sharded
from warmstart.core.index import Index
from warmstart.core.limits import MIB
from warmstart.errors import Error
from warmstart.memory.addresses import host_memory
from warmstart.ranks import dialing
from warmstart.ranks.coordinator import Coordinator
from warmstart.ranks.sockets import receive_exactly, receive_into
from warmstart.runtime.threads import Latch, start_thread

LEAST_LENT_BYTES = 4 * MIB  # less is fetched sooner than it is asked for
_REQUEST = struct.Struct("<IQQ")  # the file's place in the offer, an offset and a length
_THREADS = 4
_SENT_AT_ONCE_BYTES = 4 * MIB  # a timeout is for one call
_CALL_S, _ANSWER_S, _LOOK_S = 1.0, 10.0, 0.5
_MOST_OUT_OF_REACH = 3  # lenders, before any has answered
_RESET_AT_CLOSE = struct.pack("ii", 1, 0)  # or thousands of calls would each keep a port for a minute


Parts = Callable[[int, int], Iterable[memoryview]]  # gives the bytes of a file at an offset, and of a length


class Offer(msgspec.Struct, array_like=True):
    invitation: dialing.Invitation
    files: list[str]


@contextlib.contextmanager
def lending(index: Index, own: Sequence[Extent], ranks: Coordinator) -> Iterator[None]:
    """Enter this on all ranks, within `together`. In the block, the index is read from the ranks that hold it."""
    if ranks.size == 1 or not ranks.any(_shared_bytes(index, ranks.size) >= LEAST_LENT_BYTES):
        yield
        return
    files = [extent.file for extent in own if extent.file.held is not None and extent.nbytes]
    with Lender({_name_of(file): functools.partial(_held_part, file) for file in files}, ranks.store_host()) as lender:
        offers = ranks.gather(lender.offer, Offer | None)
        table = ranks.broadcast(lambda: msgspec.msgpack.encode([each for each in offers if each]), bytes)
        borrower = Borrower(msgspec.msgpack.decode(table, type=list[Offer]), ranks.store_host())
        index.note_file = functools.partial(_borrow, borrower)
        try:
            yield
        finally:
            index.note_file = None


def _shared_bytes(index: Index, size: int) -> int:
    """Count what several ranks will want, as it is in fewer pieces than there are ranks."""
    tensors = (tensor for tensor in index.tensors.values() if tensor.base not in index.own_bases)
    return sum(each.nbytes for each in tensors if type(each.base) is not Sharded or len(each.base.boxes) < size)


def _name_of(file: DataFile) -> str:
    """The path up to it may differ by host."""
    return re.split(r"[/\\]", file.source.name)[-1]


def _held_part(file: DataFile, offset_bytes: int, nbytes: int) -> list[memoryview]:
    if (held := file.held) is None or not held.start_bytes <= offset_bytes <= file.source.size_bytes - nbytes:
        raise ConnectionAbortedError
    return [host_memory(held.storage, held.at_bytes + offset_bytes - held.start_bytes, nbytes)]


def _borrow(borrower: Borrower, file: DataFile) -> None:
    if file.held is None and borrower.has(name := _name_of(file)):
        file.read_nearby = functools.partial(borrower.read, name)


class Lender(contextlib.AbstractContextManager["Lender"]):
    def __init__(self, files: Mapping[str, Parts], store_host: str | None) -> None:
        self._files, self._closed = list(files.values()), Latch()
        self._listener: socket.socket | None = None
        self.offer: Offer | None = None
        if files:
            with contextlib.suppress(OSError):
                self._listener, invitation = dialing.listen(store_host)
                self._listener.settimeout(_LOOK_S)
                self.offer = Offer(invitation, list(files))
                for _ in range(_THREADS):
                    start_thread(functools.partial(self._serve, self._listener, invitation))

    def _serve(self, listener: socket.socket, invitation: dialing.Invitation) -> None:
        while not self._closed.is_set:
            with contextlib.suppress(OSError, ValueError, IndexError, Error), listener.accept()[0] as caller:
                caller.settimeout(_ANSWER_S)
                caller.sendall(invitation.greeting)
                if secrets.compare_digest(receive_exactly(caller, len(invitation.answer)), invitation.answer):
                    self._send(caller, *_REQUEST.unpack(receive_exactly(caller, _REQUEST.size)))
                    caller.recv(1)  # the caller closes first, once it has all

    def _send(self, caller: socket.socket, number: int, offset_bytes: int, nbytes: int) -> None:
        for part in self._files[number](offset_bytes, nbytes):
            for start in range(0, len(part), _SENT_AT_ONCE_BYTES):
                caller.sendall(part[start : start + _SENT_AT_ONCE_BYTES])

    def __exit__(self, *details: object) -> None:
        self._closed.set()
        if self._listener is not None:
            with self._listener, contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)  # which wakes the threads on Linux


class Borrower:
    def __init__(self, offers: list[Offer], store_host: str | None) -> None:
        self._offers = offers
        self._places = {
            name: (at, number) for at, offer in enumerate(offers) for number, name in enumerate(offer.files)
        }
        self._hosts = [offer.invitation.hosts_from(store_host) for offer in offers]  # that may still answer
        self._failed: set[int] = set()
        self._has_borrowed = False

    def has(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str, offset_bytes: int, buffer: memoryview) -> bool:
        lender, number = self._places[name]
        if len(self._failed) >= _MOST_OUT_OF_REACH and not self._has_borrowed:
            return False
        invitation, request = self._offers[lender].invitation, _REQUEST.pack(number, offset_bytes, len(buffer))
        for host in self._hosts[lender]:
            with contextlib.suppress(OSError), socket.create_connection((host, invitation.port), _CALL_S) as call:
                call.settimeout(_ANSWER_S)
                if receive_exactly(call, len(invitation.greeting)) == invitation.greeting:
                    call.sendall(invitation.answer + request)
                    receive_into(call, buffer)
                    with contextlib.suppress(OSError):
                        call.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_AT_CLOSE)
                    self._hosts[lender], self._has_borrowed = [host], True
                    return True
        self._hosts[lender] = []
        self._failed.add(lender)
        return False

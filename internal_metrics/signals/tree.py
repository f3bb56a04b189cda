"""Connect the ranks in a binary tree of TCP connections, and reduce a message over it.

A rank has at most three connections, whatever the number of ranks. To make them it writes one key of the job's store
and reads one. A gloo group would be a full mesh, and aborts the process when it runs out of descriptors.

A parent offers its addresses under a random token. An offer left by an earlier attempt leads nowhere, and the child
waits for the next. A child that cannot reach a living parent says so through the store, so both know within seconds.
"""

import contextlib
import hmac
import json
import os
import pickle
import socket
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .addresses import chosen_address, own_addresses

Message = TypeVar("Message")
_DIAL_SECONDS = 1.5
_GREETING_SECONDS = 10.0  # the other side's thread may have to wait for the GIL
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0
_TOKEN_BYTES = 16
_OFFERING = threading.Lock()  # a tree that has hung up must not write over the offer of the one that takes its name


class Broken(Exception):
    """A connection could not be made, or is gone."""


class Stopped(NamedTuple):
    """The last message of a rank that knows why the ranks cannot go on."""

    reason: str


class Tree:
    """One thread connects and reduces, and waits for as long as that takes. Any other may `hang_up` to end its wait."""

    def __init__(self, store: Any, name: str, rank: int, world: int) -> None:
        self._store, self._prefix, self._rank = store, f"internal_metrics/{world}/{name}", rank
        self._child_ranks = [child for child in (2 * rank + 1, 2 * rank + 2) if child < world]
        self._parent: socket.socket | None = None
        self._children: dict[int, socket.socket] = {}
        self._sockets: list[socket.socket] = []
        self._hung_up = threading.Event()
        self.stopped: Stopped | None = None
        """What a neighbour has said as it hung up."""

    def connect(self) -> None:
        """Children first, so that a parent is never busy dialling while a child waits for its greeting."""
        problems = self._admit_children() if self._child_ranks else []
        problems += self._reach_parent() if self._rank else []
        if problems:
            self.stopped = Stopped(problems[0])
            raise Broken(problems[0])

    def all_reduce(self, message: Message, merge: Callable[[Message, Message], Message]) -> Message:
        """Every rank gets the same result, merged in the same order."""
        try:
            for _, child in sorted(self._children.items()):
                message = merge(message, self._receive(child))
            if self._parent is not None:
                _send(self._parent, message)
                message = self._receive(self._parent)
        except OSError as error:
            raise Broken(str(error)) from None
        self.tell(message, children_only=True)
        return message

    def tell(self, message: object, *, children_only: bool = False) -> None:
        """Send to the neighbours. One that has left is missed at the next reduction."""
        for link in filter(None, [*self._children.values(), None if children_only else self._parent]):
            with contextlib.suppress(OSError):
                _send(link, message)

    def hang_up(self) -> None:
        """The neighbours learn of it at once, even if a forked process has the sockets too."""
        self._hung_up.set()
        for link in list(self._sockets):
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Free this process's descriptors."""
        while self._sockets:
            self._sockets.pop().close()

    def _admit_children(self) -> list[str]:
        secrets, chosen = os.urandom(2 * _TOKEN_BYTES), chosen_address()
        both = chosen is None and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in (chosen or "") else socket.AF_INET
        addresses, key = own_addresses(self._store), f"{self._prefix}/{self._rank}"
        problems: dict[int, str] = {}
        with socket.create_server((chosen or "", 0), family=family, dualstack_ipv6=both) as listener:
            self._sockets.append(listener)
            offer = json.dumps([secrets.hex(), listener.getsockname()[1], addresses])
            with _OFFERING:
                self._pause(0)
                self._store.set(key, offer)
            try:
                pause = 10 * _SHORTEST_PAUSE
                while missing := [n for n in self._child_ranks if n not in self._children and n not in problems]:
                    self._pause(0)
                    listener.settimeout(pause)
                    try:
                        self._greet(listener.accept()[0], secrets, missing)
                    except TimeoutError:
                        pause = min(1.5 * pause, _LONGEST_PAUSE)
                        problems |= self._complaints(secrets, missing)
            finally:
                self._store.compare_set(key, offer, "[]")
        return list(problems.values())

    def _greet(self, link: socket.socket, secrets: bytes, missing: list[int]) -> None:
        """Nothing is unpickled from a connection that has not shown the token."""
        self._sockets.append(link)
        with contextlib.suppress(OSError):
            link.settimeout(_GREETING_SECONDS)
            token, rank = _read(link, _TOKEN_BYTES), int.from_bytes(_read(link, 4), "big")
            if hmac.compare_digest(token, secrets[:_TOKEN_BYTES]) and rank in missing:
                link.sendall(secrets[_TOKEN_BYTES:])
                self._children[rank] = _for_good(link)
                return
        link.close()

    def _complaints(self, secrets: bytes, children: list[int]) -> dict[int, str]:
        found = {}
        for child in children:
            if problem := self._read_key(key := self._complaint_key(secrets, child)):
                found[child] = problem
                self._store.set(f"{key}/heard", "yes")
        return found

    def _reach_parent(self) -> list[str]:
        parent, pause = (self._rank - 1) // 2, _SHORTEST_PAUSE
        key, tried, complaint, problem = f"{self._prefix}/{parent}", "", "", ""
        while True:
            if (offer := self._read_key(key)) not in ("", "[]", tried):
                tried, (token, port, addresses) = offer, json.loads(offer)
                for number, address in enumerate(addresses):
                    if number and self._read_key(key) != offer:  # that was an earlier attempt's
                        break
                    if self._dial((address, port), bytes.fromhex(token)):
                        return []
                complaint = self._complaint_key(bytes.fromhex(token), self._rank)
                problem = (
                    f"rank {self._rank} cannot reach rank {parent} at {', '.join(addresses)}, port {port}. Set "
                    "GLOO_SOCKET_IFNAME to an interface on which the machines accept TCP connections from each other"
                )
                self._store.set(complaint, problem)
                pause = _SHORTEST_PAUSE
            elif complaint and self._store.check([f"{complaint}/heard"]):
                return [problem]
            self._pause(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _dial(self, place: tuple[str, int], secrets: bytes) -> bool:
        self._pause(0)
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_greeted:
            self._sockets.append(link := unless_greeted.enter_context(socket.create_connection(place, _DIAL_SECONDS)))
            link.settimeout(_GREETING_SECONDS)
            link.sendall(secrets[:_TOKEN_BYTES] + self._rank.to_bytes(4, "big"))
            if hmac.compare_digest(_read(link, _TOKEN_BYTES), secrets[_TOKEN_BYTES:]):
                self._parent = _for_good(link)
                unless_greeted.pop_all()
        return self._parent is not None

    def _complaint_key(self, secrets: bytes, child: int) -> str:
        return f"{self._prefix}/unreachable/{secrets[:8].hex()}/{child}"

    def _read_key(self, key: str) -> str:
        """Waiting for a key would block the store's one connection, which the job uses too."""
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def _pause(self, seconds: float) -> None:
        if self._hung_up.wait(seconds):
            raise Broken("this rank has hung up")

    def _receive(self, link: socket.socket) -> Any:
        self._pause(0)
        message = pickle.loads(_read(link, int.from_bytes(_read(link, 8), "big")))
        if isinstance(message, Stopped):
            self.stopped = message
            raise Broken(message.reason)
        return message


def _for_good(link: socket.socket) -> socket.socket:
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return link


def _send(link: socket.socket, message: object) -> None:
    content = pickle.dumps(message)
    # A script may have made SIGPIPE fatal.
    link.sendall(len(content).to_bytes(8, "big") + content, getattr(socket, "MSG_NOSIGNAL", 0))


def _read(link: socket.socket, size: int) -> bytearray:
    content = bytearray(size)
    rest = memoryview(content)
    while rest:
        if not (count := link.recv_into(rest)):
            raise ConnectionError("the connection was closed")
        rest = rest[count:]
    return content

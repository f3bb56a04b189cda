"""The addresses under which other ranks may reach this one, found as the job found its own."""

import contextlib
import ipaddress
import os
import socket
from typing import Any

_MOST = 4
_VIRTUAL = ("lo", "docker", "virbr", "veth", "br-", "cni")


def chosen_address() -> str | None:
    """That of the interface which the user has named for gloo. No other is then used."""
    names = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
    return next((address for name, address in _interfaces() if name in names), None) if any(names) else None


def own_addresses(store: Any) -> list[str]:
    """The likeliest first: the route to the job's store, and then the interfaces in the order that NCCL takes them."""
    if chosen := chosen_address():
        return [chosen]
    named = os.environ.get("NCCL_SOCKET_IFNAME", "")

    def is_named(interface: str) -> bool:
        return _matches(interface, named) and not named.startswith("^")

    usable = [pair for pair in _interfaces() if not pair[0].startswith(_VIRTUAL) or is_named(pair[0])]
    usable.sort(key=lambda pair: (not _matches(pair[0], named), ":" in pair[1], not pair[0].startswith("ib")))
    found = dict.fromkeys([*_route_to(store), *(address for _, address in usable)])
    return list(dict.fromkeys([*list(found)[:_MOST], "127.0.0.1"]))


def _route_to(store: Any) -> list[str]:
    """On the store's own machine this is often loopback, which other machines find closed at once."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if host := getattr(store, "host", None):
        with contextlib.suppress(OSError):
            for family, kind, _, _, place in socket.getaddrinfo(host, store.port, type=socket.SOCK_DGRAM):
                with socket.socket(family, kind) as probe, contextlib.suppress(OSError):
                    probe.connect(place)  # picks a route, and sends nothing
                    return [probe.getsockname()[0]]
    return []


def _interfaces() -> list[tuple[str, str]]:
    import psutil

    found = [
        (name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and not ipaddress.ip_address(entry.address).is_link_local
    ]
    return sorted(found, key=lambda pair: ":" in pair[1])


def _matches(interface: str, pattern: str) -> bool:
    """NCCL's syntax: prefixes with commas between them, after "^" to exclude them and "=" for whole names."""
    names = tuple(pattern.lstrip("^=").split(","))
    listed = interface in names if "=" in pattern else interface.startswith(names)
    return bool(pattern) and listed != pattern.startswith("^")

"""The exchange between ranks, with a thread for each rank, on loopback."""

import json
import math
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from internal_metrics.signals import addresses
from internal_metrics.signals.exchange import BETWEEN_SAMPLES, SAMPLE, Declined, Exchange, Label, OutOfStep
from internal_metrics.signals.tree import Tree


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


class Store:
    """A real store that counts the values that are read and written, and may change an offer on its way to a rank."""

    def __init__(self, change=lambda key, value: value):
        self.real, self.change, self.values = dist.HashStore(), change, []
        self.check, self.compare_set = self.real.check, self.real.compare_set

    def set(self, key, value):
        self.values.append(value)
        self.real.set(key, value)

    def get(self, key):
        return self.change(key, self.real.get(key))


def on_ranks(world, work, store=None, origin=lambda rank: ("train.py:1", 0)):
    """What `work(exchange)` gives or raises on each rank, after connecting."""
    store = store or Store()

    def main(rank):
        own = Exchange()
        own.rank, own.world, own._store, own._origin = rank, world, store, origin(rank)
        own._tree = Tree(store, "Model", rank, world)
        watchdog = threading.Timer(60, own.fail, ["it hung"])
        watchdog.start()
        try:
            own.connect()
            return work(own)
        except OutOfStep as error:
            return error
        finally:
            watchdog.cancel()
            own.hang_up(), own.close()

    with ThreadPoolExecutor(world) as pool:
        return list(pool.map(main, range(world)))


def reduce(own, label, sums=(), maxima=(), argmax=()):
    vectors = [torch.tensor(values, dtype=torch.float64) for values in (sums, maxima)]
    merged = own.reduce(label._replace(layout=1), *vectors, argmax)
    return *(vector.tolist() for vector in vectors), merged.ranks, merged.ties


@pytest.mark.parametrize("world", [2, 3, 8, 13])
def test_sums_maxima_and_their_ranks(world):
    draw = random.Random(world).choice
    values = [[draw([-math.inf, -2.0, 0.0, 3.0, 2.0**52]) for _ in range(40)] for _ in range(world)]
    values[1][0] = math.nan
    found = on_ranks(world, lambda own: reduce(own, Label(SAMPLE, 1), [own.rank, 0.5], values[own.rank], range(1, 40)))
    columns = list(zip(*values, strict=True))[1:]
    for sums, maxima, ranks, ties in found:
        assert (sums, math.isnan(maxima[0])) == ([sum(range(world)), world / 2], True)
        assert maxima[1:] == list(map(max, columns))
        assert ranks == [max(range(world), key=lambda rank: (column[rank], rank)) for column in columns]
        assert ties == [column.count(max(column)) for column in columns]


def test_a_rank_has_three_connections_at_most_and_the_store_grows_with_the_ranks():
    def connections(own):
        return sum(link.fileno() >= 0 for link in own._tree._sockets)

    for world in (8, 32):
        assert max(on_ranks(world, connections, store := Store())) == 3
        assert len(store.values) == world // 2  # each parent's offer
        assert max(map(len, store.values)) < 200


@pytest.mark.parametrize("cut_off", [0, 2])
def test_if_one_rank_cannot_be_reached_all_stop_and_know_why(cut_off, closed_port):
    def misdirect(key, value):
        if key.endswith(f"Model/{cut_off}") and (offer := json.loads(value)):
            return json.dumps([offer[0], closed_port, offer[2]]).encode()
        return value

    for error in on_ranks(7, lambda own: None, Store(misdirect)):
        assert isinstance(error, OutOfStep)
        assert f"cannot reach rank {cut_off}" in str(error) or "had left" in str(error)


def test_what_an_earlier_attempt_left_in_the_store_is_no_obstacle(closed_port):
    store, real_set, complained = Store(), Store.set, threading.Event()
    store.set("internal_metrics/2/Model/0", json.dumps(["00" * 32, closed_port, ["127.0.0.1"]]))

    def offer_only_after_the_old_one_was_tried(key, value):
        complained.set() if "unreachable" in key else complained.wait(30)
        real_set(store, key, value)

    store.set = offer_only_after_the_old_one_was_tried
    assert on_ranks(2, lambda own: reduce(own, Label(SAMPLE, 1), [1])[0], store) == [[2], [2]]
    assert complained.is_set()


def test_a_connection_without_the_token_is_dropped():
    def knock_first(key, value):
        if offer := json.loads(value):
            with socket.create_connection(("127.0.0.1", offer[1])) as stranger:
                stranger.sendall(bytes(16) + (1).to_bytes(4, "big"))
                answers.append(stranger.recv(16))
        return value

    answers = []
    assert on_ranks(2, lambda own: reduce(own, Label(SAMPLE, 1), [1])[0], Store(knock_first)) == [[2], [2]]
    assert answers == [b""]


def test_exchanges_that_only_some_ranks_ask_for_are_declined():
    def work(own):
        for step in {0: [2, 3], 3: [3]}.get(own.rank, []):
            with pytest.raises(Declined):
                reduce(own, Label(BETWEEN_SAMPLES, step), [100])
        return reduce(own, Label(SAMPLE, 4), [1])[0], reduce(own, Label(BETWEEN_SAMPLES, 5), [2])[0]

    assert on_ranks(5, work) == [([5], [10])] * 5


def test_all_ranks_act_or_none_does():
    assert set(on_ranks(4, lambda own: own.agree(8, 4 if own.rank == 2 else 8))) in ({4}, {8})
    assert on_ranks(4, lambda own: own.agree(8, 8)) == [8] * 4


@pytest.mark.parametrize(
    ("lines", "collectives", "meet"), [("aa", (1, 2), True), ("ab", (1, 1), True), ("ab", (1, 2), False)]
)
def test_monitors_from_different_points_of_a_program_do_not_mix(lines, collectives, meet):
    found = on_ranks(2, lambda own: own.is_connected, origin=lambda rank: (lines[rank], collectives[rank]))
    assert [each is True for each in found] == [meet] * 2


INTERFACES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "10.0.0.5", "eth1": "10.1.0.5", "ib0": "10.2.0.5"}


@pytest.mark.parametrize(
    ("settings", "first"),
    [
        ({}, ["10.2.0.5", "10.0.0.5", "10.1.0.5", "127.0.0.1"]),
        ({"NCCL_SOCKET_IFNAME": "=eth1"}, ["10.1.0.5", "10.2.0.5", "10.0.0.5", "127.0.0.1"]),
        ({"NCCL_SOCKET_IFNAME": "^ib,eth0"}, ["10.1.0.5", "10.2.0.5", "10.0.0.5", "127.0.0.1"]),
        ({"NCCL_SOCKET_IFNAME": "docker"}, ["172.17.0.1", "10.2.0.5", "10.0.0.5", "10.1.0.5", "127.0.0.1"]),
        ({"GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "ib"}, ["10.0.0.5"]),
    ],
)
def test_the_interfaces_are_taken_in_the_jobs_order(settings, first, monkeypatch):
    listed = {name: [SimpleNamespace(family=socket.AF_INET, address=address)] for name, address in INTERFACES.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, settings.get(name, ""))
    assert addresses.own_addresses(dist.HashStore()) == first


def test_the_route_to_the_jobs_store_comes_first(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    store = dist.PrefixStore("job", dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False))
    assert addresses.own_addresses(store)[0] == "127.0.0.1"

"""`store.stats()` against what a test knows that it read."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import numpy as np
import pytest

from emulators import cxi, gpu
from harness import TransferPath

ROWS, ROW_BYTES = 100, 64


def add(store, name="x"):
    return store.add(name, np.ones((ROWS, ROW_BYTES), "u1"))


def test_bytes_are_counted_by_array_path_nic_and_peer(launch, path):
    def body(rank):
        with rank.store() as store:
            x, y = add(store), add(store, "y")
            other = (1 - rank.rank) * ROWS
            x[other + np.arange(0, 20, 2)]
            x[rank.rank * ROWS]
            y.read_async(np.arange(other, other + 5)).wait()
            with pytest.raises(IndexError):
                x[[0, 2 * ROWS]]
            y.write([other + 50, other + 52], 7)
            method = x.path_to(1 - rank.rank).method
        return store.stats(), method

    for rank, (stats, method) in enumerate(launch(body, 2, path=path)):
        assert astuple(stats.arrays["x"]) == ((2, 11, 11 * ROW_BYTES), (0, 0, 0), 1)
        assert astuple(stats.arrays["y"]) == ((1, 5, 5 * ROW_BYTES), (1, 2, 2 * ROW_BYTES), 0)
        assert astuple(stats.reads) == (3, 16, 16 * ROW_BYTES)
        own, far = (1, ROW_BYTES), (13, 17 * ROW_BYTES)
        assert {k: astuple(v) for k, v in stats.peers.items()} == {rank: own, 1 - rank: far}
        assert {k: astuple(v) for k, v in stats.paths.items()} == {"own": own, method: far}
        through_nics = far[1] if method in ("request", "one-sided") else 0
        assert sum(nic.bytes for nic in stats.nics.values()) == through_nics
        assert 0 < stats.read_latency.p50 <= stats.read_latency.p99 <= stats.read_latency.max


def test_ragged_rows_and_parts_count_the_bytes_that_were_asked_for(launch):
    def body(rank):
        with rank.store() as store:
            ragged = store.add_ragged("r", np.zeros(10, "f4"), [0, 1, 4] + [10] * (ROWS - 2))
            store.read(["r", add(store).name], [0, 2])
            store["x"][[3, 4], :8]
            ragged[[1]]
            return store.stats()

    (stats,) = launch(body, 1)
    assert astuple(stats.arrays["r"].reads) == (2, 3, 40)
    assert astuple(stats.arrays["x"].reads) == (2, 4, 2 * ROW_BYTES + 16)
    assert stats.peers[0].bytes == stats.reads.bytes + 3 * 16


def test_ragged_rows_that_lie_together_are_one_piece(launch, path):
    def body(rank):
        with rank.store() as store:
            ragged = store.add_ragged("r", np.zeros(10, "f4"), [0, 1, 1, 4, 10])
            ragged[np.array([0, 1, 2, 0]) + 4 * (1 - rank.rank)]
            return store.stats().peers[1 - rank.rank]

    # Each row's two offsets are a piece too.
    assert [astuple(peer) for peer in launch(body, 2, path=path)] == [(4 + 2, 4 * 16 + 20)] * 2


def test_no_call_is_lost_among_threads_or_in_a_batch_of_several_plans(launch):
    def body(rank):
        with rank.store() as store, ThreadPoolExecutor(8) as pool:
            x = add(store)
            list(pool.map(lambda _: x[np.zeros(200, int)], range(400)))
            x[np.zeros(70_000, int)]
            return store.stats()

    (stats,) = launch(body, 1)
    assert astuple(stats.reads) == (401, 150_000, 150_000 * ROW_BYTES)
    assert astuple(stats.paths["own"]) == (150_000, 150_000 * ROW_BYTES)


def test_nic_bytes_and_registrations_are_those_that_the_nics_saw(launch):
    def body(rank):
        with rank.store() as store:
            x, out = add(store), np.empty((40, ROW_BYTES), "u1")
            cxi.reset()
            for _ in range(5):
                x.read((1 - rank.rank) * ROWS + np.arange(0, 80, 2), out=out)
            return store.stats(), cxi.counters()["bytes"]

    for stats, seen in launch(body, 2, path=TransferPath.strict(nics=4)):
        assert {name: nic.bytes for name, nic in stats.nics.items()} == {
            name: seen[int(name[-1])] for name in stats.nics
        }
        assert stats.registration_misses == len(stats.nics)
        assert stats.registration_hits == 4 * len(stats.nics)


def test_only_the_time_that_a_consumer_is_held_up_counts_as_waiting(launch):
    def body(rank):
        with rank.store() as store:
            x, row = add(store), (1 - rank.rank) * ROWS
            pending = x.read_async([row])
            while not pending.done():
                time.sleep(0.01)
            started = time.monotonic()
            pending.wait()
            hidden, at_most = store.stats(), time.monotonic() - started
            assert hidden.waited <= at_most and hidden.read_latency.p50 >= 0.099
            x[row]
            assert store.stats().waited >= 0.099

    launch(body, 2, path=TransferPath.strict(latency_us=100_000))


@pytest.mark.parametrize("path", ["local", "tcp"], indirect=True)
def test_a_forked_child_counts_from_zero_and_leaves_its_parent_s_counts(launch, path):
    def body(rank):
        with rank.store() as store:
            x = add(store)
            x[[0, 2, 4]]
            fork = multiprocessing.get_context("fork")
            answers = fork.SimpleQueue()
            child = fork.Process(target=lambda: answers.put((x[[1, 101]], store.stats())[1]))
            child.start()
            child.join()
            assert child.exitcode == 0
            return store.stats(), answers.get()

    for parent, child in launch(body, 2, path=path):
        assert (parent.reads.rows, child.reads.rows) == (3, 2)
        assert (set(parent.peers), set(child.peers)) == ({0}, {0, 1})
        assert set(child.paths) == {"own", "mapped" if path.name == "local" else "relayed"}


@pytest.mark.parametrize("path", ["local", "tcp", "cxi"], indirect=True)
def test_gpu_rows_count_their_path_their_staging_and_their_registrations(launch, path):
    def body(rank):
        driver = gpu.load("cuda")
        with rank.store() as store:
            x = store.add("x", driver.tensor(np.ones((ROWS, ROW_BYTES), "u1")))
            out = driver.tensor(np.zeros((2, ROW_BYTES), "u1"))
            for _ in range(3):
                x.read((1 - rank.rank) * ROWS + np.array([0, 2]), out=out)
            return store.stats()

    gpu.build("cuda")
    for stats in launch(body, 2, path=path, isolated=True):
        method = {"local": "ipc", "tcp": "request", "cxi": "one-sided"}[path.name]
        assert {k: astuple(v) for k, v in stats.paths.items()} == {method: (6, 6 * ROW_BYTES)}
        assert stats.staged_bytes == (6 * ROW_BYTES if path.name == "tcp" else 0)
        nics = len(stats.nics) if path.name == "cxi" else 0
        assert (stats.registration_misses, stats.registration_hits) == (nics, 2 * nics)

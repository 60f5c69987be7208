"""Forked children and spawned workers read arrays, on every path."""

import ctypes
import mmap
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nearwire as nw

from .children import Child
from .jobs import (
    ROWS,
    add_ragged,
    add_rows,
    attach,
    check_ragged,
    check_rows,
    local_and_tcp,
    losses,
)

both_kinds = pytest.mark.parametrize("kind", ["inherited", "unpickled"])


def passed(array, kind):
    """A function that gives a forked child the array in this way."""
    ticket = pickle.dumps(array)
    return lambda: array if kind == "inherited" else pickle.loads(ticket)


def read_everything(talk, x, lent, ragged):
    check_rows(x)
    check_rows(lent, 2)
    check_ragged(ragged)
    np.testing.assert_array_equal(x.read_async([59, 0]).wait(), ROWS[[59, 0]])
    return [[array.path_to(owner).method for owner in range(2)] for array in (x, lent)]


def three_arrays(store):
    return add_rows(store), add_rows(store, "lent", 2, copy=False), add_ragged(store)


def test_children_their_threads_and_grandchildren_read_while_the_parent_does(launch, path):
    def child(talk, *arrays):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda _: read_everything(None, *arrays), range(3)))
        methods = read_everything(None, *arrays)
        grandchild = Child(read_everything, *arrays)
        read_everything(None, *arrays)
        assert grandchild.result() == methods
        return methods

    def job(rank):
        with rank.store() as store, ThreadPoolExecutor(1) as pool:
            arrays, done = three_arrays(store), threading.Event()

            def keep_reading():
                while not done.wait(0.001):
                    check_rows(arrays[0])

            check_rows(arrays[0])  # imports what it needs before any fork
            reading = pool.submit(keep_reading)
            try:
                children = [Child(child, *arrays) for _ in range(2)]
                first, second = (each.result() for each in children)
                assert first == second
                return first
            finally:
                done.set()
                reading.result()

    shared, lent = launch(job, 2, path=path, isolated=True)[0]
    assert shared == ["own", "mapped" if path.name == "local" else "relayed"]
    assert lent == ["relayed", "relayed"]


def in_worker(talk, x, lent, ragged):
    methods = read_everything(talk, x, lent, ragged)
    assert type(ragged) is nw.RaggedArray and x.name == "x" and not x.local_rows
    assert Child(read_everything, x, pickle.loads(pickle.dumps(lent)), ragged).result() == methods
    with pytest.raises(nw.Error, match="can only read"):
        x.write([0], ROWS[:1])
    assert "libfabric" not in Path("/proc/self/maps").read_text()
    return methods


@pytest.mark.parametrize(
    ("path", "method"),
    [("local", "forkserver"), ("tcp", "spawn"), ("cxi", "spawn")],
    indirect=["path"],
)
def test_a_spawned_worker_reads_pickled_arrays_without_libfabric(launch, path, method):
    def job(rank):
        with rank.store() as store:
            arrays = three_arrays(store)
            return Child(in_worker, *arrays, method=method).result() if rank.rank == 0 else None

    shared, lent = launch(job, 2, path=path, isolated=True)[0]
    assert shared == ["mapped", "mapped" if path.name == "local" else "relayed"]
    assert lent == ["relayed", "relayed"]


@both_kinds
@local_and_tcp
def test_a_child_sees_later_changes_and_then_removal_and_closing(launch, path, kind):
    def child(talk, get_x, get_lent):
        x, lent = get_x(), get_lent()
        talk.send(check_rows(lent))
        talk.recv()
        talk.send(check_rows(lent, 5))
        for array, cause in ((lent, "removed"), (x, "closed the store")):
            talk.recv()
            for row in (0, 59):
                with pytest.raises(nw.Error, match=cause):
                    array[row]
            talk.send(check_rows(x) if array is lent else None)

    def job(rank):
        store = rank.store()
        x, lent = add_rows(store), add_rows(store, "lent", copy=False)
        reader = Child(child, passed(x, kind), passed(lent, kind))

        def change():
            store.barrier()
            lent.local *= 5
            store.barrier()

        for step in (change, lambda: store.remove("lent"), store.close):
            reader.hear()
            store.barrier()
            reader.tell(step())
        reader.hear()
        reader.result()

    launch(job, 2, path=path, isolated=True)


@both_kinds
def test_the_children_of_a_killed_parent_get_an_error(launch, kind):
    def job(rank):
        def orphan(talk, name, get):
            lent = get()
            talk.send(check_rows(lent))
            with pytest.raises(nw.PeerLost, match="has ended"):
                while True:
                    check_rows(lent)
            with pytest.raises(nw.PeerLost, match="has ended"):
                lent[0]
            rank.post(name)
            signal.pause()  # holds what it inherited, as a busy sibling would

        if rank.rank == 1:
            return rank.wait_for("first"), rank.wait_for("second")
        get = passed(add_rows(nw.Store(timeout=3600), copy=False), kind)
        children = []
        for name in ("first", "second"):
            children.append(Child(orphan, name, get))
            children[-1].hear()
        os.kill(os.getpid(), signal.SIGKILL)

    assert launch(job, 2, may_die=[0])[1] == (None, None)


@local_and_tcp
def test_a_batch_larger_than_the_shared_room_arrives_whole(launch, path):
    def child(talk, x):
        small, rows = x[1, :9], x[[1, 0, 1] * 3]
        assert small.tolist() == list(range(1, 10))
        rows -= np.arange(2**20 + 1)
        return bool((rows.T == [1, 0, 1] * 3).all())

    def job(rank):
        with rank.store() as store:
            x = store.add("x", np.arange(2**20 + 1)[None] + rank.rank, copy=False)
            return rank.rank == 1 or Child(child, x).result()

    assert launch(job, 2, path=path, isolated=True) == [True, True]


@both_kinds
@losses
def test_a_child_fails_over_to_another_copy(launch, path, kind, blow, timeout):
    def child(talk, get):
        x = get()
        talk.send(check_rows(x))
        talk.recv()
        check_rows(x)

    def job(rank):
        x = add_rows(rank.store(width=2, timeout=timeout))
        if rank.rank == 0:
            reader = Child(child, passed(x, kind))
            rank.post("read", reader.hear())
            reader.tell(rank.wait_for("killed"))
            rank.post("survived", reader.result())
        rank.wait_for("done")

    job = launch.start(job, 4, path=path, may_die=[1])
    job.wait_for("read")
    job.kill(1, blow)
    job.post("killed")
    job.wait_for("survived")


@pytest.mark.parametrize("path", ["cxi"], indirect=True)
def test_a_child_reads_a_shard_that_the_provider_keeps_from_forks(launch, path):
    def job(rank):
        with rank.store() as store:
            x = add_rows(store)
            # What CXI_FORK_SAFE does to registered memory.
            start, size = ctypes.c_void_p(x.local.ctypes.data), ctypes.c_size_t(x.local.nbytes)
            assert ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTFORK) == 0
            Child(lambda talk: check_rows(x)).result()

    launch(job, 2, path=path, isolated=True)


def test_outsiders_tell_ragged_arrays_with_different_offsets_apart(start, place):
    def check(read):
        (first, _), (second, offsets) = read([2, 0])
        assert (first.tolist(), second.tolist(), offsets.tolist()) == ([2, 2], [5, 0, 1], [0, 1, 3])

    def worker(talk, ticket):
        arrays = pickle.loads(ticket)
        # As a dataset reads them. A worker has no store of its own.
        check(lambda rows: nw._native.read_whole(arrays, list(arrays), rows, None))

    def publisher(rank):
        with rank.store() as store:
            other = store.add_ragged("other", np.arange(63), [0, 2, *range(5, 64)])
            Child(worker, pickle.dumps({"r": add_ragged(store), "other": other})).result()
            store.publish(place)
            store.wait_for_readers(1)

    def reader(rank):
        with attach(rank, place) as store:
            check(lambda rows: store.read(["r", "other"], rows))

    jobs = [start(publisher, 1), start(reader, 1)]
    for job in jobs:
        job.wait()


def test_a_forked_child_cannot_read_a_store_that_it_has_closed(launch):
    def child(talk, store):
        store.close()
        with pytest.raises(nw.Error, match="closed"):
            store.read(["x"], [0])

    def job(rank):
        with rank.store() as store:
            x = add_rows(store)
            Child(child, store).result()
            check_rows(x)

    launch(job, 1)


def test_a_forked_child_cannot_write(launch):
    def child(talk, x):
        with pytest.raises(nw.Error, match="can only read"):
            x.write([0], ROWS[1:2])

    def job(rank):
        with rank.store() as store:
            Child(child, add_rows(store)).result()
            check_rows(store["x"])

    launch(job, 1, isolated=True)


@both_kinds
@local_and_tcp
def test_the_children_of_an_attached_reader_read_too(start, place, path, kind):
    def publisher(rank):
        with rank.store() as store:
            three_arrays(store)
            store.publish(place)
            store.wait_for_readers(1)

    def reader(rank):
        with attach(rank, place) as store:
            getters = [passed(store[name], kind) for name in ("x", "lent", "r")]
            return Child(lambda talk: read_everything(talk, *[get() for get in getters])).result()

    job = start(publisher, 2, path=path)
    ((shared, _),) = start(reader, 1, path=path).wait()
    assert shared == ["mapped" if path.name == "local" else "relayed"] * 2
    job.wait()


def test_a_ticket_is_small_and_says_why_it_no_longer_holds(launch, network):
    def job(rank):
        if rank.rank == 1:
            with pytest.raises(nw.Error, match="another node"):
                pickle.loads(rank.wait_for("ticket"))
            return
        with nw.Store() as store:
            removed, closed = (pickle.dumps(add_rows(store, name)) for name in "ab")
            rank.post("ticket", closed)
            assert len(closed) < 250
            store.remove("a")
            add_rows(store, "a")
            with pytest.raises(nw.Error, match=r'"a".*removed'):
                pickle.loads(removed)
        with pytest.raises(nw.Error, match=r'"b".*closed the store'):
            pickle.loads(closed)

    launch(job, 2, network=network(nodes=2))

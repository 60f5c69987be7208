"""Batches that are read ahead, in a ring of buffers."""

import collections
import gc
import itertools
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nearwire as nw
from emulators import cxi
from harness import TransferPath

from .samples import assert_ragged, assert_same, part_of_rows, ragged, random_part, random_rows

WHOLE = np.arange(40 * 6 * 5, dtype=np.float32).reshape(40, 6, 5)


def address(array):
    return array.__array_interface__["data"][0]


def test_batches_of_fixed_and_ragged_rows_and_their_parts_match_numpy(launch, path):
    def body(rank):
        random = np.random.default_rng(3)
        values, offsets = ragged(random, 40, (4,))
        first, last = [0, 25, 25, 40][rank.rank : rank.rank + 2]
        own = offsets[first : last + 1]
        with rank.store() as store:
            x = store.add("x", WHOLE[first:last])
            r = store.add_ragged("r", values[own[0] : own[-1]], own - own[0])
            for prefetch in (0, 1, 3):
                wanted = [random_rows(random, 40) for _ in range(20)]
                parts = [random_part(random, (6, 5)), random_part(random, (4,))]
                for indices, rows, pair, both in zip(
                    wanted,
                    x.batches(wanted, prefetch, part=parts[0]),
                    r.batches(wanted, prefetch),
                    store.batches(["x", "r"], wanted, prefetch, part=parts),
                    strict=True,
                ):
                    assert_same(rows, part_of_rows(WHOLE, indices, parts[0]))
                    assert_ragged(pair, values, offsets, indices)
                    assert_same(both[0], rows)
                    assert_ragged(both[1], values, offsets, indices, parts[1])

    launch(body, 3, path=path)


@pytest.mark.parametrize("prefetch", [0, 1, 4])
def test_a_loop_takes_turns_in_two_more_buffers_than_it_reads_ahead(store, prefetch):
    x = store.add("x", WHOLE)
    seen, decoys = set(), []
    for batch in x.batches([[row, 0] for row in range(40)], prefetch):
        seen.add(address(batch))
        # It would take the place of a buffer that had been freed.
        decoys.append(x.read_async([0, 0]).wait())
    assert len(seen) <= prefetch + 2


@pytest.mark.parametrize("hold", [lambda batch: batch, lambda batch: batch[1:], memoryview])
def test_a_batch_is_not_overwritten_while_anything_refers_to_it(store, hold):
    x = store.add("x", WHOLE)
    wanted = [[0, row] for row in range(40)]
    kept = {row: hold(batch) for row, batch in enumerate(x.batches(wanted)) if row % 3 == 0}
    for row, held in kept.items():
        assert_same(np.asarray(held)[-1], WHOLE[row])


def test_a_tensor_that_only_autograd_holds_is_not_overwritten(launch):
    def body(rank):
        import torch

        with rank.store() as store:
            x = store.add("x", torch.arange(20.0))
            weight = torch.ones(1, requires_grad=True)
            sum(batch * weight for batch in x.batches([row] for row in range(20))).backward()
            return weight.grad.item()

    assert launch(body, 1, torch=True) == [190]


def test_indices_are_taken_only_as_far_ahead_as_asked_and_their_array_may_be_reused(store):
    x = store.add("x", WHOLE)
    indices = np.zeros(1, np.int64)

    def index_batches():
        for indices[0] in range(40):
            yield indices

    batches = x.batches(index_batches(), prefetch=3)
    assert indices[0] == 2
    for row, batch in enumerate(batches):
        assert indices[0] == min(row + 3, 39)
        assert_same(batch[0], WHOLE[row])


def test_an_exception_from_the_indices_comes_after_the_earlier_batches_and_ends_them(store):
    x = store.add("x", np.arange(9))
    batches = x.batches(map(lambda divisor: 8 // divisor, [1, 2, 0, 4]), prefetch=5)
    assert [next(batches), next(batches)] == [8, 4]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == []


def test_a_bad_batch_fails_in_its_turn_and_the_rest_follow(store):
    x = store.add("x", np.arange(9))
    batches = x.batches([1, [2, 99], 3], prefetch=5)
    assert next(batches) == 1
    with pytest.raises(IndexError, match="99"):
        next(batches)
    assert list(batches) == [3]


@pytest.mark.parametrize("path", ["tcp"], indirect=True)
def test_a_read_from_a_dead_rank_fails_in_its_turn(launch, path):
    def body(rank):
        store = rank.store(timeout=6)
        x = store.add("x", np.array([rank.rank]))
        if rank.rank == 1:
            rank.wait_for("added")
            os.kill(os.getpid(), signal.SIGKILL)
        rank.post("added")
        with pytest.raises(nw.PeerLost):
            store.barrier()
        batches = x.batches([0, 1, 0])
        assert next(batches) == 0
        with pytest.raises(nw.PeerLost):
            next(batches)
        assert list(batches) == [0]

    launch(body, 2, path=path, may_die=[1])


def test_wrong_arguments_raise_at_the_call(store):
    x = store.add("x", WHOLE)
    with pytest.raises(ValueError, match="prefetch"):
        x.batches([], prefetch=-1)
    with pytest.raises(IndexError, match="too many"):
        x.batches([], part=(0, 0, 0))
    with pytest.raises(TypeError, match="not iterable"):
        x.batches(7)
    with pytest.raises(KeyError, match="y"):
        store.batches(["x", "y"], [])
    store.remove("x")
    with pytest.raises(nw.Error, match="removed"):
        x.batches([])


@pytest.mark.parametrize("path", ["tcp"], indirect=True)
def test_batches_that_outlive_their_store_keep_none_of_its_sockets(launch, path):
    def sockets():
        return sum(entry.is_socket() for entry in Path("/proc/self/fd").iterdir())

    def body(rank):
        with rank.store() as store:
            batches = store.add("x", WHOLE).batches([0, -1])
            next(batches)
        while_held = sockets()
        del batches
        return while_held - sockets()

    assert launch(body, 2, path=path, isolated=True) == [0, 0]


def test_leaving_early_lets_go_of_the_indices_and_holds_up_nothing(launch, path):
    def body(rank):
        gc.disable()
        with rank.store() as store:
            x = store.add("x", WHOLE)
            for leave in (nw.Batches.close, None):
                endless = (np.arange(len(x)) for _ in itertools.count())
                watch = weakref.ref(endless)
                batches = x.batches(endless, prefetch=8)
                del endless
                batch = next(batches)
                if leave:
                    leave(batches)
                    assert list(batches) == []
                else:
                    del batches
                assert watch() is None
            store.remove("x")
            running = store.add("y", WHOLE).batches(itertools.repeat(slice(None)), prefetch=8)
        with pytest.raises(nw.Error, match="closed"):
            list(running)
        gc.enable()
        assert_same(batch[:40], WHOLE)

    launch(body, 2, path=path)


def test_batches_whose_indices_refer_to_them_are_collected(store):
    def index_batches(holder):
        yield from itertools.repeat(0)

    holder = []
    indices = index_batches(holder)
    watch = weakref.ref(indices)
    holder.append(store.add("x", WHOLE).batches(indices))
    del holder, indices
    gc.collect()
    assert watch() is None


def test_the_indices_may_close_their_own_batches(store):
    def index_batches():
        yield from [0, 1]
        batches.close()
        yield 2

    batches = store.add("x", np.arange(9)).batches(index_batches(), prefetch=1)
    assert list(batches) == [0]


def test_a_name_that_passes_to_another_array_is_followed(store):
    store.add("x", np.arange(9))
    batches = store.batches(["x"], [1, 2, 3], prefetch=0)
    assert next(batches) == (1,)
    store.remove("x")
    with pytest.raises(KeyError, match="x"):
        next(batches)
    store.add("x", -np.arange(9))
    assert list(batches) == [(-3,)]


@pytest.mark.parametrize("part", [None, (slice(1, 4), -1)])
def test_batches_that_are_ahead_arrive_although_their_array_is_removed(store, part):
    batches = store.add("x", WHOLE).batches([[row] for row in range(9)], prefetch=8, part=part)
    store.remove("x")
    for row in range(8):
        assert_same(next(batches), part_of_rows(WHOLE, [row], part or ()))
    with pytest.raises(nw.Error, match="removed"):
        next(batches)


@pytest.mark.parametrize("chosen", [os.SCHED_OTHER, os.SCHED_BATCH])
def test_workers_give_way_to_a_loop_and_then_return_to_the_users_policy(launch, chosen):
    def policies():
        time.sleep(0.005)
        threads = Path("/proc/self/task").iterdir()
        workers = [it for it in threads if "nearwire-worker" in (it / "comm").read_text()]
        return {os.sched_getscheduler(int(worker.name)) for worker in workers}

    def body(rank):
        os.sched_setscheduler(0, chosen, os.sched_param(0))
        with rank.store() as store:
            x = store.add("x", WHOLE)
            assert any(os.SCHED_BATCH in policies() for _ in x.batches([0] * 2000, prefetch=1))
            for _ in range(10):
                x.read_async(0).wait(60)
            reads = (x.read_async(0).wait(60) for _ in range(2000))
            assert any(policies() == {chosen} for _ in reads)

    launch(body, 1, isolated=True)


def test_threads_that_share_batches_get_each_once(store):
    batches = store.add("x", np.arange(2000)).batches(range(2000))
    with ThreadPoolExecutor(4) as pool:
        shares = pool.map(list, [batches] * 4)
    assert sorted(itertools.chain(*shares)) == list(range(2000))


def test_a_batch_that_one_thread_is_beginning_survives_anothers_end(store):
    class Slow:
        def __array__(self, *_, **__):
            entered.set()
            assert ended.wait(60)
            return np.array([7])

    entered, ended = threading.Event(), threading.Event()
    batches = store.add("x", np.arange(9)).batches([Slow()], prefetch=0)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(list, batches)
        assert entered.wait(60)
        assert list(batches) == []
        ended.set()
        assert slow.result() == [7]


def test_a_consumer_that_runs_no_python_code_can_be_interrupted(launch):
    def body(rank):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with rank.store() as store, pytest.raises(KeyboardInterrupt):
            batches = store.add("x", WHOLE).batches(itertools.repeat(0))
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            collections.deque(batches, 0)

    launch(body, 1, isolated=True)


def test_a_batch_whose_wait_is_interrupted_comes_next(launch):
    def body(rank):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with rank.store() as store:
            x = store.add("x", np.array([rank.rank]))
            cxi.hold()
            batches = x.batches([1 - rank.rank], prefetch=1)
            while not cxi.counters()["reads"]:
                time.sleep(0.01)
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                next(batches)
            cxi.hold(False)
            assert list(batches) == [1 - rank.rank]

    launch(body, 2, path=TransferPath.strict(), isolated=True)

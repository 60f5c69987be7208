"""How the cost of a unit of work changes as the work grows. A quarter is allowed for noise."""

import functools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import nearwire as nw
from frame import BATCH, Bench, Indices, Job, Row, Shards, Stage, open_store, reading, within

ROW_BYTES = 3136
PATHS = ["local", "tcp"]
NO_GROWTH = [within(1.25)]


def run(bench: Bench) -> None:
    bench.launch(two_ranks)
    before = len(bench.rows)
    bench.launch(many_ranks, None)
    if reference := [row["nearwire"] for row in bench.rows[before:]]:
        for ranks in [3] if bench.scale.quick else [4, 8, 16]:
            bench.launch(many_ranks, reference, ranks=ranks)
            if bench.rows[-1]["case"] == f"{ranks} ranks, tcp":
                bench.launch(as_many_messages, ranks, bench.rows[-1]["nearwire"])


def two_ranks(job: Job) -> Iterator[Row]:
    for path in PATHS:
        with open_store(job, path) as store:
            for measure in _shard, _batch, _arrays, _threads:
                for case, ours, baseline, theirs in measure(job, store):
                    yield Row(f"{case}, {path}", ours, baseline, theirs, NO_GROWTH, ROW_BYTES)
                for name in store:
                    store.remove(name)


Comparison = tuple[str, float, str, float]


def _small_shards(job: Job) -> Shards:
    """A quarter of the usual size, which is still more than the cache holds."""
    return Shards(job, ROW_BYTES, job.scale.shard_bytes // 4)


def _shard(job: Job, store: nw.Store) -> Iterator[Comparison]:
    small = _small_shards(job)
    large = Shards(job, ROW_BYTES, small.own.nbytes * 10)

    def of(name: str, shards: Shards) -> Stage:
        read = reading(store.add(name, shards.own), shards.buffer())

        def stage(drawn: Indices) -> Any:
            indices = drawn * shards.rows // large.rows
            work = read(indices)
            return lambda: functools.partial(shards.check, indices[-1], work())

        return stage

    contenders = {"small": of("small", small), "large": of("large", large)}
    cost = job.compare(contenders, large.draw, lambda _, check: check(), BATCH)
    yield "10x the shard", cost["large"], f"{small.own.nbytes / 2**20:.2g} MiB", cost["small"]


def _batch(job: Job, store: nw.Store) -> Iterator[Comparison]:
    shards = Shards(job, ROW_BYTES)
    array = store.add("x", shards.own)
    whole = reading(array, shards.buffer(10 * BATCH))
    tenths = reading(array, shards.buffer())

    def check(indices: Indices, result: Any) -> None:
        shards.check(indices[-len(result) :], result)

    contenders = {"whole": whole, "tenths": lambda rows: tenths(rows.reshape(-1, BATCH))}
    cost = job.compare(contenders, lambda steps: shards.draw(steps, 10 * BATCH), check, 10 * BATCH)
    yield "10x the batch", cost["whole"], f"batches of {BATCH}", cost["tenths"]


def _arrays(job: Job, store: nw.Store) -> Iterator[Comparison]:
    shards = _small_shards(job)
    names = [f"x{number}" for number in range(10)]
    outs = [shards.buffer() for _ in names]
    for name in names:
        store.add(name, shards.own)

    def in_flights(count: int, indices: Indices) -> Any:
        flights = [(names[at : at + count], outs[at : at + count]) for at in range(0, 10, count)]

        def work() -> Any:
            for step in indices:
                for some_names, some_outs in flights:
                    store.read(some_names, step, some_outs)
            return outs

        return work

    def check(indices: Indices, results: Any) -> None:
        for result in results:
            shards.check(indices, result)

    contenders = {str(count): functools.partial(in_flights, count) for count in (10, 1)}
    cost = job.compare(contenders, shards.draw, check, 10 * BATCH)
    yield "10x the arrays", cost["10"], "1 array a call", cost["1"]


def _threads(job: Job, store: nw.Store) -> Iterator[Comparison]:
    shards, most = Shards(job, ROW_BYTES), 8
    array = store.add("x", shards.own)
    readers = [reading(array, shards.buffer()) for _ in range(most)]

    def shared_by(count: int) -> Stage:
        def stage(indices: Indices) -> Any:
            shares = np.array_split(indices.reshape(-1, BATCH), count)
            works = [reader(share) for reader, share in zip(readers, shares, strict=False)]
            return lambda: list(pool.map(lambda work: work(), works))[-1]

        return stage

    def check(indices: Indices, result: Any) -> None:
        shards.check(indices[-BATCH:], result)

    with ThreadPoolExecutor(most) as pool:
        contenders = {str(count): shared_by(count) for count in (1, 2, 4, most)}
        draw = functools.partial(shards.draw, batch=most * BATCH)
        cost = job.compare(contenders, draw, check, most * BATCH)
    for count in list(contenders)[1:]:
        yield f"{count} threads", cost[count], "1 thread", cost["1"]


def many_ranks(job: Job, reference: list[float] | None) -> Iterator[Row]:
    """Ranks may outnumber cores, so a row's cost is counted in CPU time, serving included."""
    shards = _small_shards(job)
    for at, path in enumerate(PATHS):
        with open_store(job, path) as store:
            cost = _median_cpu_per_row(shards, store, BATCH)
        case = f"{job.size} ranks, {path}"
        if reference:
            yield Row(case, cost, "2 ranks", reference[at], NO_GROWTH, ROW_BYTES, "CPU µs/row")
        else:
            yield Row(case, cost, row_bytes=ROW_BYTES, unit="CPU µs/row")


def as_many_messages(job: Job, ranks: int, cost: float) -> Iterator[Row]:
    """The `cost` on tcp with more `ranks`, beside two ranks whose messages carry as few rows."""
    batch = round(BATCH / (ranks - 1))
    with open_store(job, "tcp") as store:
        with_two = _median_cpu_per_row(_small_shards(job), store, batch)
    baseline = f"2 ranks, batches of {batch}"
    yield Row(f"{ranks} ranks, tcp", cost, baseline, with_two, NO_GROWTH, ROW_BYTES, "CPU µs/row")


def _median_cpu_per_row(shards: Shards, store: nw.Store, batch: int) -> float:
    stage = reading(store.add("x", shards.own), shards.buffer(batch))
    measure = functools.partial(_cpu_per_row, shards, store, stage, batch)
    measure()
    return shards.job.medians({"": measure})[""]


def _cpu_per_row(shards: Shards, store: nw.Store, stage: Stage, batch: int) -> float:
    job = shards.job
    indices = shards.draw(1 if job.scale.quick else 200 * BATCH // batch, batch)
    work = stage(indices)
    # The store's barrier sleeps, so waiting for a turn costs nothing.
    store.barrier()
    start = time.process_time()
    result = work()
    store.barrier()
    seconds = time.process_time() - start
    shards.check(indices[-1], result)
    return float(np.mean(job.gather(seconds))) * 1e6 / indices.size

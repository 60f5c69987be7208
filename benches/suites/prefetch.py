"""The wait for a batch that is read ahead, while each step sleeps twice as long as a read takes."""

import time
from collections.abc import Iterator

import nearwire as nw
from frame import Bench, Job, Row, Shards, faster, open_store, reading
from frame.shards import steps_of

BLOCKING = "a blocking read"
PREFETCH = 2
LARGEST_ROW = 200 << 10


def run(bench: Bench) -> None:
    for path in "local", "tcp":
        bench.launch(hiding, path)


def hiding(job: Job, path: str) -> Iterator[Row]:
    with open_store(job, path) as store:
        for size in job.scale.row_sizes:
            if size <= LARGEST_ROW:
                shards = Shards(job, size)
                yield _beside_blocking(shards, store.add("x", shards.own), path)
                store.remove("x")


def _beside_blocking(shards: Shards, array: nw.Array, path: str) -> Row:
    job, out = shards.job, shards.buffer()
    fetch = shards.compare({BLOCKING: reading(array, out)})[BLOCKING] * len(out) / 1e6
    # The first turns of the ring allocate its buffers.
    warm_up, steps = 2 * (PREFETCH + 2), 2 if job.scale.quick else 50

    def waiting() -> float:
        indices = shards.draw(warm_up + steps + PREFETCH)
        job.barrier()
        batches, waits = array.batches(steps_of(indices), PREFETCH), []
        for _ in range(warm_up + steps):
            start = time.perf_counter()
            batch = next(batches)
            waits.append(time.perf_counter() - start)
            # Asleep, as a thread that waits for a GPU is.
            time.sleep(2 * fetch)
        shards.check(indices[len(waits) - 1], batch)
        return job.worst(sum(waits[warm_up:]) / steps)

    waited = job.medians({"batches": waiting})["batches"]
    case, targets = f"batches, {path}", [faster(10)]
    return Row(case, waited * 1e6, BLOCKING, fetch * 1e6, targets, shards.row_bytes, "µs/batch")

"""Ragged, partial and multi-array reads on each path, and the buffers that NICs keep registered."""

import numpy as np
import pytest

from harness import TransferPath

from .samples import assert_ragged, assert_same, part_of_rows, ragged, random_part, random_rows

# Uneven, with an empty shard.
BOUNDS = [0, 23, 23, 60]


def read_at_random(rank):
    random = np.random.default_rng(0)
    grid = random.random((BOUNDS[-1], 4, 6))
    values, offsets = ragged(random, BOUNDS[-1], (3,))
    first, last = BOUNDS[rank.rank : rank.rank + 2]
    random = np.random.default_rng(rank.rank + 1)
    with rank.store() as store:
        # Only some ranks have values to rearrange.
        x = store.add("x", np.asarray(grid[first:last], order="FCC"[rank.rank]))
        own = values[offsets[first] : offsets[last]], offsets[first : last + 1] - offsets[first]
        r = store.add_ragged("r", *own)
        store.add_ragged("lent", *own, copy=False)
        for _ in range(25):
            indices = random_rows(random, len(grid))
            part, item_part = random_part(random, (4, 6)), random_part(random, (3,))
            expected = part_of_rows(grid, indices, part)
            assert_same(x.read(indices, part=part), expected)
            assert_same(x[(indices, *part)], grid[(indices, *part)])
            assert_ragged(r.read(indices, part=item_part), values, offsets, indices, item_part)
            assert np.array_equal(r.lengths(indices), np.diff(offsets)[indices])
            call = ["r", "x", "lent"], indices, None, [item_part, part, None]
            for found in store.read(*call), store.read_async(*call).wait():
                assert_ragged(found[0], values, offsets, indices, item_part)
                assert_same(found[1], expected)
                assert_ragged(found[2], values, offsets, indices)


def test_ragged_partial_and_joint_reads_give_what_numpy_gives(launch, path):
    launch(read_at_random, 3, path=path)


def reuse_and_free_buffers(rank, kind):
    from emulators import cxi

    def allocate():
        if kind == "tensor":
            import torch

            return torch.zeros(16, 2**14, dtype=torch.int64)
        return np.zeros((16, 2**14), np.int64)

    whole = np.arange(16 * 2**14).reshape(16, -1)
    with rank.store() as store:
        x = store.add("x", whole[8 * rank.rank :][:8])
        remote = np.arange(8)[::-1] + 8 * (1 - rank.rank)
        x[remote]
        for _ in range(3):
            store.barrier()
            before = cxi.counters()
            buffer = allocate()
            x.read(remote, out=buffer[:8])
            cold = cxi.counters()
            x.read(remote, out=buffer[8:])
            x.read(remote[:4], out=buffer[2:6], part=())
            warm = cxi.counters()
            assert np.array_equal(buffer[8:], whole[remote])
            assert before["registrations"] < cold["registrations"] == warm["registrations"]
            del buffer
            assert cxi.counters()["live_regions"] == before["live_regions"] < warm["live_regions"]


@pytest.mark.parametrize("kind", ["ndarray", "tensor"])
def test_a_buffer_stays_registered_for_exactly_as_long_as_it_lives(launch, kind):
    launch(
        reuse_and_free_buffers, 2, kind, path=TransferPath.strict("verbs"), torch=kind == "tensor"
    )


@pytest.mark.parametrize("path", ["local", "tcp"], indirect=True)
def test_tiny_pieces_of_many_rows_arrive_and_are_counted(launch, path):
    def body(rank):
        random = np.random.default_rng(8)
        whole = random.integers(256, size=(400, 5, 40), dtype=np.uint8)
        own, offsets = np.split(whole, 2)[rank.rank], np.arange(0, 401, 4)
        with rank.store() as store:
            x, r = store.add("x", own), store.add_ragged("r", own, offsets[:51])
            for count in 1, 128, 300:
                indices = random.integers(100, size=count)
                for size in 1, 2, 3, 4, 8, 12, 32, 33:
                    for across in slice(None, None, -2), 4:
                        part = (across, slice(-size, None))
                        assert_same(x.read(4 * indices, part=part), whole[4 * indices, *part])
                        assert_ragged(r.read(indices, part=part), whole, offsets, indices, part)
            before = store.stats().peers[1]
            # The last byte of each line lies next to the first of the next.
            x.read(range(150, 250), part=(slice(None), slice(None, None, 13)))
            after = store.stats().peers[1]
            assert (after.pieces - before.pieces, after.bytes - before.bytes) == (751, 1000)

    launch(body, 2, path=path)


def test_arrays_share_the_read_of_their_offsets_only_if_every_ranks_are_the_same(launch, path):
    def body(rank):
        random = np.random.default_rng(9)
        lengths = random.integers(1, 5, 60)
        # They differ in rank 2 alone, and not in its total.
        other = np.concatenate([lengths[:40], lengths[:39:-1]])
        first, last = BOUNDS[rank.rank : rank.rank + 2]
        arrays = {}
        with rank.store() as store:
            for name, each, width in ("a", lengths, 2), ("b", other, 3), ("c", lengths, 4):
                offsets = np.concatenate([[0], np.cumsum(each)])
                arrays[name] = random.random((offsets[-1], width)), offsets
                own = offsets[first : last + 1]
                store.add_ragged(name, arrays[name][0][own[0] : own[-1]], own - own[0])
            for indices in [random.integers(60, size=30), slice(None, None, -1), []]:
                for part in (), (slice(1),):
                    found = store.read(list(arrays), indices, part=[part] * 3)
                    for pair, array in zip(found, arrays.values(), strict=True):
                        assert_ragged(pair, *array, indices, part)
            before = store.stats().peers[2].bytes
            store.read(list(arrays), [45], part=[0] * 3)
            values = 8 * (2 * lengths[45] + other[45])
            return store.stats().peers[2].bytes - before - values

    assert launch(body, 3, path=path) == [2 * 16] * 3

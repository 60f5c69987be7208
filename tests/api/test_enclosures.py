"""Ragged values that their owners send along with the offsets, where owners are asked."""

import dataclasses

import numpy as np
import pytest

from emulators import cxi
from harness import TransferPath

from .samples import assert_ragged, assert_same

ROWS = 60


def rows_of_lengths(lengths):
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return np.arange(offsets[-1] * 2, dtype=np.float32).reshape(-1, 2), offsets


def add_share(store, name, values, offsets):
    own = offsets[store.rank * ROWS : (store.rank + 1) * ROWS + 1]
    return store.add_ragged(name, values[own[0] : own[-1]], own - own[0])


def asking(**settings):
    """The strict layer, which counts messages, with requests in place of one-sided reads."""
    path = TransferPath.strict(**settings)
    return dataclasses.replace(
        path, environment=path.environment | {"NEARWIRE_FABRIC_READS": "request"}
    )


@pytest.mark.parametrize(("length", "requests"), [(3, 1), (40_000, 3)])
def test_fields_that_fit_in_one_reply_take_one_request(launch, length, requests):
    def body(rank):
        with rank.store() as store:
            add_share(store, "r", *rows_of_lengths([length] * 2 * ROWS))
            store.add("x", np.arange(ROWS))
            cxi.reset()
            for _ in range(20 if rank.rank == 0 else 0):
                store.read(["x", "r"], [ROWS + 7, ROWS + 1])
            return cxi.counters()["sends"]

    # The rest are heartbeats.
    assert launch(body, 2, path=asking())[0] // 20 == requests


@pytest.mark.parametrize("nics", [None, 2])
def test_rows_arrive_and_are_counted_whether_or_not_their_owner_encloses_them(launch, nics):
    def body(rank):
        random = np.random.default_rng(5)
        # A few of the last rank's rows overfill a reply.
        long = rows_of_lengths(random.integers(0, np.repeat([4, 4, 9000], ROWS)))
        short = rows_of_lengths(random.integers(0, 3, 3 * ROWS))
        fixed = np.arange(3 * ROWS)
        with rank.store() as store:
            add_share(store, "long", *long)
            add_share(store, "short", *short)
            store.add("fixed", np.split(fixed, 3)[rank.rank])
            # The offsets of every other row lie together, and are asked for as one piece.
            wanted = [slice(None), slice(1, None, 2), [], [130, 130], random.integers(180, size=90)]
            for indices in wanted:
                found = store.read(["short", "fixed", "long", "short"], indices)
                assert_ragged(found[0], *short, indices)
                assert_same(found[1], fixed[indices])
                assert_ragged(found[2], *long, indices)
                assert_ragged(found[3], *short, indices)
                whole, part = store.read(["short", "short"], indices, part=[None, (1,)])
                assert_ragged(whole, *short, indices)
                assert_ragged(part, *short, indices, (1,))
            return store.stats()

    path = asking(nics=nics) if nics else TransferPath.named("tcp")
    for stats in launch(body, 3, path=path):
        assert sum(nic.bytes for nic in stats.nics.values()) == stats.paths["request"].bytes


@pytest.mark.parametrize("path", ["tcp"], indirect=True)
def test_enclosed_values_leave_a_buffer_that_is_too_small_as_it_was(launch, path):
    def body(rank):
        values, offsets = rows_of_lengths([3] * 2 * ROWS)
        with rank.store() as store:
            ragged, out = add_share(store, "r", values, offsets), np.full((5, 2), -1, np.float32)
            with pytest.raises(ValueError, match="out has 40 bytes"):
                ragged.read([0, -1], out)
            assert (out == -1).all()
            assert_ragged(ragged.read([-1], out), values, offsets, [-1])

    launch(body, 2, path=path)

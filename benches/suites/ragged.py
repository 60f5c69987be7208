"""Rows that differ in length: batches of graphs, and ragged rows beside fixed ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nearwire as nw
from frame import (
    BATCH,
    PATHS,
    Bench,
    Indices,
    Job,
    Row,
    Shards,
    Words,
    faster,
    open_store,
    reading,
    within,
)
from frame.shards import words_at, words_from

BY_HAND = "a read per field per graph"
FIXED = "fixed rows"
LARGEST_ROW = 12_800

# Small molecules. For each field: its elements for an atom, and an element's 8-byte words.
# As in any graph, the fields of nodes have the same offsets, and so have those of edges.
FEWEST_ATOMS, MOST_ATOMS = 9, 29
GRAPH_FIELDS = {"features": (1, 6), "positions": (1, 3), "bonds": (2, 2), "bond_features": (2, 2)}
GRAPH_BYTES = (FEWEST_ATOMS + MOST_ATOMS) * 4 * sum(n * words for n, words in GRAPH_FIELDS.values())


def run(bench: Bench) -> None:
    bench.launch(on_every_path)


def on_every_path(job: Job) -> Iterator[Row]:
    for path in PATHS:
        with open_store(job, path) as store:
            yield _graphs(job, store, path)
            for size in job.scale.row_sizes:
                if size <= LARGEST_ROW:
                    yield _beside_fixed(Shards(job, size), store, path)


class Field:
    """A ragged array, of which every rank knows all `lengths` in order to check what it reads."""

    def __init__(self, shards: Shards, lengths: NDArray[np.int64], words: int) -> None:
        self.words = words
        self.offsets = np.concatenate([[0], np.cumsum(lengths)])
        first = shards.job.rank * shards.rows
        own = self.offsets[first : first + shards.rows + 1]
        self.own_offsets = own - own[0]
        self.own = words_from(int(own[0]) * words, int(own[-1] - own[0]) * words).reshape(-1, words)
        self.out = np.ones((BATCH * int(lengths.max()), words), np.uint64)

    def check(self, indices: Indices, result: tuple[Words, Any]) -> None:
        values, offsets = result
        starts, ends = self.offsets[indices], self.offsets[indices + 1]
        positions = np.concatenate(list(map(np.arange, starts * self.words, ends * self.words)))
        np.testing.assert_array_equal(offsets, [0, *np.cumsum(ends - starts)])
        np.testing.assert_array_equal(values.ravel(), words_at(positions))


def _lengths(shards: Shards, least: int, most: int) -> NDArray[np.int64]:
    """The same on every rank."""
    return np.random.default_rng(0).integers(least, most + 1, shards.job.size * shards.rows)


def _graphs(job: Job, store: nw.Store, path: str) -> Row:
    shards = Shards(job, GRAPH_BYTES)
    atoms = _lengths(shards, FEWEST_ATOMS, MOST_ATOMS)
    names = list(GRAPH_FIELDS)
    fields = [Field(shards, atoms * count, words) for count, words in GRAPH_FIELDS.values()]
    outs, flat_arrays = [field.out for field in fields], []
    for name, field in zip(names, fields, strict=True):
        store.add_ragged(name, field.own, field.own_offsets)
        flat_arrays.append(store.add(f"flat {name}", field.own))

    def together(indices: Indices) -> Any:
        def work() -> Any:
            for step in indices:
                result = store.read(names, step, outs)
            return result

        return work

    def by_hand(indices: Indices) -> Any:
        """With an index of all offsets on each rank. Its look-ups are not even timed."""
        calls = []
        for step in indices:
            result = []
            for field, array in zip(fields, flat_arrays, strict=True):
                starts, ends = field.offsets[step], field.offsets[step + 1]
                places = [0, *np.cumsum(ends - starts).tolist()]
                for at, rows in enumerate(map(slice, starts.tolist(), ends.tolist())):
                    calls.append((array.read, rows, field.out[places[at] : places[at + 1]]))
                result.append((field.out[: places[-1]], places))

        def work() -> Any:
            for read, rows, out in calls:
                read(rows, out)
            return result

        return work

    def check(indices: Indices, results: Any) -> None:
        for field, result in zip(fields, results, strict=True):
            field.check(indices, result)

    cost = job.compare({"ours": together, BY_HAND: by_hand}, shards.draw, check, BATCH)
    for name in store:
        store.remove(name)
    targets = [faster(5 if path == "local" else 10)]
    case = f"graphs of 4 fields, {path}"
    return Row(case, cost["ours"], BY_HAND, cost[BY_HAND], targets, GRAPH_BYTES)


def _beside_fixed(shards: Shards, store: nw.Store, path: str) -> Row:
    """The ragged rows have from half to one and a half times the fixed rows' length."""
    half = shards.words // 2
    field = Field(shards, _lengths(shards, shards.words - half, shards.words + half), 1)
    ragged = store.add_ragged("ragged", field.own, field.own_offsets)
    fixed = store.add("fixed", shards.own)

    def check(indices: Indices, result: Any) -> None:
        (field.check if isinstance(result, tuple) else shards.check)(indices, result)

    contenders = {"ours": reading(ragged, field.out), FIXED: reading(fixed, shards.buffer())}
    cost = shards.job.compare(contenders, shards.draw, check, BATCH)
    store.remove("ragged")
    store.remove("fixed")
    targets = [within(2 if path.startswith("one-sided") else 1.5)]
    return Row(f"ragged, {path}", cost["ours"], FIXED, cost[FIXED], targets, shards.row_bytes)

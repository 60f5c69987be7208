"""Ragged rows and reads of several arrays, on one rank."""

import weakref

import numpy as np
import pytest

from .samples import assert_ragged, assert_same, ragged, random_part, random_rows


@pytest.mark.parametrize("item_shape", [(), (3, 4)])
def test_random_ragged_reads_give_what_numpy_gives(store, item_shape):
    random = np.random.default_rng(0)
    values, offsets = ragged(random, 30, item_shape)
    r = store.add_ragged("r", values, offsets)
    assert r.shape == (30, None, *item_shape)
    for _ in range(200):
        indices, part = random_rows(random, 30), random_part(random, item_shape)
        assert_ragged(r.read(indices, part=part), values, offsets, indices, part)
        assert_ragged(r.read_async(indices).wait(), values, offsets, indices)
        assert np.array_equal(r.lengths(indices), np.diff(offsets)[indices])


def test_one_integer_gives_the_row_and_any_other_index_offsets_too(store):
    r = store.add_ragged("r", np.arange(9), [2, 4, 4, 7])
    assert [row.tolist() for row in r] == [[2, 3], [], [4, 5, 6]]
    assert [each.tolist() for each in r[[-1]]] == [[4, 5, 6], [0, 3]]


@pytest.mark.parametrize("step", [1, 2])
def test_ragged_values_fill_the_front_of_out(store, step):
    r = store.add_ragged("r", np.arange(7), [0, 2, 2, 7])
    out = np.full(6 * step, -1)[::step]
    values, _ = r.read([0, 1, 0], out=out)
    assert np.shares_memory(values, out)
    assert (values.tolist(), out.tolist()) == ([0, 1, 0, 1], [0, 1, 0, 1, -1, -1])
    with pytest.raises(ValueError, match="out has"):
        r.read([2, 2], out=out)


def test_empty_ragged_rows_are_filled_through_local(store):
    q = store.empty_ragged("q", [2, 0, 1], (2,), np.int16)
    assert q.local_offsets.tolist() == [0, 2, 2, 3]
    q.local[2] = 5
    assert [row.tolist() for row in q] == [[[0, 0], [0, 0]], [], [[5, 5]]]
    assert store.empty_ragged("hollow", [2, 1], (0,), float).local.shape == (3, 0)
    with pytest.raises(TypeError, match="ragged"):
        q.write(0, 1)


@pytest.mark.parametrize(
    ("offsets", "error", "cause"),
    [
        ([0, 3, 2], ValueError, "decrease"),
        ([-1, 2], ValueError, "negative"),
        ([0, 6], ValueError, "past the end"),
        ([], ValueError, "empty"),
        ([[0, 1]], ValueError, "one axis"),
        (np.array([0, 2**63], np.uint64), ValueError, "out of range"),
        ([0.0, 1.0], TypeError, "integers"),
    ],
)
def test_bad_offsets_are_refused(store, offsets, error, cause):
    with pytest.raises(error, match=cause):
        store.add_ragged("r", np.arange(5), offsets)
    assert "r" not in store


@pytest.mark.parametrize(("lengths", "cause"), [([1, -1], "negative"), ([2**62] * 4, "add up")])
def test_bad_lengths_are_refused(store, lengths, cause):
    with pytest.raises(ValueError, match=cause):
        store.empty_ragged("q", lengths, (), np.uint8)


def test_ragged_tensors_come_back_as_tensors(store):
    torch = pytest.importorskip("torch")
    r = store.add_ragged("r", torch.arange(5).bfloat16(), torch.tensor([0, 3, 5]))
    for out in (None, torch.empty(9, dtype=torch.bfloat16)):
        values, offsets = r.read([1, 0], out=out)
        assert torch.equal(values, torch.tensor([3, 4, 0, 1, 2]).bfloat16())
        assert torch.equal(offsets, torch.tensor([0, 2, 5]))


def test_several_arrays_each_take_their_own_out_and_part(store):
    grid, out = np.arange(12).reshape(3, 4), np.zeros((2, 2), np.int64)
    store.add("x", grid)
    store.add_ragged("r", grid, [0, 1, 1, 3])
    pending = store.read_async(["x", "r", "x"], [2, 0], [out, None, None], [np.s_[1:3], 0, None])
    part, (values, offsets), whole = pending.wait()
    assert pending.done() and pending.wait()[2] is whole and part is out
    assert_same(out, grid[[2, 0], 1:3])
    assert (values.tolist(), offsets.tolist()) == ([4, 8, 0], [0, 2, 3])
    assert_same(whole, grid[[2, 0]])


def test_mistakes_in_a_read_of_several_arrays_are_named(store):
    store.add("x", np.arange(3))
    store.add("longer", np.arange(4))
    out = np.zeros(1, np.int64)
    for error, cause, names, options in [
        (KeyError, "y", ["x", "y"], {}),
        (TypeError, "list of names", "x", {}),
        (ValueError, "at least one", [], {}),
        (ValueError, "one length", ["x", "longer"], {}),
        (TypeError, "for each name", ["x"], {"out": out}),
        (ValueError, "2 entries", ["x"], {"part": [None, None]}),
        (ValueError, "overlap", ["x", "x"], {"out": [out, out]}),
    ]:
        with pytest.raises(error, match=cause):
            store.read(names, [1], **options)
    assert out[0] == 0


@pytest.mark.parametrize("kind", [np.ndarray, type("Subclass", (np.ndarray,), {})])
def test_the_front_of_out_is_a_view_that_keeps_it(store, kind):
    r = store.add_ragged("r", np.arange(14).reshape(7, 2), [0, 2, 2, 7])
    out = np.zeros((6, 2), int).view(kind).copy()
    watch = weakref.ref(out)
    values, _ = r.read([0], out=out)
    values += 1
    assert (type(values), out[:3].tolist()) == (kind, [[1, 2], [3, 4], [0, 0]])
    del out
    assert watch() is values.base is not None

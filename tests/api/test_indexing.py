"""Indexing, `read` and `write` on one rank, against NumPy."""

import sys

import numpy as np
import pytest

from .samples import assert_same, part_of_rows, random_part, random_rows, random_slice

WHOLE = np.arange(7 * 4 * 5 * 3, dtype=np.int32).reshape(7, 4, 5, 3)


@pytest.fixture
def x(store):
    return store.add("x", WHOLE)


def random_entry(random):
    return [
        lambda: int(random.integers(-4, 4)),
        lambda: np.int8(random.integers(-3, 3)),
        lambda: random_slice(random, 4),
        lambda: random_slice(random, 4),
        lambda: random.integers(-3, 3, 2),
        lambda: random.integers(-3, 4, (3, 1)).tolist(),
        lambda: np.array(random.integers(3)),
        lambda: random.random([7, 4, 5, (7, 4), (4, 5)][random.integers(5)]) < 0.4,
        lambda: bool(random.integers(2)),
        lambda: None,
        lambda: ...,
    ][random.integers(11)]()


@pytest.mark.parametrize("whole", [WHOLE, WHOLE[:, 0, 0, 0], WHOLE[:, :, 0, 0]], ids=np.ndim)
def test_random_keys_give_what_numpy_gives(store, whole):
    x, random, answered = store.add("x", whole), np.random.default_rng(0), 0
    for _ in range(3000):
        key = tuple(random_entry(random) for _ in range(random.integers(5)))
        key = key[0] if len(key) == 1 and random.integers(2) else key
        try:
            expected = whole[key]
        except IndexError:
            with pytest.raises(IndexError):
                x[key]
            continue
        try:
            found = x[key]
        except IndexError as error:
            # NumPy lets an index that is out of range pass if nothing is selected.
            assert expected.size == 0 and "out of range" in str(error), key
            continue
        assert_same(found, expected, key)
        answered += 1
    assert answered > 1000


def test_random_reads_of_parts_give_what_numpy_gives(x):
    random = np.random.default_rng(1)
    for _ in range(500):
        indices, part = random_rows(random, len(x)), random_part(random, WHOLE.shape[1:])
        expected = part_of_rows(WHOLE, indices, part)
        assert_same(x.read(indices, part=part), expected, (indices, part))
        out = np.empty(expected.shape, expected.dtype, order=random.choice(["C", "F"]))
        assert x.read_async(indices, out, part).wait() is out
        assert np.array_equal(out, expected)
        out[...] = -1
        assert x.read(indices, out, part) is out
        assert np.array_equal(out, expected)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "i8", "u8", ">i8", ">u2"])
def test_indices_may_have_any_integer_type(x, dtype):
    indices = np.array([6, 9, 0, 9, 3], dtype)[::2]
    assert_same(x[indices], WHOLE[[6, 0, 3]])
    assert_same(x[indices[0]], WHOLE[6])


@pytest.mark.parametrize("index", [7, -8, 2**63 - 1, -(2**63), 2**64 - 1, 2**70])
def test_an_index_out_of_range_is_named_and_never_wraps(x, index):
    for key in (index, [index], np.array([index]), np.array(index), (index, 0), ([index], 0)):
        with pytest.raises(IndexError, match=str(index)):
            x[key]


@pytest.mark.parametrize("key", [1.0, [0.5], np.zeros(0), "a", [None], {}, np.ones(6, bool)])
def test_what_is_no_index_raises_index_error(x, key):
    for call in (x.__getitem__, x.read, x.read_async):
        with pytest.raises(IndexError):
            call(key)


def test_bad_slices_raise_as_in_numpy(x):
    with pytest.raises(ValueError, match="zero"):
        x[::0]
    with pytest.raises(TypeError, match="slice indices"):
        x[1.0:]
    assert_same(x[-(2**70) : 2**70 : 2**70], WHOLE[:1])
    assert_same(x[:, :: -(2**70)], WHOLE[:, -1:])


@pytest.mark.parametrize("part", [4, (0, 0, 0, 0), [0, 1], 0.5])
def test_a_bad_part_raises_index_error(x, part):
    with pytest.raises(IndexError):
        x.read([0], part=part)


def test_common_reads_run_no_python_code(store, x):
    r = store.add_ragged("r", WHOLE, [0, 1, 2, 2, 3])
    indices, out = np.array([[3, 1]]), np.empty((1, 2, 4, 5, 3), np.int32)
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        x[3], x[-1], x[indices[0, 0]], x[indices], x[1:5], x[[1, 2]], x.read(indices)
        x.read(indices, out=out), x.read(2, out=out[0, 0])
        r[1], r[indices], r.read(indices), r.read(indices, out=out[0])
        x[indices, 1:3, -1], x[1, 2], x.read(indices, part=slice(2)), x.read(1, out[0, 0, 0], 3)
        common = calls.copy()
        x[1, None]
    finally:
        sys.setprofile(None)
    assert common == []
    assert "_index" in calls


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: np.zeros((3, 4, 5, 3), np.int32), ValueError, "shape"),
        (lambda: np.zeros((2, 60), np.int32), ValueError, "shape"),
        (lambda: np.zeros((2, 4, 5, 3), np.float32), TypeError, "float32"),
        (lambda: np.zeros((2, 4, 5, 3), ">i4"), TypeError, ">i4"),
        (lambda: np.frombuffer(bytes(480), np.int32).reshape(2, 4, 5, 3), ValueError, "read-only"),
        (lambda: np.broadcast_to(np.int32(0), (2, 4, 5, 3)), ValueError, "read-only"),
        (lambda: [0], TypeError, "list"),
    ],
)
def test_a_wrong_out_is_refused_untouched(x, make, error, cause):
    out = make()
    with pytest.raises(error, match=cause):
        x.read(np.array([1, 2]), out=out)
    assert not np.any(out)


@pytest.mark.parametrize("step", [1, 2])
def test_an_out_inside_the_shard_is_refused(x, step):
    with pytest.raises(ValueError, match="overlaps"):
        x.read([5, 6], out=x.local[::step][:2])
    assert_same(x[:], WHOLE)


def test_the_indices_may_be_their_own_out(store):
    x = store.add("x", np.arange(1000)[::-1])
    for part in (None, ()):
        indices = np.arange(1000)
        x.read(indices[:-1], out=indices[1:], part=part)
        assert indices[1:].tolist() == list(range(999, 0, -1))


def test_random_writes_do_what_assignment_does(x):
    random, model = np.random.default_rng(2), WHOLE.copy()
    for _ in range(200):
        indices = random_rows(random, len(x))
        shape = model[indices].shape
        values = random.random(shape[random.integers(len(shape) + 1) :]) * 100
        values = [values, np.asfortranarray(values, np.int32), 7][random.integers(3)]
        x.write(indices, values)
        model[indices] = values
        assert_same(x.local, model)


def test_rows_may_be_written_from_the_shard_itself(x):
    x.write(slice(1, None), x.local[:-1])
    assert_same(x[1:], WHOLE[:-1])


def test_values_that_do_not_broadcast_write_nothing(x):
    with pytest.raises(ValueError, match="broadcast"):
        x.write([0, 1], np.zeros(2))
    assert_same(np.asarray(x), WHOLE)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (4, 0), (4, 2, 0)])
def test_arrays_without_bytes_are_indexed_like_any_other(store, shape):
    whole = np.zeros(shape)
    x = store.add("x", whole)
    for key in (slice(None), [], slice(None, None, -1), ..., (slice(1, 3), None)):
        assert_same(x[key], whole[key])
    assert [row.shape for row in x] == [row.shape for row in whole]


def test_a_tuple_is_not_taken_for_rows_to_write(store):
    x = store.add("x", np.zeros((3, 2)))
    with pytest.raises(IndexError, match="whole rows"):
        x.write(np.s_[2, 1], 5)
    assert not x[:].any()


def test_an_out_whose_items_share_memory_is_refused(store):
    out = np.lib.stride_tricks.as_strided(np.zeros(1), (2,), (0,))
    with pytest.raises(ValueError, match="broadcast"):
        store.add("x", np.arange(3.0)).read([0, 1], out=out)


@pytest.mark.parametrize("part", [None, slice(None)])
def test_an_out_whose_mask_would_hide_the_rows_is_refused(x, part):
    with pytest.raises(ValueError, match="masked"):
        x.read([1], np.ma.masked_all((1, *x.shape[1:]), x.dtype), part)

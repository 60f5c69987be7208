"""The members that `DistDataset` and `DistDatasetReader` share."""

import math
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import nearwire as nw
from nearwire import _dtypes
from nearwire.torch._columns import tensor_dtype
from nearwire.torch._layout import RECORDS, Field, array_name
from nearwire.torch._overriding import makes_samples_singly, overrides
from nearwire.torch._samples import Decode, Rows, Samples

from .._store import PyDDStore


class LoaderThread(threading.local):
    """What a `ThreadDataLoader` tells its threads about themselves."""

    number: int | None = None
    has_own_reader = False


this_thread = LoaderThread()


def is_on(variable: str) -> bool:
    """For the switches that are on by default."""
    return os.environ.get(variable, "1") not in ("", "0")


class DistSamples(Samples):
    """Samples that are read through a `PyDDStore`, which counts the reads and can free them."""

    def __init__(
        self, ddstore: PyDDStore, store: nw.Store, name: str, device: Any, decode: Decode | None
    ) -> None:
        super().__init__(store, name, device, decode)
        self.total_ns = len(self)
        self._given_device = device
        self._ddstore = ddstore
        # By process, and by the number of a loader's thread.
        self._readers: dict[tuple[int, int | None], PyDDStore] = {}
        self._reads_batches = os.environ.get("DDSTORE_BATCH_GET") != "0"

    @property
    def ddstore(self) -> PyDDStore:
        """Its `PyDDStore`; in a loader's thread or a forked child, a reader of their own."""
        pid = os.getpid()
        has_own = this_thread.has_own_reader and self._ddstore.method != 0
        if pid == self._pid and not has_own:
            return self._ddstore
        key = pid, this_thread.number if has_own else None
        return self._readers.get(key) or self._readers.setdefault(key, self._ddstore.fork_reader())

    @property
    def device(self) -> Any:
        """The GPU that tensor fields are read onto, as it was given. None in a forked child."""
        return self._gpu() and self._given_device

    @property
    def shapes(self) -> Any:
        """Each field's shape, arranged like a sample."""
        return self._layout.arrange([field.shape for field in self._layout.fields])

    @property
    def dtypes(self) -> Any:
        """Each field's dtype, by name unless it is a record's, arranged like a sample."""
        fields = self._layout.fields
        return self._layout.arrange([f.dtype if f.kind in RECORDS else _name(f) for f in fields])

    @property
    def schema(self) -> dict[str, Any]:
        """The structure, keys and fields of a sample, as plain values."""
        fields = self._layout.fields
        kinds = ["record" if field.kind == "recscalar" else field.kind for field in fields]
        return {
            "structure": self._layout.structure,
            "keys": [str(field.key) for field in fields],
            "fields": [
                {"kind": kind, "dtype": _name(field), "shape": list(field.shape)}
                for kind, field in zip(kinds, fields, strict=True)
            ],
        }

    def len(self) -> int:
        """The number of samples."""
        return self.total_ns

    def get(self, idx: Any) -> Any:
        """One sample, in new memory."""
        return super().__getitem__(idx)

    def __getitem__(self, idx: Any) -> Any:
        return self.get(idx)

    def __getitems__(
        self, indices: Sequence[Any], out: Mapping[Any, Any] | None = None
    ) -> list[Any]:
        """A list of samples. With `out`, from `alloc`, they are views of its first rows."""
        if makes_samples_singly(self, DistSamples, "__getitem__", "get"):
            return [self[index] for index in indices]
        if out is None and not self._reads_batches:
            return [DistSamples.get(self, index) for index in indices]
        rows = self._rows(indices)
        return self._samples(rows, self._first_rows(self._layout.fields, rows, out))

    def read_rows(
        self, rows: Any, fields: Iterable[Any] | None = None, out: Mapping[Any, Any] | None = None
    ) -> dict[Any, Any]:
        """One stack of these rows for each field, by key or position. `decode` does not run."""
        chosen, rows = self._layout.select(fields), self._rows(rows)
        return self._stacked(chosen, rows, self._first_rows(chosen, rows, out))

    def alloc(self, n: int, fields: Iterable[Any] | None = None) -> dict[Any, Any]:
        """Registered buffers of `n` flat rows, for `out=`."""
        buffers = {}
        for field in self._layout.select(fields):
            buffer = self._new_column(field, n).reshape(n, math.prod(field.stored_shape))
            self._ddstore.register_recv(array_name(self.name, field), buffer)
            buffers[field.key] = buffer
        return buffers

    def release(self, bufs: Mapping[Any, Any]) -> None:
        """Unregisters what `alloc` gave."""
        for field in self._layout.select(bufs):
            self._ddstore.unregister_recv(array_name(self.name, field), bufs[field.key])

    def get_profile(self, name: str) -> dict[str, float]:
        """A variable's profile, summed over the readers of this dataset."""
        readers = [self._ddstore, *self._readers.values()]
        profiles = [reader.get_profile(name) for reader in readers if reader.has(name)]
        first = self._ddstore.get_profile(name)
        return {key: sum(profile[key] for profile in profiles) for key in first}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "store": None, "_ddstore": None, "_readers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned worker reads the arrays through a `PyDDStore` that never joins a group."""
        vars(self).update(state)
        self._ddstore = PyDDStore(method=1, rank=0, size=1, allgather=lambda mine: mine)
        self._expose_arrays()

    def _expose_arrays(self) -> None:
        self._ddstore._variables.update({array.name: array for array in self._arrays.values()})

    def _gives_stored_samples(self) -> bool:
        is_ours = not overrides(self, DistSamples, "__getitem__", "get", "__getitems__")
        return is_ours and self._decode is None and self._reads_batches

    def _fetch(self, fields: Sequence[Field], rows: Rows, out: Sequence[Any]) -> Sequence[Any]:
        ddstore = self.ddstore
        for field, column in zip(fields, out, strict=True):
            ddstore.get_batch(array_name(self._name, field), column, rows)
        return out

    def _first_rows(
        self, fields: Sequence[Field], rows: Rows, out: Mapping[Any, Any] | None
    ) -> Any:
        """The part of each buffer that these rows fill, in their shape."""
        return None if out is None else [_room(f, out.get(f.key), rows.size) for f in fields]


def _name(field: Field) -> str:
    return _dtypes.name_of(field.dtype)


def _room(field: Field, buffer: Any, count: int) -> Any:
    width = math.prod(field.stored_shape)
    if isinstance(buffer, np.ndarray):
        fits = buffer.dtype == field.stored_dtype and buffer.flags.c_contiguous
    else:
        is_tensor = field.kind == "torch" and hasattr(buffer, "is_contiguous")
        fits = is_tensor and buffer.dtype == tensor_dtype(field.dtype) and buffer.is_contiguous()
    if not fits or tuple(buffer.shape[1:]) != (width,) or len(buffer) < count:
        raise ValueError(
            f"out[{field.key!r}] must have {count} or more rows of {width} items of "
            f"{_dtypes.name_of(field.stored_dtype)}; make it with alloc"
        )
    return buffer[:count].reshape(count, *field.stored_shape)

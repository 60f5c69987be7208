"""Reads a dataset's samples back from its arrays."""

import operator
import os
from array import array as c_array
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from .._arguments import int64s
from .._errors import Error
from .._store import Store
from . import _columns, _graphs
from ._layout import Field, Layout, array_name, layout_name
from ._overriding import makes_samples_singly, overrides

Rows = NDArray[np.int64]
Decode = Callable[[Any, int], Any]


def accelerator(device: Any) -> torch.device | None:
    """A `device` argument, where None is the host. It gets an index, since threads differ."""
    if device is None or (device := torch.device(device)).type == "cpu":
        return None
    return torch.empty(0, device=device).device


class Samples(torch.utils.data.Dataset[Any]):
    """A map-style dataset over the arrays that a load has left in a store."""

    def __init__(self, store: Store, name: str, device: Any, decode: Decode | None) -> None:
        self._name = name
        self._store: Store | None = store
        self._layout = Layout.from_bytes(store[layout_name(name)][:].tobytes())
        self._arrays = {f.key: store[array_name(name, f)] for f in self._layout.fields}
        self._length = len(next(iter(self._arrays.values())))
        # Copies from mapped memory have no round trips to overlap.
        self._is_mapped = all(array._handle.is_mapped for array in self._arrays.values())
        self._device = accelerator(device)
        self._decode = decode
        self._pid = os.getpid()

    @property
    def name(self) -> str:
        """Its name in the store."""
        return self._name

    @property
    def device(self) -> torch.device | None:
        """The GPU that tensor fields are read onto. It is None in a worker process."""
        return self._gpu()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._samples(self._rows([operator.index(index)]))[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        if makes_samples_singly(self, Samples, "__getitem__"):
            return [self[index] for index in indices]
        return self._samples(self._rows(indices))

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker gets the arrays, which read through this process.
        return {**vars(self), "_store": None}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def _gives_stored_samples(self) -> bool:
        """Whether a loader may read columns in place of calling `__getitems__`."""
        is_ours = not overrides(self, Samples, "__getitem__", "__getitems__")
        return is_ours and self._decode is None

    def _rows(self, indices: Any) -> Rows:
        if type(indices) is list and indices and type(indices[0]) is int:
            # A sampler's list. NumPy would first go through it to find its type.
            try:
                return np.frombuffer(c_array("q", indices), np.int64)
            except (TypeError, OverflowError):
                pass
        rows = int64s("indices", indices, too_large=IndexError)
        if rows.ndim != 1:
            raise ValueError(f"indices must be one-dimensional, not of shape {rows.shape}")
        return rows

    def _samples(self, rows: Rows, out: Sequence[Any] | None = None) -> list[Any]:
        layout = self._layout
        columns = self._columns(layout.fields, rows, out)
        each = zip(*map(_columns.split, layout.fields, columns), strict=True)
        if layout.structure == "graph":
            samples = [_graphs.graph_of(layout.fields, values) for values in each]
        else:
            samples = list(map(layout.arrange, each))
        if self._decode is None:
            return samples
        return list(map(self._decode, samples, (rows % self._length).tolist()))

    def _stacked(
        self, fields: Sequence[Field], rows: Rows, out: Sequence[Any] | None = None
    ) -> dict[Any, Any]:
        columns = zip(fields, self._columns(fields, rows, out), strict=True)
        return {field.key: _columns.stacked(field, column) for field, column in columns}

    def _columns(
        self, fields: Sequence[Field], rows: Rows, out: Sequence[Any] | None = None
    ) -> Sequence[Any]:
        if out is None:
            out = [self._new_column(field, len(rows)) for field in fields]
        return self._fetch(fields, rows, out)

    def _gpu(self) -> torch.device | None:
        return self._device if self._device is not None and self._pid == os.getpid() else None

    def _device_of(self, field: Field) -> torch.device | None:
        return self._gpu() if field.kind == "torch" else None

    def _new_column(self, field: Field, count: int) -> Any:
        """Room for `count` rows. The store makes the room for ragged ones."""
        if field.axis is not None:
            return None
        shape = (count, *field.stored_shape)
        if device := self._device_of(field):
            return torch.empty(shape, dtype=_columns.tensor_dtype(field.dtype), device=device)
        return np.empty(shape, field.stored_dtype)

    def _fetch(self, fields: Sequence[Field], rows: Rows, out: Sequence[Any]) -> Sequence[Any]:
        """Fills `out`, and returns the columns."""
        columns = list(out)
        flights: dict[Any, list[int]] = {}
        for at, field in enumerate(fields):
            if self._is_mapped or self._store is None or len(fields) == 1:
                device = self._device_of(field) if out[at] is None else None
                columns[at] = self._arrays[field.key].read(rows, out[at], None, device)
            else:
                flights.setdefault(self._device_of(field), []).append(at)
        for device, members in flights.items():
            assert self._store is not None
            names = [array_name(self._name, fields[at]) for at in members]
            if self._store._arrays.get(names[0]) is not self._arrays[fields[members[0]].key]:
                raise Error(f"the dataset {self._name!r} is closed")
            fetched = self._store.read(names, rows, [out[at] for at in members], device=device)
            for at, column in zip(members, fetched, strict=True):
                columns[at] = column
        for at, field in enumerate(fields):
            if field.axis is not None and isinstance(columns[at][0], torch.Tensor):
                values, offsets = columns[at]
                columns[at] = values.to(self._device_of(field) or "cpu"), int64s("offsets", offsets)
        return columns


class StoreDataset(Samples):
    """The public members of a dataset that may own its store."""

    _owns_store = True

    @property
    def store(self) -> Store:
        """The store that holds it."""
        if self._store is None:
            raise AttributeError("a dataset that was sent to another process has no store")
        return self._store

    def read(self, indices: Any, fields: Iterable[Any] | None = None) -> dict[Any, Any]:
        """These samples as one stack for each field, by key or position, without `decode`.

        A field of varying shape comes as `Packed`, and text as a list.
        """
        return self._stacked(self._layout.select(fields), self._rows(indices))

    def close(self) -> None:
        """Closes its own store, or removes it from the one it was given. Collective."""
        if self._owns_store:
            self.store.close()
        elif not self.store.closed and self._arrays_are_live():
            self.store.remove(layout_name(self.name))
            for array in self._arrays.values():
                self.store.remove(array.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._owns_store:
            self.store.__exit__(kind, exception, traceback)
        elif exception is None:
            # After an exception the other ranks may never join in.
            self.close()

    def __repr__(self) -> str:
        fields = f"fields {list(self._arrays)}"
        return (
            f"<nearwire.torch.{type(self).__name__} {self.name!r}, {len(self)} samples, {fields}>"
        )

    def _arrays_are_live(self) -> bool:
        array = next(iter(self._arrays.values()))
        return array.name in self.store and self.store[array.name] is array

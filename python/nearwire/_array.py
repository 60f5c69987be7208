"""An array whose rows are spread over the ranks of a store."""

import operator
import os
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from . import (
    _buffers,
    _devices,
    _dtypes,
    _exit,
    _gpu_array,
    _gpu_buffers,
    _gpu_reading,
    _indexing,
    _native,
    _tensors,
)
from ._arguments import natural
from ._batches import Batches
from ._files import saving
from ._paths import Path, parse_path
from ._pending import Pending
from ._reading import Field


class Array(_native.ArrayBase):
    """Rows of one shape, sharded over the ranks. It is indexed as the concatenated array would be.

    `Store.add` and `Store.empty` make one. It keeps its store open.
    """

    __module__ = "nearwire"

    _field_type = Field
    _item: np.dtype[Any]
    _as_tensor: bool

    def __new__(cls, store: _native.Store, handle: _native.Handle) -> Self:
        item, as_tensor = _dtypes.decode(handle.dtype), handle.note == _tensors.NOTE
        self = super().__new__(cls, handle, item, _tensors.from_ndarray if as_tensor else None)
        self._item, self._as_tensor = item, as_tensor
        return self

    def __init__(self, store: _native.Store, handle: _native.Handle) -> None:
        self._store = store
        self._handle = handle
        self._name = handle.name
        self._row_shape = tuple(handle.row_shape)
        self._registers_buffers = handle.registers_buffers
        self._gpu = handle.device
        # The caller's GPU buffer, if that itself is served.
        self._lent: Any = None

    @property
    def name(self) -> str:
        """Its name in the store."""
        return self._name

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of all shards together."""
        return (len(self), *self._row_shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """The dtype of results: PyTorch's if the shards were tensors, or else NumPy's."""
        return _buffers.converted(np.empty(0, self._item), self._as_tensor).dtype

    @property
    def device(self) -> str:
        """Where this rank's shard lies, and results land by default: "cpu", or a GPU."""
        return self._gpu or "cpu"

    @property
    def local_rows(self) -> range:
        """The rows that this rank holds."""
        return range(*self._handle.local_rows())

    @property
    def local(self) -> Any:
        """This rank's shard, in place. Other ranks see a change after `Store.barrier`."""
        result = _gpu_array.result if self._gpu else _buffers.result
        return result(self._handle.local(), self._item, self._local_shape(), self._as_tensor)

    @local.setter
    def local(self, values: Any) -> None:
        # `x.local += 1` ends by assigning.
        self.local[...] = values

    def read_async(
        self,
        indices: Any,
        out: Any = None,
        part: Any = None,
        device: Any = None,
        stream: Any = None,
    ) -> Pending[Any]:
        """Checks the arguments and starts a `read`. Leave `out` alone until `wait` has returned."""
        return self._start(indices, out, part, device, stream, None)

    def batches(
        self,
        index_batches: Iterable[Any],
        prefetch: int = 2,
        part: Any = None,
        device: Any = None,
        stream: Any = None,
    ) -> Batches[Any]:
        """Gives what `read` would for each of `index_batches`, and reads `prefetch` more ahead."""
        self._field(self._rows(slice(0)), None, part, device)
        prefetch = natural("prefetch", prefetch)
        feed = _native.Feed([self._share(part)], prefetch, True, device is None)

        def start(indices: Any, feed: _native.Feed) -> Pending[Any]:
            return self._start(indices, None, part, device, stream, feed)

        return Batches(index_batches, prefetch, feed, start)

    def write(self, indices: Any, rows: Any, stream: Any = None) -> None:
        """Overwrites rows in every copy, as `array[indices] = rows` would in NumPy.

        Other ranks see them after `Store.barrier`.
        """
        if isinstance(indices, tuple):
            raise IndexError("write takes whole rows, so no tuple: name several rows in a list")
        target = self._rows(indices)
        shape = (*target.shape, *self._row_shape)
        if self._gpu or _gpu_buffers.is_off_host(rows):
            shard = self._handle.local() if self._gpu else None
            memory = _gpu_buffers.assigned(rows, self._item, shape, stream, shard)
            return self._handle.write(target.which, memory)
        values = _buffers.assigned(rows, self._item, shape)
        if self._overlaps_shard(values):
            values = values.copy()
        self._handle.write(target.which, _buffers.memory_of("rows", values))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all rows as one .npy file, which appears whole or not at all. Collective."""
        saving.save(self, path)

    def path_to(self, rank: int) -> Path:
        """How this array's bytes travel from `rank`, and why."""
        rank, size = operator.index(rank), self._store.size
        if not 0 <= rank < size:
            raise IndexError(f"rank {rank} is out of range for a store of {size} ranks")
        return parse_path(self._handle.path_to(rank))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f'the rows of "{self.name}" cannot be gathered without a copy')
        return np.asarray(self.read(slice(None), device="cpu"), dtype)

    def __reduce__(self) -> Any:
        """A ticket, with which another process of this node reads it while it lives here."""
        return self._redeem, (self._handle.ticket(),)

    @classmethod
    def _redeem(cls, ticket: bytes) -> Self:
        store, handle = _native.Handle.redeem(ticket)
        _exit.stores.add(store)
        return cls(store, handle)

    def __repr__(self) -> str:
        kind, dtype = type(self).__name__, _dtypes.name_of(self._item)
        return f"<nearwire.{kind} {self.name!r}, shape {self.shape}, dtype {dtype}>"

    def _read(self, indices: Any, out: Any, part: Any, device: Any, stream: Any) -> Any:
        """`read`, in the cases that the base class leaves."""
        rows = self._rows(indices)
        field = self._field(rows, out, part, device, stream, True)
        return field.finish(_native.read([field.wanted], rows.which)[0])

    def _start(
        self, indices: Any, out: Any, part: Any, device: Any, stream: Any, feed: _native.Feed | None
    ) -> Pending[Any]:
        rows = self._rows(indices)
        field = self._field(rows, out, part, device, stream)
        transfer = _native.read_async([field.wanted], rows.which, feed)
        return Pending(transfer, lambda fetched: field.finish(fetched[0]))

    def _index(self, key: Any) -> Any:
        """Indexing, in the cases that the base class leaves."""
        rows, part, pick = selection = _indexing.select(key, self.shape, self._name)
        if self._gpu:
            return _gpu_reading.index(self, selection)
        ((memory, _),) = _native.read([(self._handle, part.steps, None)], rows.which)
        fetched = memory.view(self._item, (*rows.shape, *part.shape))
        if self._as_tensor and _tensors.loaded():
            return _tensors.from_ndarray(np.asarray(fetched[pick]))
        return fetched[pick]

    def _rows(self, indices: Any) -> _indexing.Rows:
        return _indexing.rows_of(indices, len(self), self._name)

    def _share(self, part: Any) -> tuple[Self, _indexing.Part]:
        return self, _indexing.part_of(part, self._row_shape)

    def _field(
        self,
        rows: _indexing.Rows,
        out: Any,
        part: Any,
        device: Any,
        stream: Any = None,
        is_blocking: bool = False,
    ) -> Field:
        part = _indexing.part_of(part, self._row_shape)
        if self._gpu or device is not None or _gpu_buffers.is_off_host(out):
            return _gpu_reading.field(self, rows, part, out, device, stream, is_blocking)
        return self._field_type(self, rows, part, out, device)

    def _finish_local_work(self) -> None:
        """Waits for what the program has queued on its shard, which is on a GPU."""
        if self._lent is not None:
            order = _gpu_buffers.order_of(self._lent, None)
        else:
            order = _devices.order(self.device, None)
        if order:
            order.wait()

    def _local_shape(self) -> tuple[int, ...]:
        return (len(self.local_rows), *self._row_shape)

    def _overlaps_shard(self, array: NDArray[Any]) -> bool:
        if self._gpu or not self.local_rows:
            return False
        shard = self._handle.local()
        return np.may_share_memory(array, shard.view(np.dtype(np.uint8), (shard.nbytes,)))

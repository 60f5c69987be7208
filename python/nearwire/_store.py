"""A set of named arrays, sharded over the ranks of a group."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np

from . import _devices, _exit, _exit_status, _native, _shards
from ._arguments import natural
from ._array import Array
from ._batches import Batches
from ._errors import Error
from ._files import loading
from ._groups import native_group
from ._indexing import Rows
from ._paths import Paths, parse_paths
from ._pending import Pending
from ._ragged import RaggedArray
from ._reading import Field, finish_all
from ._stats import Stats, parse_stats

A = TypeVar("A", bound=Array)


class Store:
    """Named arrays that are sharded over the ranks of `group`. Opening it is collective.

    An option left at None comes from its `NEARWIRE_*` variable, if that is set. Otherwise
    `transport` is "auto", `timeout` is 60 seconds, and `width` is all the ranks.
    """

    __module__ = "nearwire"

    _has_gpu_shards = False

    def __init__(
        self,
        group: Any = None,
        transport: str | None = None,
        provider: str | None = None,
        nics: str | Sequence[str] | None = None,
        width: int | None = None,
        timeout: float | None = None,
        require_direct: bool = False,
    ) -> None:
        self._prepare(
            group,
            transport=transport,
            provider=provider,
            nics=nics,
            width=width,
            timeout=timeout,
            require_direct=require_direct,
        )
        self._native.join()

    @classmethod
    def _lazy(cls, group: Any = None, **options: Any) -> Self:
        """A store that joins its group with the first call that needs the other ranks."""
        store = cls.__new__(cls)
        store._prepare(group, **options)
        return store

    def _prepare(self, group: Any, **options: Any) -> None:
        # A communicator must outlive the introductions.
        self._group = group
        self._native = _native.Store(native_group(group), {"gpu": _devices.current_gpu()} | options)
        # Kept here, so that a forked child finds them without taking a lock.
        self._arrays: dict[str, Array] = {}
        _exit.stores.add(self._native)
        if self._native.size > 1:
            _exit_status.watch()

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._native.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._native.size

    @property
    def width(self) -> int:
        """How many ranks hold one full copy of the data."""
        return self._native.width()

    @property
    def closed(self) -> bool:
        """Whether this rank has closed it."""
        return self._native.closed

    def add(self, name: str, shard: Any, copy: bool = True) -> Array:
        """Adds the array that the ranks' shards make in rank order. Collective.

        With `copy=False` the store serves the caller's own buffer, and keeps it alive.
        """
        return self._add(Array, name, lambda: _shards.of_buffer("the shard", shard, copy))

    def empty(
        self, name: str, rows: int, row_shape: int | Sequence[int], dtype: Any, device: Any = None
    ) -> Array:
        """Adds an array of zeros, of which this rank holds `rows`. Collective."""
        return self._add(Array, name, lambda: _shards.of_zeros(rows, row_shape, dtype, device))

    def add_ragged(self, name: str, values: Any, offsets: Any, copy: bool = True) -> RaggedArray:
        """Adds ragged rows. Local row `i` is `values[offsets[i]:offsets[i + 1]]`. Collective."""
        return self._add(RaggedArray, name, lambda: _shards.of_ragged_buffer(values, offsets, copy))

    def empty_ragged(
        self,
        name: str,
        lengths: Any,
        item_shape: int | Sequence[int],
        dtype: Any,
        device: Any = None,
    ) -> RaggedArray:
        """Adds ragged rows of zeros, of which this rank's have these `lengths`. Collective."""
        return self._add(
            RaggedArray, name, lambda: _shards.of_ragged_zeros(lengths, item_shape, dtype, device)
        )

    def load(
        self,
        name: str,
        source: Any,
        key: str | None = None,
        device: Any = None,
        progress: bool | None = None,
    ) -> Array:
        """Adds the array in `source`, of which each rank reads only its own rows. Collective.

        `source` is a .npy or safetensors file, an array that can be sliced, or a list of these.
        `key` names a tensor in safetensors files. By default a terminal shows a progress bar.
        """
        return loading.load(self, name, source, key, device, progress)

    def remove(self, name: str) -> None:
        """Removes an array, once every rank has finished reading it. Collective."""
        self._native.remove(name)
        self._arrays.pop(name, None)

    def read(
        self,
        names: Sequence[str],
        indices: Any,
        out: Sequence[Any] | None = None,
        part: Sequence[Any] | None = None,
        device: Any = None,
        stream: Any = None,
    ) -> tuple[Any, ...]:
        """Reads the same rows of several arrays in one flight, and gives what each `read` would.

        `out` and `part` have one entry for each name, which may be None.
        """
        if part is None and device is None:
            self._check_open()
            results = _native.read_whole(self._arrays, names, indices, out)
            if results is not None:
                return results
        fields, rows = self._fields(names, indices, out, part, device, stream, True)
        return finish_all(fields, _native.read([field.wanted for field in fields], rows.which))

    def read_async(
        self,
        names: Sequence[str],
        indices: Any,
        out: Sequence[Any] | None = None,
        part: Sequence[Any] | None = None,
        device: Any = None,
        stream: Any = None,
    ) -> Pending[tuple[Any, ...]]:
        """Checks the arguments and starts a `read`. Leave `out` alone until `wait` has returned."""
        return self._start(names, indices, out, part, device, stream, None)

    def batches(
        self,
        names: Sequence[str],
        index_batches: Iterable[Any],
        prefetch: int = 2,
        part: Sequence[Any] | None = None,
        device: Any = None,
        stream: Any = None,
    ) -> Batches[tuple[Any, ...]]:
        """Gives what `read` would for each of `index_batches`, and reads `prefetch` more ahead."""
        self._fields(names, slice(0), None, part, device)
        names, prefetch = list(names), natural("prefetch", prefetch)
        arrays = [self[name] for name in names]
        shares = list(map(Array._share, arrays, _each("part", part, arrays)))
        feed = _native.Feed(shares, prefetch, False, device is None)

        def start(indices: Any, feed: _native.Feed) -> Pending[tuple[Any, ...]]:
            return self._start(names, indices, None, part, device, stream, feed)

        return Batches(index_batches, prefetch, feed, start)

    def barrier(self) -> None:
        """Waits for every rank. Writes made before it are seen after it.

        That includes what the current stream has yet to write to this rank's GPU shards.
        """
        if not self._has_gpu_shards:
            return self._native.barrier()

        def finish_local_work() -> None:
            for array in self._arrays.values():
                if array._gpu:
                    array._finish_local_work()

        self._native.agree("barrier()", finish_local_work)

    def publish(self, directory: str | os.PathLike[str], mode: int = 0o600) -> None:
        """Lets other jobs `attach` through `directory`, to later arrays too. Collective.

        Whoever `mode` lets read the files there can read the arrays.
        """
        self._native.publish(directory, mode)

    def wait_for_readers(self, count: int) -> None:
        """Waits until `count` readers have attached, and have left or died."""
        self._native.wait_for_readers(natural("count", count))

    def paths(self) -> list[Paths]:
        """How bytes travel to each rank, and why."""
        return parse_paths(self._native.paths())

    def stats(self) -> Stats:
        """What this process has read and written so far. It answers after `close` too."""
        return parse_stats(self._native.stats())

    def close(self, wait: bool = True) -> None:
        """Ends this rank's reading. Closing twice is harmless.

        Its shards are served until every rank has closed; `wait` says whether to wait for that.
        """
        self._native.close(bool(wait))

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if why := _exit.failure_in(exception):
            self._native.fail(why)
        else:
            # A generator may be closed by the garbage collector, which must not wait.
            self.close(wait=kind is not GeneratorExit)

    def __getitem__(self, name: str) -> Array:
        self._check_open()
        return self._arrays[name]

    def __contains__(self, name: object) -> bool:
        self._check_open()
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        self._check_open()
        return iter(list(self._arrays))

    def __reduce__(self) -> Any:
        raise TypeError("a store cannot be pickled, but its arrays can")

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"arrays {list(self._arrays)}"
        return f"<nearwire.Store, rank {self.rank} of {self.size}, {state}>"

    def _check_open(self) -> None:
        if self._native.closed:
            raise Error("the store is closed")

    def _add(
        self,
        kind: type[A],
        name: str,
        describe: Callable[[], _shards.Shard],
        fill: Callable[[A], None] | None = None,
    ) -> A:
        """No other rank, and no reader, has the array before every `fill` has returned."""
        describe = functools.cache(describe)
        handle = self._native.add(name, describe)
        made: list[A] = []

        def complete() -> None:
            made.append(kind(self._native, handle))
            if (values := describe().strided) is not None:
                np.copyto(handle.local().view(values.dtype, values.shape), values)
            if fill is not None:
                fill(made[0])

        try:
            # On every rank, since none knows whether another still has values to copy.
            # Rust ranks make this call too, by the same label.
            self._native.agree("add()", complete)
        except Exception:
            with contextlib.suppress(Error):
                self._native.remove(name)
            raise
        self._native.announce(name)
        self._has_gpu_shards |= made[0]._gpu is not None
        made[0]._lent = describe().lent
        self._arrays[name] = made[0]
        return made[0]

    def _start(
        self,
        names: Sequence[str],
        indices: Any,
        out: Any,
        part: Any,
        device: Any,
        stream: Any,
        feed: _native.Feed | None,
    ) -> Pending[tuple[Any, ...]]:
        fields, rows = self._fields(names, indices, out, part, device, stream)
        transfer = _native.read_async([field.wanted for field in fields], rows.which, feed)
        return Pending(transfer, functools.partial(finish_all, fields))

    def _fields(
        self,
        names: Sequence[str],
        indices: Any,
        out: Any,
        part: Any,
        device: Any,
        stream: Any = None,
        is_blocking: bool = False,
    ) -> tuple[list[Field], Rows]:
        if isinstance(names, str):
            raise TypeError(f"names must be a list of names, such as [{names!r}]")
        arrays = [self[name] for name in names]
        if not arrays:
            raise ValueError("name at least one array to read")
        first = arrays[0]
        for other in arrays:
            if len(other) != len(first):
                raise ValueError(
                    f'arrays read together must have one length, but "{first.name}" has '
                    f'{len(first)} rows and "{other.name}" has {len(other)}'
                )
        rows = first._rows(indices)
        each = zip(arrays, _each("out", out, arrays), _each("part", part, arrays), strict=True)
        how = (device, stream, is_blocking)
        return [array._field(rows, out, part, *how) for array, out, part in each], rows


def _each(name: str, given: Any, arrays: list[Array]) -> Sequence[Any]:
    if given is None:
        return [None] * len(arrays)
    if not isinstance(given, list | tuple):
        raise TypeError(f"{name} must be a list with an entry for each name")
    if len(given) != len(arrays):
        raise ValueError(f"{name} has {len(given)} entries for {len(arrays)} names")
    return given

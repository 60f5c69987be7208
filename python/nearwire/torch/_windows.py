"""Windows over a dataset whose samples are steps in time."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._arguments import int64s
from ._layout import Layout
from ._overriding import makes_samples_singly, overrides
from ._samples import Rows, Samples


class WindowedDataset(torch.utils.data.Dataset[Any]):
    """Item `i` stacks `window` samples of `ds`, `dilation` apart, from sample `starts[i]`.

    By default a window starts every `stride` samples, for as long as one fits. An item has the
    structure of a sample, or is a dict if `fields` are chosen. `decode` does not run.
    """

    def __init__(
        self,
        ds: Samples,
        window: int,
        stride: int = 1,
        dilation: int = 1,
        starts: Any = None,
        fields: Sequence[Any] | None = None,
    ) -> None:
        if not isinstance(ds, Samples):
            raise TypeError(f"windows need a dataset in a store, not a {type(ds).__name__}")
        for name, size in (("window", window), ("stride", stride), ("dilation", dilation)):
            if operator.index(size) < 1:
                raise ValueError(f"{name} must be at least 1, not {size}")
        chosen = ds._layout.select(fields)
        if varying := [field.key for field in chosen if field.axis is not None]:
            raise ValueError(f"fields {varying} vary in shape and cannot be stacked; pass fields=")
        self.ds, self.window, self.dilation = ds, window, dilation
        self.fields = None if fields is None else [field.key for field in chosen]
        self._layout = ds._layout if fields is None else Layout("dict", chosen)
        last = len(ds) - 1 - (window - 1) * dilation
        if starts is None:
            starts = np.arange(0, max(last + 1, 0), stride)
        self.starts = ds._rows(starts).copy()
        if (outside := self.starts[(self.starts < 0) | (self.starts > last)]).size:
            raise IndexError(f"a window from {outside[0]} is out of range for {len(ds)} samples")

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        return self._windows([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        if makes_samples_singly(self, WindowedDataset, "__getitem__"):
            return [self[index] for index in indices]
        return self._windows(indices)

    def _rows(self, indices: Any) -> Rows:
        """The samples of these windows, one window after another."""
        indices = int64s("indices", indices, too_large=IndexError)
        if (outside := indices[(indices < -len(self)) | (indices >= len(self))]).size:
            raise IndexError(f"index {outside[0]} is out of range for {len(self)} windows")
        return (self.starts[indices, None] + np.arange(self.window) * self.dilation).ravel()

    def _stacks(self, rows: Rows) -> dict[Any, Any]:
        return self.ds._stacked(self._layout.fields, rows)

    def _gives_stored_samples(self) -> bool:
        """As for `Samples`."""
        return not overrides(self, WindowedDataset, "__getitem__", "__getitems__")

    def _windows(self, indices: Sequence[Any]) -> list[Any]:
        rows = self._rows(indices)
        stacks = self._stacks(rows).values()
        return [
            self._layout.arrange([stack[start : start + self.window] for stack in stacks])
            for start in range(0, len(rows), self.window)
        ]

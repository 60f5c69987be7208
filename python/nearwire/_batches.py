"""Batches that are read in order, ahead of their consumer."""

from typing import TYPE_CHECKING, Generic, TypeVar

from . import _native

T = TypeVar("T")


class Batches(_native.BatchesBase, Generic[T]):
    """An iterator over batches that are read ahead. `Array.batches` and `Store.batches` make one.

    A batch's buffer is filled again only when the program holds no reference into it, and on a
    GPU only after the work that was queued on the stream. An error is raised in its batch's turn.
    """

    __module__ = "nearwire"

    if TYPE_CHECKING:

        def __next__(self) -> T: ...

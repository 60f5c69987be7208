//! The rows that a Python object names.

use std::borrow::Cow;

use nearwire::raw::{Rows, Stride};
use numpy::PyUntypedArray;
use numpy::prelude::*;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyList, PySlice};

use crate::ndarray;

/// A start, a step and a count.
pub(crate) type Steps = (u64, i64, usize);

pub(crate) fn stride((start, step, count): Steps) -> Stride {
    Stride { start, step, count }
}

/// Rows that `nearwire._indexing` has prepared: an `int64` array, or [`Steps`].
pub(crate) fn prepared<'a>(rows: &'a Bound<'_, PyAny>) -> PyResult<Rows<'a>> {
    match rows
        .cast::<PyUntypedArray>()
        .ok()
        .and_then(ndarray::integers)
    {
        Some(list) => Ok(Rows::List(Cow::Borrowed(list))),
        None => Ok(Rows::Stride(stride(rows.extract()?))),
    }
}

/// Rows named in one of the common ways, which need no Python code.
pub(crate) struct Common<'a> {
    pub rows: Rows<'a>,
    axes: Axes<'a>,
}

enum Axes<'a> {
    One([usize; 1]),
    Any(&'a [usize]),
}

impl<'a> Common<'a> {
    /// For an integer, an `int64` array, a slice or a list of `int`, in an array of `len` rows.
    #[inline]
    pub fn of(key: &'a Bound<'_, PyAny>, len: u64) -> Option<Self> {
        if key.is_exact_instance_of::<PyInt>() {
            return Self::one_row(key, len);
        }
        if let Ok(array) = key.cast::<PyUntypedArray>() {
            return Some(Self {
                rows: Rows::List(Cow::Borrowed(ndarray::integers(array)?)),
                axes: Axes::Any(array.shape()),
            });
        }
        let rows = if let Ok(slice) = key.cast::<PySlice>() {
            Rows::Stride(sliced(slice, len)?)
        } else if let Ok(list) = key.cast_exact::<PyList>() {
            let index = |item: Bound<'_, PyAny>| item.cast_exact::<PyInt>().ok()?.extract().ok();
            Rows::List(Cow::Owned(list.iter().map(index).collect::<Option<_>>()?))
        } else if ndarray::is_integer_scalar(key) {
            return Self::one_row(key, len);
        } else {
            return None;
        };
        let axes = Axes::One([rows.count()]);
        Some(Self { rows, axes })
    }

    #[inline]
    fn one_row(key: &Bound<'_, PyAny>, len: u64) -> Option<Self> {
        Some(Self {
            rows: Rows::Stride(Stride::run(position(key, len)?, 1)),
            axes: Axes::Any(&[]),
        })
    }

    /// The axes that come before a row's own in the result.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        match &self.axes {
            Axes::One(shape) => shape,
            Axes::Any(shape) => shape,
        }
    }
}

/// What `slice` takes of `len` positions.
pub(crate) fn sliced(slice: &Bound<'_, PySlice>, len: u64) -> Option<Stride> {
    let found = slice.indices(len.try_into().ok()?).ok()?;
    Some(Stride {
        start: found.start.max(0) as u64,
        step: found.step as i64,
        count: found.slicelength,
    })
}

/// An integer, which counts back from `len` if it is negative. It may lie beyond that.
#[inline]
pub(crate) fn position(index: &Bound<'_, PyAny>, len: u64) -> Option<u64> {
    let index: i64 = index.extract().ok()?;
    (u64::try_from(index).ok()).or_else(|| len.checked_add_signed(index))
}

/// Takes a copy of the indices if a read would overwrite them.
#[inline]
pub(crate) fn keep_apart(rows: &mut Rows<'_>, out: &nearwire::raw::Memory) {
    if let Rows::List(list) = rows {
        let (indices, start) = (list.as_ptr_range(), out.start().addr());
        if indices.start.addr() < start + out.len() && start < indices.end.addr() {
            list.to_mut();
        }
    }
}

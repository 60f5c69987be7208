//! The part of each row that slices and integers name.

use nearwire::raw::Stride;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PySlice};

use crate::rows;

pub(crate) struct Part {
    pub strides: Vec<Stride>,
    /// What it leaves of a row.
    pub shape: Vec<usize>,
}

impl Part {
    /// `None` leaves any other kind of entry, and any mistake, to `nearwire._indexing`.
    pub fn of<'py>(
        entries: impl IntoIterator<Item = Bound<'py, PyAny>>,
        row_shape: &[usize],
    ) -> Option<Self> {
        let (mut strides, mut shape, mut sizes) = (Vec::new(), Vec::new(), row_shape.iter());
        for entry in entries {
            let size = *sizes.next()? as u64;
            if let Ok(slice) = entry.cast::<PySlice>() {
                let stride = rows::sliced(slice, size)?;
                shape.push(stride.count);
                strides.push(stride);
            } else {
                let index = rows::position(entry.cast_exact::<PyInt>().ok()?, size)?;
                strides.push((index < size).then(|| Stride::run(index, 1))?);
            }
        }
        shape.extend(sizes);
        Some(Self { strides, shape })
    }
}

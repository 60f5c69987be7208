//! The reads of one `nearwire.Batches`. Those into host memory run no Python code.

use nearwire::raw::{self, Answer, Job};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};

use crate::array::ArrayBase;
use crate::blocking::blocking_unless;
use crate::errors::raise;
use crate::part::Part;
use crate::read::wait;
use crate::rows::{self, Common, Steps};

/// An array, and what is taken of its rows: the steps along each axis, and the shape that is left.
type Share = (Py<ArrayBase>, (Vec<Steps>, Vec<usize>));

#[pyclass(frozen, module = "nearwire._native")]
pub(crate) struct Feed {
    pub raw: raw::Feed,
    shares: Vec<(Py<ArrayBase>, Part)>,
    /// The length of the arrays, if their results are on the host.
    len: Option<u64>,
    /// Whether a batch is one array's result, and not a tuple.
    is_alone: bool,
}

/// A batch on its way.
pub(crate) struct Ahead {
    job: Job<Vec<Answer>>,
    leading: Vec<usize>,
}

#[pymethods]
impl Feed {
    /// For arrays of one length.
    #[new]
    fn new(
        shares: Vec<Share>,
        prefetch: usize,
        is_alone: bool,
        is_for_host: bool,
    ) -> PyResult<Self> {
        let share = |(array, (steps, shape)): Share| {
            let strides = steps.into_iter().map(rows::stride).collect();
            (array, Part { strides, shape })
        };
        let shares: Vec<_> = shares.into_iter().map(share).collect();
        let each = || shares.iter().map(|(array, part)| (array.get(), part));
        let arrays = each().map(|(array, part)| (array.raw.clone(), part.strides.clone()));
        // A `for` loop still holds one batch while it asks for the next.
        let raw = raw::Feed::new(arrays.collect(), prefetch.saturating_add(2)).map_err(raise)?;
        let is_on_host = is_for_host && each().all(|(array, _)| array.takes(None, &[]));
        Ok(Self {
            raw,
            len: is_on_host.then(|| shares[0].0.get().raw.len()),
            shares,
            is_alone,
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        (self.shares.iter()).try_for_each(|(array, _)| visit.call(array))
    }
}

impl Feed {
    /// `None` leaves the read, and any mistake in it, to `nearwire._reading`.
    #[inline]
    pub fn start(&self, indices: &Bound<'_, PyAny>) -> PyResult<Option<Ahead>> {
        let Some(common) = self.len.and_then(|len| Common::of(indices, len)) else {
            return Ok(None);
        };
        let (py, leading) = (indices.py(), common.shape().to_vec());
        let rows = common.rows.into_owned();
        match blocking_unless(self.raw.has_workers(), py, || self.raw.start(rows)) {
            Ok(job) => Ok(Some(Ahead { job, leading })),
            // Its name may have passed to another array.
            Err(error)
                if error.is_instance_of::<PyException>(py)
                    && (self.shares.iter()).any(|(array, _)| array.get().raw.is_withdrawn()) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    #[inline]
    pub fn wait<'py>(&self, py: Python<'py>, ahead: &Ahead) -> PyResult<Bound<'py, PyAny>> {
        let answers = wait(py, &ahead.job, None)?;
        let mut results = self
            .shares
            .iter()
            .zip(answers)
            .map(|((array, part), answer)| {
                (array.get()).result(py, answer, &ahead.leading, Some(part), None)
            });
        if self.is_alone
            && let Some(result) = results.next()
        {
            return result;
        }
        Ok(PyTuple::new(py, results.collect::<PyResult<Vec<_>>>()?)?.into_any())
    }
}

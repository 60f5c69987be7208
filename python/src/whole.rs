//! Reads of whole rows into host memory, of one array or several, that run no Python code.
//!
//! `None` leaves any other case, mistakes included, to `nearwire._reading`.

use nearwire::raw::{self, Answer, Due, Job};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::array::ArrayBase;
use crate::blocking::blocking;
use crate::ndarray::Ndarray;
use crate::read::{start, wait};
use crate::ring::Ring;
use crate::rows::Common;

/// The rows `indices`, if each of `arrays` can read them into its buffer among `outs`.
fn common<'a, 'o, 'py: 'o>(
    arrays: &[Py<ArrayBase>],
    indices: &'a Bound<'py, PyAny>,
    outs: impl Iterator<Item = Option<&'o Ndarray<'py>>>,
) -> Option<Common<'a>> {
    let len = arrays.first()?.get().raw.len();
    Common::of(indices, len).filter(|common| {
        let mut each = arrays.iter().map(Py::get).zip(outs);
        each.all(|(array, out)| array.raw.len() == len && array.takes(out, common.shape()))
    })
}

#[pyfunction]
pub(crate) fn read_whole<'py>(
    arrays: Vec<Py<ArrayBase>>,
    indices: &Bound<'py, PyAny>,
    out: Option<&Bound<'py, PyAny>>,
) -> PyResult<Option<Bound<'py, PyTuple>>> {
    let py = indices.py();
    let outs: Vec<Option<Ndarray<'py>>> = match out {
        None => vec![None; arrays.len()],
        Some(out) if out.is_instance_of::<PyList>() || out.is_instance_of::<PyTuple>() => {
            out.extract().unwrap_or_default()
        }
        Some(_) => return Ok(None),
    };
    let common = common(&arrays, indices, outs.iter().map(Option::as_ref));
    let Some(mut common) = common.filter(|_| outs.len() == arrays.len()) else {
        return Ok(None);
    };
    let each = || arrays.iter().map(Py::get).zip(&outs);
    let fields = each().map(|(array, out)| array.field(&mut common.rows, out.as_ref()));
    let fields = fields.collect::<PyResult<_>>()?;
    let answers = blocking(py, || raw::read(fields, &common.rows))?;
    let results = (each().zip(answers))
        .map(|((array, out), answer)| array.result(py, answer, common.shape(), out.as_ref()));
    PyTuple::new(py, results.collect::<PyResult<Vec<_>>>()?).map(Some)
}

/// A batch on its way.
pub(crate) struct Ahead {
    job: Job<Vec<Answer>>,
    leading: Vec<usize>,
}

impl Ahead {
    /// Starts a read into the buffers of `ring`.
    pub fn start(
        arrays: &[Py<ArrayBase>],
        indices: &Bound<'_, PyAny>,
        ring: &Ring,
    ) -> PyResult<Option<Self>> {
        let Some(common) = common(arrays, indices, std::iter::repeat(None)) else {
            return Ok(None);
        };
        let (leading, mut rows) = (common.shape().to_vec(), common.rows.into_owned());
        let fields = arrays
            .iter()
            .map(|array| array.get().field(&mut rows, None));
        let mut fields = fields.collect::<PyResult<Vec<_>>>()?;
        ring.offer(&mut fields);
        match start(indices.py(), fields, rows, Due::Later) {
            Ok(job) => Ok(Some(Self { job, leading })),
            // Its name may have passed to another array.
            Err(error)
                if error.is_instance_of::<PyException>(indices.py())
                    && arrays.iter().any(|array| array.get().raw.is_withdrawn()) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// The batch: a tuple, unless its array `is_alone`.
    pub fn wait<'py>(
        &self,
        py: Python<'py>,
        arrays: &[Py<ArrayBase>],
        ring: &Ring,
        is_alone: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let answers = wait(py, &self.job, None)?;
        ring.keep(&answers);
        let mut results = (arrays.iter().zip(answers))
            .map(|(array, answer)| array.get().result(py, answer, &self.leading, None));
        if is_alone && let Some(result) = results.next() {
            return result;
        }
        Ok(PyTuple::new(py, results.collect::<PyResult<Vec<_>>>()?)?.into_any())
    }
}

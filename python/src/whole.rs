//! Reads of whole rows into host memory, of one array or several, that run no Python code.
//!
//! `None` leaves any other case, mistakes included, to `nearwire._reading`.

use nearwire::raw;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::array::ArrayBase;
use crate::blocking::blocking;
use crate::ndarray::Ndarray;
use crate::rows::Common;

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
    let Some(first) = arrays.first().filter(|_| outs.len() == arrays.len()) else {
        return Ok(None);
    };
    let (len, each) = (first.get().raw.len(), || {
        arrays.iter().map(Py::get).zip(&outs)
    });
    let Some(mut common) = Common::of(indices, len).filter(|common| {
        each()
            .all(|(array, out)| array.raw.len() == len && array.takes(out.as_ref(), common.shape()))
    }) else {
        return Ok(None);
    };
    let fields = each().map(|(array, out)| array.field(&mut common.rows, out.as_ref()));
    let fields = fields.collect::<PyResult<_>>()?;
    let answers = blocking(py, || raw::read(fields, &common.rows))?;
    let results = (each().zip(answers))
        .map(|((array, out), answer)| array.result(py, answer, common.shape(), None, out.as_ref()));
    PyTuple::new(py, results.collect::<PyResult<Vec<_>>>()?).map(Some)
}

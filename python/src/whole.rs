//! Reads of whole rows into host memory, of one array or several, that run no Python code.
//!
//! `None` leaves any other case, mistakes included, to `nearwire._reading`.

use nearwire::raw;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::array::ArrayBase;
use crate::blocking::blocking;
use crate::ndarray::Ndarray;
use crate::rows::Common;

/// The items of a list or a tuple, if `convert` takes each of them.
fn items<'py, T>(
    sequence: &Bound<'py, PyAny>,
    convert: impl Fn(Bound<'py, PyAny>) -> Option<T>,
) -> Option<Vec<T>> {
    match sequence.cast::<PyList>() {
        Ok(list) => list.iter().map(convert).collect(),
        Err(_) => sequence
            .cast::<PyTuple>()
            .ok()?
            .iter()
            .map(convert)
            .collect(),
    }
}

#[pyfunction]
pub(crate) fn read_whole<'py>(
    known: &Bound<'py, PyDict>,
    names: &Bound<'py, PyAny>,
    indices: &Bound<'py, PyAny>,
    out: Option<&Bound<'py, PyAny>>,
) -> PyResult<Option<Bound<'py, PyTuple>>> {
    let py = indices.py();
    let array_named = |name| {
        let array = known.get_item(name).ok()??.cast_into::<ArrayBase>().ok()?;
        (!array.get().raw.is_withdrawn()).then_some(array)
    };
    let Some(arrays) = items(names, array_named).filter(|arrays| !arrays.is_empty()) else {
        return Ok(None);
    };
    let outs: Option<Vec<Option<Ndarray<'py>>>> = match out {
        None => Some(vec![None; arrays.len()]),
        Some(out) => items(out, |out| out.extract().ok()),
    };
    let Some(outs) = outs.filter(|outs| outs.len() == arrays.len()) else {
        return Ok(None);
    };
    let len = arrays[0].get().raw.len();
    let each = || arrays.iter().map(Bound::get).zip(&outs);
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

//! An array as the store gives it, before it has a Python class.

use nearwire::raw::{self, Destination, Field, RawArray};
use numpy::PyArray1;
use pyo3::prelude::*;

use crate::blocking::blocking;
use crate::errors::raise;
use crate::memory::PyMemory;
use crate::rows;
use crate::store::Store;

type Object<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "nearwire._native")]
pub(crate) struct Handle(pub RawArray);

#[pymethods]
impl Handle {
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn note(&self) -> &str {
        self.0.note()
    }

    #[getter]
    fn dtype(&self) -> &str {
        &self.0.schema().dtype
    }

    #[getter]
    fn row_shape(&self) -> Vec<usize> {
        self.0.schema().row_shape.clone()
    }

    #[getter]
    fn registers_buffers(&self) -> bool {
        self.0.registers_buffers()
    }

    #[getter]
    fn ragged(&self) -> bool {
        self.0.schema().ragged
    }

    #[getter]
    fn withdrawn(&self) -> bool {
        self.0.is_withdrawn()
    }

    #[getter]
    fn is_mapped(&self) -> bool {
        self.0.is_mapped()
    }

    fn ticket(&self) -> PyResult<Vec<u8>> {
        self.0.ticket().map_err(raise)
    }

    #[staticmethod]
    fn redeem(py: Python<'_>, ticket: &[u8]) -> PyResult<(Store, Self)> {
        let array = blocking(py, || RawArray::redeem(ticket))?;
        Ok((Store(array.store().clone()), Self(array)))
    }

    /// The GPU that holds this rank's shard.
    #[getter]
    fn device(&self) -> Option<String> {
        gpu_of(&self.0).map(|device| device.to_string())
    }

    fn local_rows(&self) -> (u64, u64) {
        let rows = self.0.local_rows();
        (rows.start, rows.end)
    }

    fn local(&self) -> PyResult<PyMemory> {
        self.0.local().map(PyMemory::from).map_err(raise)
    }

    fn local_offsets<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        let offsets = blocking(py, || self.0.local_offsets())?;
        Ok(PyArray1::from_iter(
            py,
            offsets.into_iter().map(|at| at as i64),
        ))
    }

    /// As JSON.
    fn path_to(&self, rank: usize) -> PyResult<String> {
        Ok(serde_json::json!(self.0.path_to(rank).map_err(raise)?).to_string())
    }

    fn write(&self, rows: &Object<'_>, values: &PyMemory) -> PyResult<()> {
        let (py, rows) = (rows.py(), rows::prepared(rows)?);
        blocking(py, || self.0.write(&rows, values.memory()))
    }

    /// The offsets that a read of these ragged rows would give.
    fn offsets<'py>(&self, rows: &Object<'py>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        let (py, rows) = (rows.py(), rows::prepared(rows)?);
        let field = Field {
            array: self.0.clone(),
            part: Vec::new(),
            destination: Destination::Nowhere,
        };
        let answer = blocking(py, || raw::read(vec![field], &rows))?.swap_remove(0);
        Ok(PyArray1::from_vec(py, answer.offsets.unwrap_or_default()))
    }
}

pub(crate) fn gpu_of(array: &RawArray) -> Option<nearwire::Device> {
    array.local().ok()?.device()
}

//! The base of `nearwire.Array`. Common reads never leave it; the rest go to the subclass.

use nearwire::raw::{self, Answer, Destination, Field, Memory, RawArray, Rows};
use numpy::prelude::*;
use numpy::{PyArray1, PyArrayDescr, PyUntypedArray};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::anchors;
use crate::blocking::blocking;
use crate::errors::raise;
use crate::memory::PyMemory;
use crate::ndarray::{self, Ndarray};
use crate::rows::{self, Common};
use crate::store::Store;

/// Up to here a copy is over sooner than another thread could take the GIL and give it back.
const TINY_BYTES: usize = 8 << 10;

type Object<'py> = Bound<'py, PyAny>;

/// An array as the store gives it, before it has a Python class.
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

/// Answers `read` and indexing for whole rows in host memory, and leaves every other
/// case, mistakes included, to the subclass's `_read` and `_index`.
#[pyclass(frozen, subclass, module = "nearwire._native")]
pub(crate) struct ArrayBase {
    pub raw: RawArray,
    dtype: Py<PyArrayDescr>,
    /// Turns a new ndarray into the type that results have, if that is another.
    convert: Option<Py<PyAny>>,
    /// The most rows that are read with the GIL held.
    tiny_rows: usize,
    registers_buffers: bool,
    is_on_host: bool,
}

#[pymethods]
impl ArrayBase {
    #[new]
    fn new(
        handle: &Handle,
        dtype: Bound<'_, PyArrayDescr>,
        convert: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let (raw, schema) = (handle.0.clone(), handle.0.schema());
        if dtype.has_object() || dtype.has_subarray() || dtype.itemsize() != schema.item_size {
            let message = format!("{dtype} is not a plain item of {} bytes", schema.item_size);
            return Err(PyValueError::new_err(message));
        }
        Ok(Self {
            dtype: dtype.unbind(),
            convert,
            tiny_rows: usize::from(raw.is_mapped()) * TINY_BYTES / schema.row_bytes().max(64),
            is_on_host: gpu_of(&raw).is_none(),
            registers_buffers: raw.registers_buffers(),
            raw,
        })
    }

    fn __len__(&self) -> usize {
        self.raw.len() as usize
    }

    fn __getitem__<'py>(slf: &Bound<'py, Self>, key: &Object<'py>) -> PyResult<Object<'py>> {
        let (py, this) = (slf.py(), slf.get());
        match Common::of(key, this.raw.len()).filter(|_| this.is_on_host) {
            Some(common) if !this.raw.schema().ragged => this.read_new(py, common),
            Some(common) if common.shape().is_empty() => {
                this.read_ragged(py, common, None)?.get_item(0)
            }
            Some(common) => this.read_ragged(py, common, None),
            None => slf.call_method1(intern!(py, "_index"), (key,)),
        }
    }

    /// Reads the rows `indices`, or `part` of each, into `out` or into a new array on `device`.
    ///
    /// Ragged rows come as `(values, offsets)`. GPU memory is touched only after the work on
    /// `stream`, or else on the current one.
    #[pyo3(signature = (indices, out=None, part=None, device=None, stream=None))]
    fn read<'py>(
        slf: &Bound<'py, Self>,
        indices: &Object<'py>,
        out: Option<&Object<'py>>,
        part: Option<&Object<'py>>,
        device: Option<&Object<'py>>,
        stream: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let (py, this) = (slf.py(), slf.get());
        if part.is_none()
            && device.is_none()
            && this.is_on_host
            && let Some(common) = Common::of(indices, this.raw.len())
        {
            let ragged = this.raw.schema().ragged;
            match out.map(|out| out.cast::<PyUntypedArray>()) {
                None if ragged => return this.read_ragged(py, common, None),
                None => return this.read_new(py, common),
                Some(Ok(out)) if ragged && this.takes(Some(out), &[]) => {
                    return this.read_ragged(py, common, Some(out));
                }
                Some(Ok(out)) if !ragged && this.fits(out, common.shape()) => {
                    this.fill(out, common.rows)?;
                    return Ok(out.clone().into_any());
                }
                Some(_) => {}
            }
        }
        slf.call_method1(intern!(py, "_read"), (indices, out, part, device, stream))
    }
}

impl ArrayBase {
    /// Whether `out` holds plain rows, after the `leading` axes.
    #[inline]
    fn fits(&self, out: &Ndarray<'_>, leading: &[usize]) -> bool {
        let shape = leading.iter().chain(&self.raw.schema().row_shape);
        out.shape().iter().eq(shape)
            && out.is_c_contiguous()
            && out.dtype().is_equiv_to(self.dtype.bind(out.py()))
    }

    #[inline]
    fn read_new<'py>(&self, py: Python<'py>, common: Common<'_>) -> PyResult<Object<'py>> {
        let (dtype, row_shape) = (self.dtype.bind(py), &self.raw.schema().row_shape[..]);
        let mut out = match (common.shape(), row_shape) {
            ([], shape) | (shape, []) => ndarray::empty(dtype, shape)?,
            (leading, _) => ndarray::empty(dtype, &[leading, row_shape].concat())?,
        };
        let (rows, memory) = (common.rows, ndarray::memory_of(&out)?);
        let read = || self.raw.read_into(&rows, &[], &memory);
        if rows.count() <= self.tiny_rows {
            read().map_err(raise)?;
        } else if blocking(py, || match read() {
            Err(error) if self.raw.can_fail_over(&error) => Ok(true),
            outcome => outcome.map(|()| false),
        })? {
            // A lost rank's reply may yet land in the first result.
            out = ndarray::empty(dtype, out.shape())?;
            let memory = ndarray::memory_of(&out)?;
            blocking(py, || self.raw.read_into(&rows, &[], &memory))?;
        }
        self.converted(out)
    }

    #[inline]
    pub fn fill(&self, out: &Ndarray<'_>, mut rows: Rows<'_>) -> PyResult<()> {
        let memory = landing(out, &mut rows, self.registers_buffers)?;
        if rows.count() <= self.tiny_rows {
            return self.raw.read_into(&rows, &[], &memory).map_err(raise);
        }
        blocking(out.py(), || self.raw.read_into(&rows, &[], &memory))
    }

    /// The values, in the front of `out` if there is one, and the offsets.
    fn read_ragged<'py>(
        &self,
        py: Python<'py>,
        mut common: Common<'_>,
        out: Option<&Ndarray<'py>>,
    ) -> PyResult<Object<'py>> {
        let field = self.field(&mut common.rows, out)?;
        let answer = blocking(py, || raw::read(vec![field], &common.rows))?.swap_remove(0);
        self.result(py, answer, common.shape(), out)
    }

    /// Whether whole rows, with these `leading` axes, can be read into `out` without Python.
    pub fn takes(&self, out: Option<&Ndarray<'_>>, leading: &[usize]) -> bool {
        let fits = |out: &Ndarray<'_>| match self.raw.schema().ragged {
            true => self.fits(out, out.shape().get(..1).unwrap_or(&[0])),
            false => self.fits(out, leading),
        };
        self.is_on_host && out.is_none_or(fits)
    }

    /// Its share of a read of whole rows, into an `out` that it [takes](Self::takes).
    pub fn field(&self, rows: &mut Rows<'_>, out: Option<&Ndarray<'_>>) -> PyResult<Field> {
        Ok(Field {
            array: self.raw.clone(),
            part: Vec::new(),
            destination: match out {
                Some(out) => Destination::Given(landing(out, rows, self.registers_buffers)?),
                None => Destination::New(None),
            },
        })
    }

    /// What `read` gives for the `answer` to a [field](Self::field).
    pub fn result<'py>(
        &self,
        py: Python<'py>,
        Answer { values, offsets }: Answer,
        leading: &[usize],
        out: Option<&Ndarray<'py>>,
    ) -> PyResult<Object<'py>> {
        let new = |leading: &[usize]| {
            let shape = [leading, &self.raw.schema().row_shape[..]].concat();
            let values = Bound::new(py, PyMemory::from(values))?;
            self.converted(ndarray::view(&values, self.dtype.bind(py), &shape)?)
        };
        let Some(offsets) = offsets else {
            return out.map_or_else(|| new(leading), |out| Ok(out.clone().into_any()));
        };
        let count = offsets.last().map_or(0, |&end| end as usize);
        let offsets = PyArray1::from_slice(py, &offsets).as_untyped().clone();
        let pair = match out {
            Some(out) => (ndarray::front(out, count)?, offsets.into_any()),
            None => (new(&[count])?, self.converted(offsets)?),
        };
        Ok(pair.into_pyobject(py)?.into_any())
    }

    #[inline]
    fn converted<'py>(&self, array: Ndarray<'py>) -> PyResult<Object<'py>> {
        match &self.convert {
            Some(convert) => convert.bind(array.py()).call1((array,)),
            None => ndarray::array_or_scalar(array),
        }
    }
}

fn gpu_of(array: &RawArray) -> Option<nearwire::Device> {
    array.local().ok()?.device()
}

/// The memory of `out`, as the destination of `rows`.
#[inline]
fn landing(out: &Ndarray<'_>, rows: &mut Rows<'_>, anchored: bool) -> PyResult<Memory> {
    let memory = ndarray::memory_of(out)?;
    rows::keep_apart(rows, &memory);
    match anchored {
        true => anchors::anchored(memory, out),
        false => Ok(memory),
    }
}

//! The base of `nearwire.Array`. Common reads never leave it; the rest go to the subclass.

use nearwire::raw::{self, Answer, Destination, Field, Memory, RawArray, Rows, Stride};
use numpy::prelude::*;
use numpy::{PyArray1, PyArrayDescr, PyUntypedArray};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::anchors;
use crate::blocking::blocking;
use crate::errors::raise;
use crate::handle::{Handle, gpu_of};
use crate::memory::PyMemory;
use crate::ndarray::{self, Ndarray};
use crate::part::Part;
use crate::rows::{self, Common};

/// Up to here a copy is over sooner than another thread could take the GIL and give it back.
const TINY_BYTES: usize = 8 << 10;

type Object<'py> = Bound<'py, PyAny>;

/// Answers `read` and indexing for whole rows and plain parts in host memory, and leaves every
/// other case, mistakes included, to the subclass's `_read` and `_index`.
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
            Some(common) if !this.raw.schema().ragged => this.read_new(py, common, None),
            Some(common) if common.shape().is_empty() => {
                this.read_ragged(py, common, None)?.get_item(0)
            }
            Some(common) => this.read_ragged(py, common, None),
            None => {
                if let Ok(entries) = key.cast_exact::<PyTuple>()
                    && let Ok(indices) = entries.get_item(0)
                    && let Some(result) = this.read_part(&indices, entries.iter().skip(1), None)?
                {
                    return Ok(result);
                }
                slf.call_method1(intern!(py, "_index"), (key,))
            }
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
        let result = match part.map(|part| (part, part.cast_exact::<PyTuple>())) {
            _ if device.is_some() => None,
            None => this.read_whole(indices, out)?,
            Some((_, Ok(entries))) => this.read_part(indices, entries, out)?,
            Some((entry, Err(_))) => this.read_part(indices, [entry.clone()], out)?,
        };
        if let Some(result) = result {
            return Ok(result);
        }
        slf.call_method1(intern!(py, "_read"), (indices, out, part, device, stream))
    }
}

impl ArrayBase {
    /// Whether `out` holds plain rows, or `part` of each, after the `leading` axes.
    #[inline]
    fn fits(&self, out: &Ndarray<'_>, leading: &[usize], part: Option<&Part>) -> bool {
        let shape = leading.iter().chain(self.taken(part).1);
        out.shape().iter().eq(shape)
            && out.is_c_contiguous()
            && (out.is_exact_instance_of::<PyUntypedArray>()
                || matches!(out.hasattr(intern!(out.py(), "mask")), Ok(false)))
            && out.dtype().is_equiv_to(self.dtype.bind(out.py()))
    }

    /// What is taken of each row, and the shape which that has.
    #[inline]
    fn taken<'a>(&'a self, part: Option<&'a Part>) -> (&'a [Stride], &'a [usize]) {
        match part {
            Some(part) => (&part.strides, &part.shape),
            None => (&[], &self.raw.schema().row_shape),
        }
    }

    /// Whole rows, unless they are a case for the subclass.
    #[inline]
    fn read_whole<'py>(
        &self,
        indices: &Object<'py>,
        out: Option<&Object<'py>>,
    ) -> PyResult<Option<Object<'py>>> {
        let common = self.is_on_host.then(|| Common::of(indices, self.raw.len()));
        let (py, Some(common)) = (indices.py(), common.flatten()) else {
            return Ok(None);
        };
        if !self.raw.schema().ragged {
            return self.read_fixed(py, common, None, out);
        }
        match out.map(|out| out.cast::<PyUntypedArray>()).transpose() {
            Ok(out) if self.takes(out, &[]) => self.read_ragged(py, common, out).map(Some),
            _ => Ok(None),
        }
    }

    /// The part of fixed rows that `entries` name, unless that is a case for the subclass.
    fn read_part<'py>(
        &self,
        indices: &Object<'py>,
        entries: impl IntoIterator<Item = Object<'py>>,
        out: Option<&Object<'py>>,
    ) -> PyResult<Option<Object<'py>>> {
        let schema = self.raw.schema();
        if self.is_on_host
            && !schema.ragged
            && let Some(part) = Part::of(entries, &schema.row_shape)
            && let Some(common) = Common::of(indices, self.raw.len())
        {
            return self.read_fixed(indices.py(), common, Some(&part), out);
        }
        Ok(None)
    }

    /// Fixed rows, or `part` of each, unless `out` is a case for the subclass.
    #[inline]
    fn read_fixed<'py>(
        &self,
        py: Python<'py>,
        common: Common<'_>,
        part: Option<&Part>,
        out: Option<&Object<'py>>,
    ) -> PyResult<Option<Object<'py>>> {
        match out.map(|out| out.cast::<PyUntypedArray>()) {
            None => self.read_new(py, common, part).map(Some),
            Some(Ok(out)) if self.fits(out, common.shape(), part) => {
                self.fill(out, common.rows, self.taken(part).0)?;
                Ok(Some(out.clone().into_any()))
            }
            Some(_) => Ok(None),
        }
    }

    #[inline]
    fn read_new<'py>(
        &self,
        py: Python<'py>,
        common: Common<'_>,
        part: Option<&Part>,
    ) -> PyResult<Object<'py>> {
        let (dtype, (part, row_shape)) = (self.dtype.bind(py), self.taken(part));
        let mut out = match (common.shape(), row_shape) {
            ([], shape) | (shape, []) => ndarray::empty(dtype, shape)?,
            (leading, _) => ndarray::empty(dtype, &[leading, row_shape].concat())?,
        };
        let (rows, memory) = (common.rows, ndarray::memory_of(&out)?);
        let read = || self.raw.read_into(&rows, part, &memory);
        if rows.count() <= self.tiny_rows {
            read().map_err(raise)?;
        } else if blocking(py, || match read() {
            Err(error) if self.raw.can_fail_over(&error) => Ok(true),
            outcome => outcome.map(|()| false),
        })? {
            // A lost rank's reply may yet land in the first result.
            out = ndarray::empty(dtype, out.shape())?;
            let memory = ndarray::memory_of(&out)?;
            blocking(py, || self.raw.read_into(&rows, part, &memory))?;
        }
        self.converted(out)
    }

    #[inline]
    pub fn fill(&self, out: &Ndarray<'_>, mut rows: Rows<'_>, part: &[Stride]) -> PyResult<()> {
        let memory = landing(out, &mut rows, self.registers_buffers)?;
        if rows.count() <= self.tiny_rows {
            return self.raw.read_into(&rows, part, &memory).map_err(raise);
        }
        blocking(out.py(), || self.raw.read_into(&rows, part, &memory))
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
        self.result(py, answer, common.shape(), None, out)
    }

    /// Whether whole rows, with these `leading` axes, can be read into `out` without Python.
    pub fn takes(&self, out: Option<&Ndarray<'_>>, leading: &[usize]) -> bool {
        let fits = |out: &Ndarray<'_>| match self.raw.schema().ragged {
            true => self.fits(out, out.shape().get(..1).unwrap_or(&[0]), None),
            false => self.fits(out, leading, None),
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

    /// What `read` gives for the `answer` to a read of whole rows, or of `part` of each.
    #[inline]
    pub fn result<'py>(
        &self,
        py: Python<'py>,
        Answer { values, offsets }: Answer,
        leading: &[usize],
        part: Option<&Part>,
        out: Option<&Ndarray<'py>>,
    ) -> PyResult<Object<'py>> {
        let new = |leading: &[usize]| {
            let shape = [leading, self.taken(part).1].concat();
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

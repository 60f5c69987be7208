//! The base of `pyddstore.PyDDStore`, whose common reads cost what the native API's do.

use nearwire::raw::{self, Rows, Stride};
use numpy::PyUntypedArray;
use numpy::prelude::*;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::array::ArrayBase;
use crate::blocking::blocking;
use crate::handle::Handle;
use crate::memory::PyMemory;
use crate::ndarray::{self, Ndarray};
use crate::rows::Common;

type Object<'py> = Bound<'py, PyAny>;

/// Reads the arrays in the subclass's dict `_direct` into ndarrays, and leaves every other case,
/// mistakes included, to its `_get` and `_get_batch`.
#[pyclass(frozen, subclass, module = "nearwire._native")]
pub(crate) struct DropInBase;

#[pymethods]
impl DropInBase {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyTuple>, _keywords: Option<&Bound<'_, PyDict>>) -> Self {
        Self
    }

    /// Fills `arr` with as many consecutive rows as it has, from the global row `start`.
    #[pyo3(signature = (name, arr, start=None))]
    fn get<'py>(
        slf: &Bound<'py, Self>,
        name: &Object<'py>,
        arr: &Object<'py>,
        #[pyo3(from_py_with = given)] start: Option<Object<'py>>,
    ) -> PyResult<()> {
        if let Some((array, out)) = fitting(slf, name, arr)
            && let Ok(first) = start.as_ref().map_or(Ok(0), |start| start.extract::<u64>())
            && first.saturating_add(out.shape()[0] as u64) <= array.get().raw.len()
        {
            let rows = Rows::Stride(Stride::run(first, out.shape()[0]));
            return array.get().fill(out, rows, &[]);
        }
        let general = slf.getattr(intern!(slf.py(), "_get"))?;
        match start {
            Some(start) => general.call1((name, arr, start)).map(drop),
            None => general.call1((name, arr)).map(drop),
        }
    }

    /// Fills row `i` of `arr` with the global row `indices[i]`.
    fn get_batch<'py>(
        slf: &Bound<'py, Self>,
        name: &Object<'py>,
        arr: &Object<'py>,
        indices: &Object<'py>,
    ) -> PyResult<()> {
        if let Some((array, out)) = fitting(slf, name, arr)
            && let Some(common) = Common::of(indices, array.get().raw.len())
            && common.shape() == &out.shape()[..1]
            && let Rows::List(list) = &common.rows
            // The native API would count a negative row from the end.
            && list.iter().fold(0, |bits, row| bits | row) >= 0
        {
            return array.get().fill(out, common.rows, &[]);
        }
        let general = intern!(slf.py(), "_get_batch");
        slf.call_method1(general, (name, arr, indices)).map(drop)
    }
}

/// Tells a `None` that was passed, which is a mistake, from an argument that was left out.
fn given<'py>(argument: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    Ok(Some(argument.clone()))
}

/// The named array, if `arr` is an ndarray that can take rows of it in place.
#[inline]
fn fitting<'a, 'py>(
    store: &Bound<'py, DropInBase>,
    name: &Object<'py>,
    arr: &'a Object<'py>,
) -> Option<(Bound<'py, ArrayBase>, &'a Ndarray<'py>)> {
    let out = arr.cast::<PyUntypedArray>().ok()?;
    let direct = store.getattr(intern!(store.py(), "_direct")).ok()?;
    let array = direct.cast::<PyDict>().ok()?.get_item(name).ok()??;
    let array = array.cast_into::<ArrayBase>().ok()?;
    let (schema, dtype) = (array.get().raw.schema(), out.dtype());
    let (_, row_shape) = out.shape().split_first()?;
    let fits = !schema.ragged
        && dtype.itemsize() == schema.item_size
        && row_shape.iter().product::<usize>() * schema.item_size == schema.row_bytes()
        && !dtype.has_object()
        && out.is_c_contiguous()
        && ndarray::is_writable(out);
    fits.then_some((array, out))
}

/// Registers anchored or GPU memory now, so that reads of `array` into it do not.
#[pyfunction]
pub(crate) fn register(py: Python<'_>, array: &Handle, memory: &PyMemory) -> PyResult<()> {
    blocking(py, || array.0.register(memory.memory()))
}

/// How many buffers this thread has registered, and in how many seconds.
#[pyfunction]
pub(crate) fn registrations() -> (u64, f64) {
    let (count, time) = raw::registered_by_this_thread();
    (count, time.as_secs_f64())
}

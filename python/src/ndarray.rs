//! NumPy's C interface, under safe functions.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use nearwire::raw::Memory;
use numpy::npyffi::{self, NpyTypes, PY_ARRAY_API, PyArrayObject_fields};
use numpy::prelude::*;
use numpy::{PyArrayDescr, PyUntypedArray};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PySlice;

pub(crate) type Ndarray<'py> = Bound<'py, PyUntypedArray>;
type Dtype<'py> = Bound<'py, PyArrayDescr>;

fn fields<'a>(array: &'a Ndarray<'_>) -> &'a PyArrayObject_fields {
    // SAFETY: `array` is a live ndarray, and callers copy a field out while they hold the GIL.
    unsafe { &*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr()) }
}

pub(crate) fn is_writable(array: &Ndarray<'_>) -> bool {
    fields(array).flags & npyffi::NPY_ARRAY_WRITEABLE != 0
}

pub(crate) fn owns_its_data(array: &Ndarray<'_>) -> bool {
    fields(array).flags & npyffi::NPY_ARRAY_OWNDATA != 0
}

/// The object that the array is a view of.
pub(crate) fn base<'py>(array: &Ndarray<'py>) -> Option<Bound<'py, PyAny>> {
    // SAFETY: the array holds a reference to its base, if it has one.
    unsafe { Bound::from_borrowed_ptr_or_opt(array.py(), fields(array).base) }
}

/// The address and size of a contiguous array's bytes.
pub(crate) fn extent(array: &Ndarray<'_>) -> (*mut u8, usize) {
    let size = array.len() * array.dtype().itemsize();
    (fields(array).data.cast(), size)
}

/// The array's bytes, which keep it alive.
#[inline]
pub(crate) fn memory_of(array: &Ndarray<'_>) -> PyResult<Memory> {
    if !array.is_c_contiguous() || array.dtype().has_object() {
        return Err(PyValueError::new_err(
            "the array is not plain data in C order",
        ));
    }
    let (start, len) = extent(array);
    let owner = Arc::new(array.clone().unbind());
    // SAFETY: NumPy neither frees nor resizes an array that is referred to.
    Ok(unsafe { Memory::from_raw(start, len, None, is_writable(array), owner) })
}

/// The items of an aligned `int64` array in C order.
#[inline]
pub(crate) fn integers<'a>(array: &'a Ndarray<'_>) -> Option<&'a [i64]> {
    let is_plain = array.is_c_contiguous()
        && array.is_aligned()
        && array.dtype().is_equiv_to(&numpy::dtype::<i64>(array.py()));
    is_plain.then(|| match array.len() {
        0 => &[][..],
        // SAFETY: that is its layout, and the borrow keeps it alive. The store checks each index
        // again as it uses it, in case another thread writes to the array.
        count => unsafe { std::slice::from_raw_parts(fields(array).data.cast(), count) },
    })
}

pub(crate) fn is_integer_scalar(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: both pointers are to live objects, and the GIL is held.
    unsafe {
        let integer = npyffi::get_type_object(object.py(), NpyTypes::PyIntegerArrType_Type);
        pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), integer) != 0
    }
}

/// A new array whose content is undefined.
#[inline]
pub(crate) fn empty<'py>(dtype: &Dtype<'py>, shape: &[usize]) -> PyResult<Ndarray<'py>> {
    // SAFETY: without an address, NumPy allocates.
    unsafe { new(dtype, shape, null_mut(), 0) }
}

/// An array over all of `memory`, which `holder` holds.
pub(crate) fn view<'py>(
    holder: &Bound<'py, crate::memory::PyMemory>,
    dtype: &Dtype<'py>,
    shape: &[usize],
) -> PyResult<Ndarray<'py>> {
    let memory = holder.get().memory();
    let flags = npyffi::NPY_ARRAY_WRITEABLE * c_int::from(memory.is_writable());
    // SAFETY: the array is dropped untouched unless the check below finds that it fits.
    let array = unsafe { new(dtype, shape, memory.start(), flags) }?;
    if memory.device().is_some() || dtype.has_object() || extent(&array).1 != memory.len() {
        let message = format!("{memory:?} are not a host array of {dtype} with shape {shape:?}");
        return Err(PyValueError::new_err(message));
    }
    based_on(holder, array)
}

/// `array[:count]`, for a writable array in C order that has so many rows.
pub(crate) fn front<'py>(array: &Ndarray<'py>, count: usize) -> PyResult<Bound<'py, PyAny>> {
    let is_plain = array.is_exact_instance_of::<PyUntypedArray>()
        && array.is_c_contiguous()
        && is_writable(array);
    let mut shape = array.shape().to_vec();
    match shape.first_mut().filter(|rows| is_plain && count <= **rows) {
        Some(rows) => *rows = count,
        None => return array.get_item(PySlice::new(array.py(), 0, count as isize, 1)),
    }
    let (start, flags) = (extent(array).0, npyffi::NPY_ARRAY_WRITEABLE);
    // SAFETY: these are the first items of `array`, which the view will hold.
    let view = unsafe { new(&array.dtype(), &shape, start, flags) }?;
    based_on(array, view).map(Bound::into_any)
}

/// Makes a new `array` hold the `base` whose memory it shows.
fn based_on<'py>(base: &Bound<'py, PyAny>, array: Ndarray<'py>) -> PyResult<Ndarray<'py>> {
    let (py, base) = (base.py(), base.clone().into_ptr());
    // SAFETY: the array is new, and takes over the reference.
    match unsafe { PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_array_ptr(), base) } {
        0 => Ok(array),
        _ => Err(PyErr::fetch(py)),
    }
}

/// # Safety
/// `data` must be null, or hold the array's items whenever they are used.
#[inline]
unsafe fn new<'py>(
    dtype: &Dtype<'py>,
    shape: &[usize],
    data: *mut u8,
    flags: c_int,
) -> PyResult<Ndarray<'py>> {
    let py = dtype.py();
    // SAFETY: NumPy only reads the shape, refuses sizes that are negative as `npy_intp`, takes
    // over the reference to the dtype, and returns a new ndarray or null.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            dtype.clone().into_dtype_ptr(),
            c_int::try_from(shape.len()).unwrap_or(c_int::MAX),
            shape.as_ptr().cast_mut().cast(),
            null_mut(),
            data.cast(),
            flags,
            null_mut(),
        );
        Ok(Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked())
    }
}

/// The array, or its one item if it has no axes, as NumPy's indexing gives.
#[inline]
pub(crate) fn array_or_scalar(array: Ndarray<'_>) -> PyResult<Bound<'_, PyAny>> {
    let py = array.py();
    // SAFETY: NumPy takes over the reference, and returns a new one or null.
    unsafe {
        let object = PY_ARRAY_API.PyArray_Return(py, array.into_ptr().cast());
        Bound::from_owned_ptr_or_err(py, object)
    }
}

//! Calls that wait: they release the GIL, answer Ctrl-C and carry exceptions across Rust frames.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use nearwire::Result;
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;

use crate::errors::{lower, raise};
use crate::log;

thread_local! {
    /// Whether this is a Python thread inside [`blocking`].
    static IS_WAITING: Cell<bool> = const { Cell::new(false) };
    /// What Python code raised underneath the current call.
    static HELD: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs `call` without the GIL. An exception that was [held](hold) meanwhile wins over its outcome.
pub(crate) fn blocking<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    // A signal handler may call in again.
    let was_waiting = IS_WAITING.replace(true);
    let outcome = py.detach(call);
    IS_WAITING.set(was_waiting);
    if log::has_records() {
        log::deliver(py).unwrap_or_else(hold);
    }
    match HELD.take() {
        Some(exception) => Err(exception),
        None => outcome.map_err(raise),
    }
}

/// As [`blocking`], but a call that `is_prompt` keeps the GIL. Another thread that took it could
/// hold it for milliseconds.
#[inline]
pub(crate) fn blocking_unless<T: Send>(
    is_prompt: bool,
    py: Python<'_>,
    call: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    match is_prompt && !log::has_records() {
        true => call().map_err(raise),
        false => blocking(py, call),
    }
}

/// Makes a collective call even if this rank's arguments are wrong, so that every rank raises.
pub(crate) fn collective<A: Send, T: Send>(
    py: Python<'_>,
    arguments: PyResult<A>,
    call: impl FnOnce(Result<A>) -> Result<T> + Send,
) -> PyResult<T> {
    match arguments {
        Ok(arguments) => blocking(py, || call(Ok(arguments))),
        Err(exit) if !exit.is_instance_of::<PyException>(py) => Err(exit),
        Err(cause) => {
            let mine = lower(py, &cause);
            blocking(py, || call(Err(mine))).inspect_err(|error| error.set_cause(py, Some(cause)))
        }
    }
}

/// Keeps an exception for the enclosing [`blocking`] call to raise. The first one stays.
pub(crate) fn hold(exception: PyErr) {
    let first = HELD.take().unwrap_or(exception);
    HELD.set(Some(first));
}

/// Runs Python's log and signal handlers, and says whether one raised.
pub(crate) fn is_interrupted() -> bool {
    let is_main = || rustix::thread::gettid() == rustix::process::getpid();
    if !IS_WAITING.get() || !(log::has_records() || is_main()) {
        return false;
    }
    let raised = Python::try_attach(|py| {
        let logged = log::has_records().then(|| log::deliver(py)).transpose();
        logged
            .and_then(|_| py.check_signals())
            .map_err(hold)
            .is_err()
    });
    raised == Some(true)
}

/// A `timeout` argument. Infinity never passes.
pub(crate) fn duration(seconds: f64) -> PyResult<Duration> {
    if seconds.is_nan() || seconds < 0.0 {
        let message = format!("timeout must be a positive number of seconds, not {seconds}");
        return Err(PyValueError::new_err(message));
    }
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

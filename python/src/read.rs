//! Reads of any kind, as `nearwire._reading` plans them, and transfers in the background.

use nearwire::Error;
use nearwire::raw::{self, Answer, Destination, Due, Field, Job};
use numpy::PyArray1;
use pyo3::prelude::*;

use crate::blocking::{blocking, blocking_unless, duration};
use crate::errors::raise;
use crate::feed::Feed;
use crate::handle::Handle;
use crate::memory::PyMemory;
use crate::rows::{self, Steps};

/// An array, the part of each row, and where the values go unless into new memory.
type Wanted<'py> = (Bound<'py, Handle>, Vec<Steps>, Option<Bound<'py, PyMemory>>);
/// The values, and the offsets of ragged rows.
type Fetched<'py> = (PyMemory, Option<Bound<'py, PyArray1<i64>>>);

fn field((array, part, out): &Wanted<'_>) -> Field {
    Field {
        array: array.get().0.clone(),
        part: part.iter().copied().map(rows::stride).collect(),
        destination: match out {
            Some(out) => out.get().destination(),
            None => Destination::New(None),
        },
    }
}

fn fetched(py: Python<'_>, answers: Vec<Answer>) -> Vec<Fetched<'_>> {
    let array = |offsets| PyArray1::from_vec(py, offsets);
    let each = |Answer { values, offsets }| (values.into(), offsets.map(array));
    answers.into_iter().map(each).collect()
}

#[pyfunction]
pub(crate) fn read<'py>(
    wanted: Vec<Wanted<'py>>,
    rows: &Bound<'py, PyAny>,
) -> PyResult<Vec<Fetched<'py>>> {
    let (py, mut rows) = (rows.py(), rows::prepared(rows)?);
    for out in wanted.iter().filter_map(|(_, _, out)| out.as_ref()) {
        rows::keep_apart(&mut rows, out.get().memory());
    }
    let fields = wanted.iter().map(field).collect();
    Ok(fetched(py, blocking(py, || raw::read(fields, &rows))?))
}

#[pyfunction]
pub(crate) fn read_async(
    wanted: Vec<Wanted<'_>>,
    rows: &Bound<'_, PyAny>,
    feed: Option<&Feed>,
) -> PyResult<Transfer> {
    let (py, rows) = (rows.py(), rows::prepared(rows)?.into_owned());
    let fields: Vec<_> = wanted.iter().map(field).collect();
    let is_prompt = (fields.first()).is_some_and(|field| field.array.has_workers());
    let job = blocking_unless(is_prompt, py, || match feed {
        Some(feed) => feed.raw.start_fields(fields, rows),
        None => raw::read_async(fields, rows, Due::Soon),
    })?;
    Ok(Transfer(Work::Rows(job)))
}

/// A transfer in the background.
#[pyclass(frozen, module = "nearwire._native")]
pub(crate) struct Transfer(pub Work);

pub(crate) enum Work {
    Rows(Job<Vec<Answer>>),
    Spans(Job<()>),
}

#[pymethods]
impl Transfer {
    fn done(&self) -> bool {
        match &self.0 {
            Work::Rows(job) => job.is_done(),
            Work::Spans(job) => job.is_done(),
        }
    }

    fn wait<'py>(&self, py: Python<'py>, timeout: Option<f64>) -> PyResult<Vec<Fetched<'py>>> {
        let answers = match &self.0 {
            Work::Rows(job) => wait(py, job, timeout)?,
            Work::Spans(job) => wait(py, job, timeout).map(|()| Vec::new())?,
        };
        Ok(fetched(py, answers))
    }
}

#[inline]
pub(crate) fn wait<T: Clone + Send>(
    py: Python<'_>,
    job: &Job<T>,
    seconds: Option<f64>,
) -> PyResult<T> {
    let timeout = seconds.map(duration).transpose()?;
    let outcome = blocking_unless(job.is_done(), py, || job.wait(timeout))?;
    let outcome = outcome.unwrap_or_else(|| {
        let waited = seconds.unwrap_or(f64::INFINITY);
        Err(Error::Timeout {
            rank: None,
            message: format!("the transfer is still running after {waited} s; wait again"),
        })
    });
    outcome.map_err(raise)
}

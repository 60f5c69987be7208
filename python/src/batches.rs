//! The base of `nearwire.Batches`. A batch in host memory that has arrived is handed over with no
//! Python code and with the GIL held, since whatever that takes is not hidden by reading ahead.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::{PyException, PyKeyboardInterrupt};
use pyo3::prelude::*;
use pyo3::types::PyIterator;
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::feed::{Ahead, Feed};

/// A batch that has been begun.
enum Turn {
    Native(Ahead),
    /// A `nearwire.Pending`.
    Planned(Py<PyAny>),
    /// The exception to raise in its place.
    Failed(Py<PyAny>),
}

/// What makes batches. It is given up whole when they are closed.
#[pyclass(frozen, module = "nearwire._native")]
struct Supply {
    index_batches: Py<PyIterator>,
    feed: Py<Feed>,
    /// Given indices and the feed, starts a read that the feed leaves to Python.
    start: Py<PyAny>,
}

#[pymethods]
impl Supply {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.index_batches)?;
        visit.call(&self.start)?;
        visit.call(&self.feed)
    }
}

#[derive(Default)]
struct State {
    supply: Option<Py<Supply>>,
    has_indices: bool,
    /// How many threads are beginning a batch that is not yet `ahead`.
    beginning: usize,
    ahead: VecDeque<Turn>,
}

#[pyclass(frozen, subclass, module = "nearwire._native")]
pub(crate) struct BatchesBase {
    prefetch: usize,
    /// Never held while Python code can run.
    state: Mutex<State>,
}

#[pymethods]
impl BatchesBase {
    #[new]
    fn new(
        index_batches: &Bound<'_, PyAny>,
        prefetch: usize,
        feed: Py<Feed>,
        start: Py<PyAny>,
    ) -> PyResult<Self> {
        let py = index_batches.py();
        let supply = Supply {
            index_batches: index_batches.try_iter()?.unbind(),
            feed,
            start,
        };
        let supply = Bound::new(py, supply)?;
        let batches = Self {
            prefetch,
            state: Mutex::new(State {
                supply: Some(supply.clone().unbind()),
                has_indices: true,
                ..State::default()
            }),
        };
        batches.fill(&supply, prefetch)?;
        Ok(batches)
    }

    fn __iter__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
        slf
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let supply = self.lock().supply.as_ref().map(|it| it.bind(py).clone());
        let Some(supply) = supply else {
            return Ok(None);
        };
        self.fill(&supply, self.prefetch.saturating_add(1))?;
        let turn = self.lock().ahead.pop_front();
        let batch = match &turn {
            Some(Turn::Native(ahead)) => supply.get().feed.get().wait(py, ahead),
            Some(Turn::Planned(pending)) => pending.bind(py).call_method0(intern!(py, "wait")),
            Some(Turn::Failed(exception)) => Err(PyErr::from_value(exception.bind(py).clone())),
            None => {
                if self.lock().beginning == 0 {
                    self.close();
                }
                return Ok(None);
            }
        };
        if let (Err(error), Some(turn)) = (&batch, turn)
            && error.is_instance_of::<PyKeyboardInterrupt>(py)
        {
            self.lock().ahead.push_front(turn);
        }
        batch.map(Some)
    }

    /// Ends it and gives up its buffers, without waiting. Dropping it does the same.
    fn close(&self) {
        let state = std::mem::take(&mut *self.lock());
        // Only now that the lock is free: a generator may run code as it ends.
        drop(state);
    }

    fn __repr__(&self) -> String {
        format!("<nearwire.Batches, {} ahead>", self.lock().ahead.len())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let Ok(state) = self.state.try_lock() else {
            return Ok(());
        };
        visit.call(&state.supply)?;
        state.ahead.iter().try_for_each(|turn| match turn {
            Turn::Native(_) => Ok(()),
            Turn::Planned(object) | Turn::Failed(object) => visit.call(object),
        })
    }

    fn __clear__(&self) {
        self.close();
    }
}

impl BatchesBase {
    /// Begins batches until `count` are ahead.
    fn fill(&self, supply: &Bound<'_, Supply>, count: usize) -> PyResult<()> {
        let (py, supply) = (supply.py(), supply.get());
        let mut state = self.lock();
        while state.has_indices && state.ahead.len() < count {
            state.beginning += 1;
            drop(state);
            let begun = supply.begin_next(py);
            state = self.lock();
            if state.supply.is_none() {
                drop(state);
                return begun.map(drop);
            }
            state.beginning -= 1;
            let (turn, may_have_more) = begun?;
            state.has_indices &= may_have_more;
            state.ahead.extend(turn);
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Supply {
    /// The next batch if there is one, and whether more may follow. An `Exception` of the indices
    /// or of the read waits for its turn.
    fn begin_next(&self, py: Python<'_>) -> PyResult<(Option<Turn>, bool)> {
        // A consumer that is written in C, such as `list`, never looks for signals.
        py.check_signals()?;
        let indices = self.index_batches.bind(py).clone().next();
        let may_have_more = matches!(indices, Some(Ok(_)));
        let turn = match indices.map(|indices| self.begin(&indices?)).transpose() {
            Err(error) if error.is_instance_of::<PyException>(py) => {
                Some(Turn::Failed(error.into_value(py).into_any()))
            }
            turn => turn?,
        };
        Ok((turn, may_have_more))
    }

    fn begin(&self, indices: &Bound<'_, PyAny>) -> PyResult<Turn> {
        match self.feed.get().start(indices)? {
            Some(ahead) => Ok(Turn::Native(ahead)),
            None => (self.start.call1(indices.py(), (indices, &self.feed))).map(Turn::Planned),
        }
    }
}

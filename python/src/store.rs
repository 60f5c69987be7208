//! The store under `nearwire.Store`.

use std::path::PathBuf;

use nearwire::Group;
use nearwire::raw::{self, Content, RawStore, Schema, Shard};
use numpy::{PyArrayMethods, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::blocking::{blocking, collective};
use crate::errors::argument;
use crate::gpu::device_named;
use crate::group::PyGroup;
use crate::handle::Handle;
use crate::memory::PyMemory;
use crate::options::options;

/// `nearwire._shards.Shard`.
#[derive(FromPyObject)]
struct Described<'py> {
    dtype: String,
    item_size: usize,
    row_shape: Vec<usize>,
    count: u64,
    memory: Option<Bound<'py, PyMemory>>,
    lend: bool,
    device: Option<String>,
    offsets: Option<PyReadonlyArray1<'py, i64>>,
    note: String,
}

fn shard(described: Described<'_>) -> PyResult<Shard> {
    let memory = described.memory.map(|memory| memory.get().memory().clone());
    Ok(Shard {
        schema: Schema {
            dtype: described.dtype,
            item_size: described.item_size,
            row_shape: described.row_shape,
            ragged: described.offsets.is_some(),
        },
        count: described.count,
        content: match memory {
            Some(memory) if described.lend => Content::Lent(memory),
            Some(memory) => Content::Copied(memory),
            None => Content::Zeros(described.device.as_deref().map(device_named).transpose()?),
        },
        offsets: described.offsets.map(|all| all.to_vec()).transpose()?,
        note: described.note,
    })
}

/// Collective calls take a function for this rank's share, so that what it raises reaches all ranks.
#[pyclass(frozen, weakref, module = "nearwire._native")]
pub(crate) struct Store(pub RawStore);

#[pymethods]
impl Store {
    /// Joins with the first collective call, which also reports wrong `keywords`.
    #[new]
    fn new(group: Option<&PyGroup>, keywords: &Bound<'_, PyDict>) -> PyResult<Self> {
        let group = group.map(|group| Box::new(group.0.clone()) as Box<dyn Group>);
        let open = |options| RawStore::new(group, options);
        collective(keywords.py(), options(keywords), open).map(Self)
    }

    fn join(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.join())
    }

    #[getter]
    fn rank(&self) -> usize {
        self.0.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    #[getter]
    fn closed(&self) -> bool {
        self.0.is_closed()
    }

    fn width(&self, py: Python<'_>) -> PyResult<usize> {
        blocking(py, || self.0.width())
    }

    fn add(&self, name: &Bound<'_, PyAny>, describe: &Bound<'_, PyAny>) -> PyResult<Handle> {
        let text = argument::<String>("name", name);
        let label = text
            .as_ref()
            .map_or_else(|_| name.to_string(), String::clone);
        let mine = text.and_then(|_| shard(describe.call0()?.extract()?));
        collective(name.py(), mine, |mine| self.0.add_unannounced(&label, mine)).map(Handle)
    }

    fn announce(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        blocking(py, || self.0.announce(name))
    }

    fn publish(&self, directory: &Bound<'_, PyAny>, mode: &Bound<'_, PyAny>) -> PyResult<()> {
        let place = argument::<PathBuf>("directory", directory)
            .and_then(|path| Ok((path, argument::<u32>("mode", mode)?)));
        collective(mode.py(), place, |place| match place {
            Ok((path, mode)) => self.0.publish(Ok((&path, mode))),
            Err(error) => self.0.publish(Err(error)),
        })
    }

    fn wait_for_readers(&self, py: Python<'_>, count: u64) -> PyResult<()> {
        blocking(py, || self.0.wait_for_readers(count))
    }

    #[staticmethod]
    fn attach(directory: PathBuf, keywords: &Bound<'_, PyDict>) -> PyResult<Self> {
        let options = options(keywords)?;
        blocking(keywords.py(), || RawStore::attach(&directory, options)).map(Self)
    }

    fn array(&self, py: Python<'_>, name: &str) -> PyResult<Handle> {
        blocking(py, || self.0.array(name)).map(Handle)
    }

    fn names(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        blocking(py, || self.0.names())
    }

    fn remove(&self, name: &Bound<'_, PyAny>) -> PyResult<()> {
        let text = argument::<String>("name", name);
        collective(name.py(), text, |text| match text {
            Ok(text) => self.0.remove(&text),
            Err(error) => self.0.agree("remove()", Err(error)),
        })
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.barrier())
    }

    /// A barrier after `act()`, which fails on every rank if that raises on any.
    fn agree(&self, what: &str, act: &Bound<'_, PyAny>) -> PyResult<()> {
        collective(act.py(), act.call0().map(drop), |mine| {
            self.0.agree(what, mine)
        })
    }

    /// Every rank's `make()`, in rank order. It fails as `agree` does.
    fn all_gather(&self, what: &str, make: &Bound<'_, PyAny>) -> PyResult<Vec<Vec<u8>>> {
        let mine = make.call0().and_then(|bytes| bytes.extract());
        collective(make.py(), mine, |mine| self.0.all_gather(what, mine))
    }

    /// As JSON.
    fn paths(&self, py: Python<'_>) -> PyResult<String> {
        Ok(serde_json::json!(blocking(py, || self.0.paths())?).to_string())
    }

    /// As JSON.
    fn stats(&self, py: Python<'_>) -> String {
        py.detach(|| serde_json::json!(self.0.stats()).to_string())
    }

    fn close(&self, py: Python<'_>, wait: bool) -> PyResult<()> {
        blocking(py, || self.0.close(wait))
    }

    fn fail(&self, py: Python<'_>, why: &str) {
        py.detach(|| self.0.fail(why));
    }
}

#[pyfunction]
pub(crate) fn wait_for_closing_stores(py: Python<'_>) -> PyResult<()> {
    blocking(py, raw::wait_for_closing_stores)
}

#[pyfunction]
pub(crate) fn fail_closing_stores(py: Python<'_>, why: &str) {
    py.detach(|| raw::fail_closing_stores(why));
}

#[pyfunction]
pub(crate) fn finish_traces(py: Python<'_>) -> PyResult<()> {
    blocking(py, || {
        raw::finish_traces();
        Ok(())
    })
}

#[pyfunction]
pub(crate) fn trace_wait(nanoseconds: u64, ahead: u32) {
    raw::trace_wait(std::time::Duration::from_nanos(nanoseconds), ahead);
}

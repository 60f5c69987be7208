//! Read any rows of a data set that is sharded over the ranks of a job.
//!
//! Each rank adds its shard to a [`Store`]. Then any rank reads or writes any rows with one call,
//! over the best path there is: shared memory within a node, and libfabric between nodes. Start
//! the program with `mpirun` or `srun`; started alone, it is the only rank.
//!
//! ```
//! use nearwire::{Options, ReadRows, Store};
//!
//! let store = Store::open(Options::new())?;
//! let x = store.add("x", &[0.0_f32, 0.5, 1.0, 1.5, 2.0, 2.5], &[2])?; // three rows of two
//!
//! assert_eq!(x.read([2, 0])?, [2.0, 2.5, 0.0, 0.5]);
//! assert_eq!(x.part(0, 1..2, 1)?.read(0..3)?, [0.5, 1.5, 2.5]); // only these bytes move
//!
//! x.write(1, vec![8.0, 9.0])?;
//! store.barrier()?;
//! assert_eq!(x.read(1)?, [8.0, 9.0]);
//! store.close()?;
//! # Ok::<(), nearwire::Error>(())
//! ```
//!
//! # Batches
//!
//! A tuple of arrays is read in one flight, and [`ReadRows::batches`] reads ahead of a loop.
//!
//! ```
//! # use nearwire::{Options, ReadRows, Store};
//! # let store = Store::open(Options::new())?;
//! let energy = store.add("energy", &[-76.4, -1.2, -40.5], &[])?;
//! let atoms = store.add_ragged("atoms", &[8_u8, 1, 1, 1, 1, 6, 1, 1, 1, 1], &[0, 3, 5, 10], &[])?;
//!
//! let mut batches = (&energy, &atoms).batches([2, 0, 1].chunks(2), 2);
//! let mut seen = Vec::new();
//! while let Some((energy, atoms)) = batches.next_batch()? {
//!     seen.extend(energy.iter().zip(atoms.rows()).map(|(&energy, row)| (energy, row.len())));
//! }
//! assert_eq!(seen, [(-40.5, 5), (-76.4, 3), (-1.2, 2)]);
//! # Ok::<(), nearwire::Error>(())
//! ```
//!
//! # Who owns a buffer
//!
//! A NIC cannot be called back. So a [`Buffer`] moves into a transfer, and comes back only when
//! nothing can touch it any more. Safe code cannot free or reuse it before, whether by
//! `mem::forget` or after a timeout.
//!
//! ```
//! # use nearwire::{Options, ReadRows, Store, WaitError};
//! # let store = Store::open(Options::new())?;
//! # let x = store.add("x", &[10, 11, 12], &[])?;
//! let pending = x.read_async(1..3, vec![0; 2])?;
//! let rows = match pending.wait_timeout(std::time::Duration::from_micros(50)) {
//!     Err(WaitError::Unfinished { pending, .. }) => pending.wait()?,
//!     outcome => outcome?,
//! };
//! assert_eq!(rows, [11, 12]);
//! # Ok::<(), nearwire::Error>(())
//! ```
//!
//! For codes that move buffers and not rows, there is the [`Engine`] under the store.
//!
//! # Features
//!
//! `mpi` adds `MpiGroup::from_communicator`, for communicators of the `mpi` crate. `cudarc` makes
//! its `CudaSlice` a [`DeviceBuffer`]. libfabric, MPI and the GPU runtimes are found at run time, and
//! host memory on one node needs none of them.

mod api;
mod backoff;
#[doc(hidden)]
pub mod cli;
mod control;
mod counters;
mod deadline;
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod group;
#[cfg(test)]
mod heap_meter;
pub mod limits;
mod log;
mod memory;
mod private_files;
mod process;
mod settings;
mod store;
mod sys;
mod trace;
mod transport;
mod wire;

pub use api::{
    Array, Batches, Buffer, DeviceBuffer, DeviceItems, Engine, ForeignBuffer, GpuBuffer,
    HostBuffer, Item, Local, Output, Part, Pending, Ragged, RaggedArray, ReadRows, Region, Rows,
    Store, WaitError,
};
pub use counters::{ArrayStats, Calls, Latency, Stats, Traffic};
pub use deadline::Deadline;
pub use engine::{Method, Path, Paths, Span};
pub use error::{Error, Result};
pub use group::{FileGroup, Group, MpiGroup, Solo};
pub use nearwire_gpu::{Device, Vendor};
pub use settings::{Options, Transport};

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Manual;

/// The untyped layer under the Rust and Python interfaces. It may change in any release.
#[doc(hidden)]
pub mod raw {
    pub use crate::deadline::{Deadline, set_interrupt_check};
    pub use crate::engine::{Due, Job, RawEngine, RawRegion};
    pub use crate::memory::{Anchor, Memory, Order};
    pub use crate::process::Birthplace;
    pub use crate::settings::log_level;
    pub use crate::store::{
        Answer, Content, Destination, Feed, Field, RawArray, RawStore, Rows, Schema, Shard, Stride,
        fail_closing_stores, read, read_async, wait_for_closing_stores,
    };
    pub use crate::trace::{finish_traces, trace_wait};
    pub use crate::transport::fabric::registered_by_this_thread;
}

//! Reading rows of one or several arrays, now or in the background.

use std::sync::Arc;

use nearwire_gpu::Device;

use super::array::{Live, RawArray};
use super::batch::{Batch, Source};
use super::counting::Call;
use super::fetch::fetch;
use super::rows::{Rows, Runs, Stride};
use crate::counters::{Kind, Ticket};
use crate::engine::{Due, Job};
use crate::memory::Memory;
use crate::transport::Direction;
use crate::{Error, Result};

/// Where the values of a read go.
#[derive(Debug, Clone)]
pub enum Destination {
    /// Memory of exactly the right size; for ragged rows, of at least that size.
    Given(Memory),
    /// The front of this memory if it is large enough, or else new memory on the same device.
    Reused(Memory),
    /// New memory, on the host or on a GPU.
    New(Option<Device>),
    /// Nowhere: only the offsets of ragged rows are wanted.
    Nowhere,
}

/// One array's share of a read.
#[derive(Clone)]
pub struct Field {
    /// The array.
    pub array: RawArray,
    /// What to take along each leading axis of a row; empty for whole rows.
    pub part: Vec<Stride>,
    /// Where the values go.
    pub destination: Destination,
}

/// What a read gave for one [`Field`].
#[derive(Debug, Clone)]
pub struct Answer {
    /// The values, and no byte more.
    pub values: Memory,
    /// For ragged rows: at which element each starts, and the last one ends.
    pub offsets: Option<Vec<i64>>,
}

/// A field that has been checked, and whose array stays until it has been read.
pub(super) struct Checked {
    pub live: Arc<Live>,
    pub runs: Runs,
    pub destination: Destination,
}

impl RawArray {
    /// Reads `part` of each of `rows` into `out`, which has exactly their size.
    pub fn read_into(&self, rows: &Rows<'_>, part: &[Stride], out: &Memory) -> Result<()> {
        let live = self.live()?;
        let runs = live.check(rows, part)?;
        live.check_buffer("out", out, live.fixed_size(rows, &runs)?)?;
        check_writable(out)?;
        let call = Call::begin(Kind::Read, &live, rows.count(), out.len());
        live.with_failover(|| {
            let mut batch = Batch::new(&live.core, Direction::Read);
            batch.add_rows(&live, Source::for_reading(&live), rows, &runs, out)?;
            batch.finish(call, [(&*live, out.len())])
        })
    }
}

/// Reads the same `rows` of every field, all of one store, in at most two flights.
pub fn read(fields: Vec<Field>, rows: &Rows<'_>) -> Result<Vec<Answer>> {
    fetch(Kind::Read, &check(fields, rows)?, rows)
}

/// Checks the arguments of [`read`], and leaves the rest to the store's threads.
pub fn read_async(fields: Vec<Field>, rows: Rows<'static>, due: Due) -> Result<Job<Vec<Answer>>> {
    spawn(due, check(fields, &rows)?, move |fields| {
        fetch(Kind::Prefetch, fields, &rows)
    })
}

/// Leaves `read` to the store's threads, and counts the wait for it.
#[inline]
pub(super) fn spawn(
    due: Due,
    mut fields: Vec<Checked>,
    read: impl Fn(&mut [Checked]) -> Result<Vec<Answer>> + Send + 'static,
) -> Result<Job<Vec<Answer>>> {
    let core = fields[0].live.core.clone();
    let mut job = core.spawn_in_place(due, move || {
        // Taken out, so that even a panic lets go of the arrays and buffers.
        let mut held = std::mem::take(&mut fields);
        let outcome = read(&mut held);
        held.clear();
        fields = held;
        outcome
    })?;
    job.ticket = Some(Ticket::new(&core.counters));
    Ok(job)
}

pub(super) fn check(fields: Vec<Field>, rows: &Rows<'_>) -> Result<Vec<Checked>> {
    let mut checked: Vec<Checked> = Vec::with_capacity(fields.len());
    for field in fields {
        let live = field.array.live()?;
        if checked
            .first()
            .is_some_and(|first| !Arc::ptr_eq(&first.live.core, &live.core))
        {
            return Err(Error::Value(
                "arrays read together must be of one store".into(),
            ));
        }
        let runs = live.check(rows, &field.part)?;
        if let Some(out) = field.destination.memory() {
            let size = match field.destination {
                Destination::Given(_) if live.offsets.is_none() => live.fixed_size(rows, &runs)?,
                _ => out.len(),
            };
            live.check_buffer("out", out, size)?;
            check_writable(out)?;
            for other in &checked {
                other.live.check_buffer("out", out, size)?;
                if other
                    .destination
                    .memory()
                    .is_some_and(|other| other.overlaps(out))
                {
                    return Err(Error::Value("the buffers in out overlap".into()));
                }
            }
        }
        for earlier in checked
            .iter()
            .filter_map(|other| other.destination.memory())
        {
            live.check_buffer("out", earlier, earlier.len())?;
        }
        checked.push(Checked {
            live,
            runs,
            destination: field.destination,
        });
    }
    if checked.is_empty() {
        return Err(Error::Value("name at least one array to read".into()));
    }
    Ok(checked)
}

fn check_writable(out: &Memory) -> Result<()> {
    if !out.is_writable() {
        return Err(Error::Value("out is read-only".into()));
    }
    Ok(())
}

impl Destination {
    fn memory(&self) -> Option<&Memory> {
        match self {
            Self::Given(memory) | Self::Reused(memory) => Some(memory),
            Self::New(_) | Self::Nowhere => None,
        }
    }

    /// Whether the values go to host memory.
    pub(super) fn is_on_host(&self) -> bool {
        match self {
            Self::Given(memory) | Self::Reused(memory) => memory.device().is_none(),
            Self::New(device) => device.is_none(),
            Self::Nowhere => false,
        }
    }

    pub(super) fn settle(&self, size: usize) -> Result<Memory> {
        match self {
            Self::Given(memory) | Self::Reused(memory) if size <= memory.len() => {
                Ok(memory.slice(0..size))
            }
            Self::Given(memory) => Err(Error::Value(format!(
                "out has {} bytes, but these rows have {size}",
                memory.len()
            ))),
            Self::Reused(memory) => {
                Ok(Memory::allocate(size, memory.device())?.after(memory.order().cloned()))
            }
            Self::New(device) => Memory::allocate(size, *device),
            Self::Nowhere => Memory::allocate(0, None),
        }
    }
}

impl Live {
    pub(super) fn check(&self, rows: &Rows<'_>, part: &[Stride]) -> Result<Runs> {
        let schema = &self.facts.schema;
        rows.check(&self.facts.name, self.facts.len)?;
        Runs::of(part, &schema.row_shape, schema.item_size)
    }

    /// The bytes in `runs` of `rows`, which must all have one size.
    pub(super) fn fixed_size(&self, rows: &Rows<'_>, runs: &Runs) -> Result<usize> {
        if self.offsets.is_some() {
            return Err(Error::Type(format!(
                "{:?} is ragged, and this call needs rows of one size",
                self.facts.name
            )));
        }
        self.size_of(rows.count(), runs)
    }

    pub(super) fn size_of(&self, count: usize, runs: &Runs) -> Result<usize> {
        count.checked_mul(runs.bytes()).ok_or_else(|| {
            Error::Value(format!(
                "these rows of {:?} have more bytes than memory can",
                self.facts.name
            ))
        })
    }

    /// Fails unless the caller's buffer has `size` bytes and lies apart from this rank's shard.
    pub(super) fn check_buffer(&self, role: &str, buffer: &Memory, size: usize) -> Result<()> {
        if buffer.len() != size {
            return Err(Error::Value(format!(
                "{role} has {} bytes, but these rows of {:?} have {size}",
                buffer.len(),
                self.facts.name
            )));
        }
        if self
            .values
            .own
            .as_ref()
            .is_some_and(|own| own.memory().overlaps(buffer))
        {
            return Err(Error::Value(format!(
                "{role} overlaps this rank's shard of {:?}",
                self.facts.name
            )));
        }
        Ok(())
    }
}

//! Adding an array: each rank prepares its shard, and all learn of each other's.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use nearwire_gpu::Device;
use serde::{Deserialize, Serialize};

use super::array::{Column, Facts, Live, Schema};
use super::layout::Layout;
use super::ragged::check_offsets;
use super::session::Session;
use crate::engine::Core;
use crate::memory::Memory;
use crate::transport::{Exposed, Exposure, Peers, Targets};
use crate::{Error, Result, limits, wire};

/// Where a shard's values come from.
#[derive(Debug, Clone)]
pub enum Content {
    /// A copy of this memory, on the same device.
    Copied(Memory),
    /// This memory itself.
    Lent(Memory),
    /// Zeros, on the host or on a GPU.
    Zeros(Option<Device>),
}

/// One rank's share of a new array.
#[derive(Debug, Clone)]
pub struct Shard {
    /// What the rows are made of. All ranks must agree on it.
    pub schema: Schema,
    /// How many rows the content has; in a ragged array, how many elements.
    pub count: u64,
    /// The values.
    pub content: Content,
    /// In a ragged array, at which element each row starts, and the last one ends.
    pub offsets: Option<Vec<i64>>,
    /// A word for the bindings, such as the framework that the shard came from.
    pub note: String,
}

/// What a rank tells the others of its shard.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Announcement {
    pub schema: Schema,
    pub note: String,
    pub rows: u64,
    pub values: Exposed,
    pub offsets: Option<Exposed>,
    /// Equal for two shards of a rank only if their offsets are.
    pub offsets_digest: u64,
}

/// This rank's shard, served but not yet known to anyone.
pub(super) struct Prepared {
    values: Exposure,
    offsets: Option<Exposure>,
}

impl Session {
    pub fn add(&self, name: &str, shard: Result<Shard>) -> Result<Arc<Live>> {
        let what = format!(
            "add({:?})",
            name.chars().take(limits::NAME_BYTES).collect::<String>()
        );
        let prepared = self
            .check_name(name)
            .and(shard)
            .and_then(|shard| self.prepare(shard));
        let (mut prepared, mine) = match prepared {
            Ok((prepared, announcement)) => (Some(prepared), Ok(wire::encode(&announcement))),
            Err(error) => (None, Err(error.context(format_args!("cannot {what}")))),
        };
        let all = self.control.all_gather(&what, mine)?;
        let announcements = all
            .iter()
            .map(|bytes| wire::decode(bytes, "a rank's shard record"));
        let home = self.rank / self.width;
        let live = Live::new(
            name,
            &self.core,
            &self.peers,
            (self.width, home),
            announcements,
        )
        .map(|live| Arc::new(live.holding(prepared.take())))
        .map_err(|error| error.context(format_args!("cannot {what}")));
        // Mapping a neighbour's shard can fail on one rank alone, which still serves its own here.
        self.control
            .agree(&what, live.as_ref().map(drop).map_err(Error::clone))?;
        let live = live?;
        live.open_windows()?;
        self.arrays.lock().insert(name.to_owned(), live.clone());
        tracing::info!("rank {} added {name:?}", self.rank);
        Ok(live)
    }

    fn check_name(&self, name: &str) -> Result<()> {
        let arrays = self.arrays.lock();
        let fault = if name.is_empty() {
            "the name is empty".to_owned()
        } else if name.len() > limits::NAME_BYTES {
            format!(
                "the name is longer than the limit of {} bytes",
                limits::NAME_BYTES
            )
        } else if arrays.contains_key(name) {
            "the store already has an array of that name".to_owned()
        } else if arrays.len() >= limits::ARRAYS {
            format!(
                "the store has reached the limit of {} arrays",
                limits::ARRAYS
            )
        } else {
            return Ok(());
        };
        Err(Error::Value(fault))
    }

    fn prepare(&self, shard: Shard) -> Result<(Prepared, Announcement)> {
        let size = size_of_rows(&shard.schema, shard.count)?;
        if let Content::Copied(memory) | Content::Lent(memory) = &shard.content
            && memory.len() != size
        {
            return Err(Error::Value(format!(
                "the shard has {} bytes, but {} rows of shape {:?} have {size}",
                memory.len(),
                shard.count,
                shard.schema.row_shape
            )));
        }
        let rows = match &shard.offsets {
            Some(offsets) => {
                check_offsets(offsets, shard.count).map(|()| offsets.len() as u64 - 1)?
            }
            None => shard.count,
        };
        let mut digest = DefaultHasher::new();
        shard.offsets.hash(&mut digest);
        let prepared = Prepared {
            values: self.core.mirrored(match shard.content {
                Content::Copied(memory) => self.core.expose_copy(&memory)?,
                Content::Lent(memory) => self.core.expose(memory.clone(), memory.is_writable())?,
                Content::Zeros(device) => self.core.expose_zeros(size, device)?,
            })?,
            offsets: (shard.offsets)
                .map(|offsets| self.core.expose_copy(&offsets.into()))
                .transpose()?,
        };
        let announcement = Announcement {
            schema: shard.schema,
            note: shard.note,
            rows,
            values: prepared.values.exposed().clone(),
            offsets: prepared.offsets.as_ref().map(|own| own.exposed().clone()),
            offsets_digest: digest.finish(),
        };
        Ok((prepared, announcement))
    }
}

impl Live {
    /// The array that `announcements` describe, one for each of `peers`, to be read from copy
    /// `home` of those that `width` ranks each hold.
    pub(super) fn new(
        name: &str,
        core: &Arc<Core>,
        peers: &Arc<Peers>,
        (width, home): (usize, usize),
        announcements: impl Iterator<Item = Result<Announcement>>,
    ) -> Result<Self> {
        let mut values = Targets::new(peers);
        let (mut offsets, mut digest) = (None, DefaultHasher::new());
        let mut rows = Vec::with_capacity(peers.len());
        let mut agreed: Option<(Schema, String)> = None;
        let mut has_rows = false;
        let mismatch = || Error::Value("the shards do not match the ranks".into());
        for (rank, shard) in announcements.enumerate() {
            if rank == peers.len() {
                return Err(mismatch());
            }
            let shard = shard?;
            let (schema, note) =
                agreed.get_or_insert_with(|| (shard.schema.clone(), String::new()));
            shard.check(rank, schema)?;
            if !has_rows {
                (has_rows, *note) = (shard.rows > 0, shard.note);
            }
            rows.push(shard.rows);
            values.push(&shard.values);
            if let Some(exposed) = &shard.offsets {
                offsets
                    .get_or_insert_with(|| Targets::new(peers))
                    .push(exposed);
                digest.write_u64(shard.offsets_digest);
            }
        }
        let (schema, note) = (agreed.filter(|_| rows.len() == peers.len())).ok_or_else(mismatch)?;
        let layout = Layout::new(rows, width, home)?;
        let column = |mut targets| -> Result<Column> {
            core.connect(&mut targets, home * width..(home + 1) * width)?;
            Ok(Column { targets, own: None })
        };
        Ok(Self {
            facts: Arc::new(Facts {
                name: name.to_owned(),
                schema,
                note,
                len: layout.len(),
                local_rows: peers.own_index().map_or(0..0, |rank| layout.rows_of(rank)),
                withdrawn: AtomicBool::new(false),
                farewell: Default::default(),
            }),
            layout,
            values: column(values)?,
            offsets: offsets.map(column).transpose()?,
            offsets_digest: digest.finish(),
            core: core.clone(),
            counted_as: core.counters.array(name),
        })
    }

    fn holding(mut self, prepared: Option<Prepared>) -> Self {
        if let Some(prepared) = prepared {
            self.values.own = Some(prepared.values);
            if let Some(offsets) = &mut self.offsets {
                offsets.own = prepared.offsets;
            }
        }
        self
    }
}

impl Announcement {
    /// Fails unless it agrees with rank 0's `schema`, and its memory holds what it says.
    fn check(&self, rank: usize, schema: &Schema) -> Result<()> {
        let disagree = |what: &str, first: &dyn std::fmt::Debug, other: &dyn std::fmt::Debug| {
            Err(Error::Value(format!(
                "ranks disagree on {what}: {first:?} on rank 0, {other:?} on rank {rank}"
            )))
        };
        let own = &self.schema;
        if own.ragged != schema.ragged {
            return disagree("whether rows are ragged", &schema.ragged, &own.ragged);
        }
        if (&own.dtype, own.item_size) != (&schema.dtype, schema.item_size) {
            return disagree("the dtype", &schema.dtype, &own.dtype);
        }
        if own.row_shape != schema.row_shape {
            return disagree("the row shape", &schema.row_shape, &own.row_shape);
        }
        let size = size_of_rows(own, if own.ragged { 0 } else { self.rows })?;
        let is_whole = match &self.offsets {
            None => !own.ragged && self.values.len == size as u64,
            Some(offsets) => own.ragged && (offsets.len / 8).checked_sub(1) == Some(self.rows),
        };
        if !is_whole {
            return Err(Error::Value(format!(
                "the shard of rank {rank} does not hold its rows"
            )));
        }
        Ok(())
    }
}

fn size_of_rows(schema: &Schema, rows: u64) -> Result<usize> {
    if schema.row_shape.len() > limits::ROW_AXES {
        return Err(Error::Value(format!(
            "a row has more axes than the limit of {}",
            limits::ROW_AXES
        )));
    }
    // An empty axis must not hide an overflow among the others.
    let factors = || {
        schema
            .row_shape
            .iter()
            .copied()
            .chain([schema.item_size, rows as usize])
    };
    factors()
        .try_fold(1isize, |size, factor| {
            size.checked_mul(factor.max(1).try_into().ok()?)
        })
        .map(|_| factors().product())
        .ok_or_else(|| {
            Error::Value(format!(
                "{rows} rows of shape {:?} have more bytes than memory can",
                schema.row_shape
            ))
        })
}

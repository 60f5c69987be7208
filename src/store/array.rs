//! A named array: what every rank agrees on, and the handle that callers hold.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use serde::{Deserialize, Serialize};

use super::RawStore;
use super::layout::Layout;
use crate::counters::ArrayKey;
use crate::engine::{Core, Path};
use crate::memory::Memory;
use crate::transport::{Exposure, Targets};
use crate::{Error, Result};

/// What an array's rows are made of.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    /// The type of an item as NumPy writes it (`<f4`), or a name of its own (`bfloat16`).
    pub dtype: String,
    /// The bytes in an item.
    pub item_size: usize,
    /// The shape of a row; in a ragged array, of one element of a row.
    pub row_shape: Vec<usize>,
    /// Whether rows differ in length.
    pub ragged: bool,
}

impl Schema {
    /// The bytes in a row; in a ragged array, in one element of a row.
    pub fn row_bytes(&self) -> usize {
        self.row_shape.iter().product::<usize>() * self.item_size
    }
}

/// What stays known of an array after it is removed.
pub(super) struct Facts {
    pub name: String,
    pub schema: Schema,
    pub note: String,
    pub len: u64,
    pub local_rows: Range<u64>,
    /// Set first, so that no new transfer starts while the last ones end.
    pub withdrawn: AtomicBool,
    /// Why it was withdrawn, if neither removed nor closed here.
    pub farewell: OnceLock<Error>,
}

/// One kind of content of an array, on all ranks: its values, or a ragged array's offsets.
pub(super) struct Column {
    pub targets: Targets,
    /// This rank's share, if it has one.
    pub own: Option<Exposure>,
}

/// An array that can be read. The store holds it, and each transfer does for as long as it runs.
pub(super) struct Live {
    pub facts: Arc<Facts>,
    pub layout: Layout,
    pub values: Column,
    /// For each rank, one more `u64` than it has rows: where each row starts in its values.
    pub offsets: Option<Column>,
    /// Equal for ragged arrays of one store whose offsets are the same on every rank.
    pub offsets_digest: u64,
    pub core: Arc<Core>,
    pub counted_as: ArrayKey,
}

/// A handle on an array of any item type. It keeps its store open.
#[derive(Clone)]
pub struct RawArray {
    facts: Arc<Facts>,
    live: Weak<Live>,
    store: RawStore,
}

impl RawArray {
    pub(super) fn new(store: &RawStore, live: &Arc<Live>) -> Self {
        Self {
            facts: live.facts.clone(),
            live: Arc::downgrade(live),
            store: store.clone(),
        }
    }

    /// Its name in the store.
    pub fn name(&self) -> &str {
        &self.facts.name
    }

    /// What its rows are made of.
    pub fn schema(&self) -> &Schema {
        &self.facts.schema
    }

    /// What the first rank that has rows gave as [`Shard::note`](super::Shard::note).
    pub fn note(&self) -> &str {
        &self.facts.note
    }

    /// The number of rows on all ranks together.
    pub fn len(&self) -> u64 {
        self.facts.len
    }

    /// Whether no rank has a row.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it has been removed, or its store closed.
    pub fn is_withdrawn(&self) -> bool {
        self.live().is_err()
    }

    /// The rows that this rank holds.
    pub fn local_rows(&self) -> Range<u64> {
        self.facts.local_rows.clone()
    }

    /// The rows that `rank` holds.
    pub fn rows_of(&self, rank: usize) -> Result<Range<u64>> {
        Ok(self.live_with(rank)?.layout.rows_of(rank))
    }

    /// The store that holds it.
    pub fn store(&self) -> &RawStore {
        &self.store
    }

    /// This rank's values, in place. Peers may write to them.
    pub fn local(&self) -> Result<Memory> {
        let live = self.live()?;
        let own = live.values.own.as_ref();
        own.map(|own| own.memory().clone())
            .ok_or_else(|| Error::Value(format!("this reader holds no shard of {:?}", self.name())))
    }

    /// Where each of this rank's ragged rows starts in [`local`](Self::local), and the last ends.
    pub fn local_offsets(&self) -> Result<Vec<u64>> {
        let live = self.live()?;
        match live.offsets.as_ref().and_then(|column| column.own.as_ref()) {
            Some(own) => own.memory().to_vec(),
            None => Err(Error::Type(format!(
                "this rank holds no ragged rows of {:?}",
                self.name()
            ))),
        }
    }

    /// How this array's bytes travel from `rank`, and why.
    pub fn path_to(&self, rank: usize) -> Result<Path> {
        let live = self.live_with(rank)?;
        Ok(live.core.path(&live.values.targets, rank))
    }

    /// Whether reads register their destination with a NIC, so that an
    /// [`Anchor`](crate::raw::Anchor) on it saves time.
    pub fn registers_buffers(&self) -> bool {
        self.live
            .upgrade()
            .is_some_and(|live| live.core.registers_buffers())
    }

    /// Registers anchored `memory` now, so that reads into it need not.
    pub fn register(&self, memory: &Memory) -> Result<()> {
        match self.registers_buffers() {
            true => self.live()?.core.register_ahead(memory),
            false => Ok(()),
        }
    }

    /// Whether every row is copied by the calling thread from host memory, without any wait.
    pub fn is_mapped(&self) -> bool {
        self.live
            .upgrade()
            .is_some_and(|live| live.values.targets.is_all_mapped())
    }

    /// Whether [`read_async`](super::read_async) returns at once, and does not itself read.
    pub fn has_workers(&self) -> bool {
        (self.live.upgrade()).is_some_and(|live| live.core.has_workers())
    }

    fn live_with(&self, rank: usize) -> Result<Arc<Live>> {
        let live = self.live()?;
        match live.values.targets.peers().len() {
            size if rank < size => Ok(live),
            size => Err(Error::Index(format!(
                "rank {rank} is out of range for a store of {size} ranks"
            ))),
        }
    }

    #[inline]
    pub(super) fn live(&self) -> Result<Arc<Live>> {
        // In this order: whoever withdraws the array then counts its holders.
        let live = self.live.upgrade();
        std::sync::atomic::fence(Ordering::SeqCst);
        match live {
            Some(live) if !self.facts.withdrawn.load(Ordering::Relaxed) => Ok(live),
            _ if self.store.is_closed() => Err(Error::Closed(format!(
                "the store that held {:?} is closed",
                self.name()
            ))),
            _ => Err((self.facts.farewell.get().cloned())
                .unwrap_or_else(|| Error::Closed(format!("{:?} has been removed", self.name())))),
        }
    }
}

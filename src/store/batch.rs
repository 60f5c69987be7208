//! Turns rows into spans of bytes, for one or several arrays, and hands them to the engine.

use super::array::Live;
use super::counting::Call;
use super::failover::blame_loss;
use super::layout::{Layout, Place};
use super::rows::{Rows, Runs};
use crate::engine::Core;
use crate::memory::Memory;
use crate::transport::copy::Pattern;
use crate::transport::enclosure::Enclosure;
use crate::transport::{Direction, Piece, Plan, Targets, packing, quarantine};
use crate::{Error, Result};

/// A plan is carried out when it has this many spans, which bounds the memory of any batch.
pub(super) const MOST_SPANS: usize = 1 << 15;
/// The owners of this many rows are found together. In a large group they are first requested from
/// memory.
const REQUESTED: usize = 128;

/// Which copy of an array to use.
#[derive(Debug, Clone, Copy)]
pub(super) enum Source {
    Home,
    Copy(usize),
    /// For each row, the nearest copy whose owner has not been lost.
    Surviving,
}

impl Source {
    /// The home copy for as long as every rank lives.
    pub fn for_reading(live: &Live) -> Self {
        if live.values.targets.peers().losses() > 0 {
            Self::Surviving
        } else {
            Self::Home
        }
    }

    #[inline]
    pub fn find(self, live: &Live, row: u64) -> Place {
        match self {
            Self::Home => live.layout.find(row),
            Self::Copy(copy) => live.layout.find_in(copy, row),
            Self::Surviving => surviving(live, row),
        }
    }

    /// Where each of `rows` lies, which have been checked.
    #[inline]
    pub fn find_all(self, live: &Live, rows: &Rows<'_>) -> impl Iterator<Item = Place> {
        let finder = live.layout.finder();
        (0..rows.count()).map(move |at| self.find(live, finder.row(rows.index(at))))
    }
}

#[cold]
fn surviving(live: &Live, row: u64) -> Place {
    let peers = live.values.targets.peers();
    let mut places = live
        .layout
        .copies()
        .map(|copy| live.layout.find_in(copy, row));
    places
        .find(|place| !peers.is_lost(place.rank))
        .unwrap_or_else(|| live.layout.find(row))
}

/// Spans that travel together.
pub(super) struct Batch<'a> {
    core: &'a Core,
    pub plan: Plan<'a>,
}

impl<'a> Batch<'a> {
    pub fn new(core: &'a Core, direction: Direction) -> Self {
        Self {
            core,
            plan: Plan::new(direction),
        }
    }

    /// Begins the spans between `targets` and `memory`.
    pub fn begin(&mut self, targets: &'a Targets, memory: &'a Memory) {
        self.plan.begin(targets, memory);
    }

    #[inline]
    pub fn push(&mut self, rank: usize, remote: u64, local: usize, len: usize) -> Result<()> {
        if self.plan.all_spans().len() == MOST_SPANS {
            self.flush()?;
        }
        self.plan.push(rank, remote, local, len);
        Ok(())
    }

    /// Adds `count` pieces as [`Core::plan`] does, and gives the offset after the last.
    #[inline(always)]
    pub fn extend(
        &mut self,
        mut local: usize,
        count: usize,
        piece: impl Fn(usize) -> Piece + Copy,
    ) -> Result<usize> {
        let mut done = 0;
        loop {
            let end = count.min(done + MOST_SPANS - self.plan.all_spans().len());
            local = self.core.plan(&mut self.plan, local, done..end, piece);
            if end == count {
                return Ok(local);
            }
            self.flush()?;
            done = end;
        }
    }

    /// Fills the buffer with a piece for each of `indices`, given its position and its place.
    #[inline(always)]
    pub fn extend_by_index(
        &mut self,
        layout: &Layout,
        indices: &[i64],
        piece: impl Fn(usize, Place) -> Piece + Copy,
    ) -> Result<()> {
        let targets = self.plan.last_leg().targets;
        let step = if layout.is_large() {
            REQUESTED
        } else {
            usize::MAX
        };
        let (mut local, mut done, finder) = (0, 0, layout.finder());
        for indices in indices.chunks(step) {
            if layout.is_large() {
                layout.request(indices, targets.entries());
            }
            local = self.extend(
                local,
                indices.len(),
                #[inline(always)]
                move |at| piece(done + at, finder.find_index(indices[at])),
            )?;
            done += indices.len();
        }
        Ok(())
    }

    /// Adds `runs` of each of `rows`, which lie one after another in `memory`.
    pub fn add_rows(
        &mut self,
        live: &'a Live,
        source: Source,
        rows: &Rows<'_>,
        runs: &Runs,
        memory: &'a Memory,
    ) -> Result<()> {
        if runs.bytes() == 0 {
            return Ok(());
        }
        self.begin(&live.values.targets, memory);
        let row_bytes = live.facts.schema.row_bytes();
        let start = move |place: Place| (place.rank, place.row * row_bytes as u64);
        let is_whole = runs.len == row_bytes;
        match (source, rows) {
            (_, Rows::Stride(stride)) if is_whole && stride.step == 1 => {
                let mut done = 0;
                while done < stride.count {
                    let place = source.find(live, stride.start + done as u64);
                    let taken = place.left.min((stride.count - done) as u64) as usize;
                    let (rank, remote) = start(place);
                    self.extend(done * row_bytes, 1, |_| (rank, remote, taken * row_bytes))?;
                    done += taken;
                }
                Ok(())
            }
            (Source::Home, Rows::List(list)) if is_whole => self.extend_by_index(
                &live.layout,
                list,
                #[inline(always)]
                move |_, place| (place.rank, start(place).1, row_bytes),
            ),
            _ => self.add_runs(source.find_all(live, rows).map(start), runs),
        }
    }

    /// Fills the buffer with `runs` from each of `starts`: a rank, and an offset in its region.
    #[inline(never)]
    pub fn add_runs(
        &mut self,
        mut starts: impl Iterator<Item = (usize, u64)>,
        runs: &Runs,
    ) -> Result<()> {
        let (offsets, len) = (&runs.offsets[..], runs.len);
        let (leg, pattern) = (self.plan.last_leg(), Pattern { offsets, len });
        let is_tiny = self.plan.direction == Direction::Read && len <= Pattern::LONGEST;
        let (mut local, mut room) = (0, [(0, 0); REQUESTED]);
        loop {
            let filled = room.iter_mut().zip(&mut starts);
            let count = filled.map(|(place, start)| *place = start).count();
            let starts = &room[..count];
            let copy = || self.core.read_pattern(leg, local, starts, pattern);
            local = match is_tiny.then(copy).flatten() {
                Some(end) => end,
                // A division for each row would cost as much as the rest.
                None if offsets.len() == 1 => self.extend(
                    local,
                    count,
                    #[inline(always)]
                    move |at| (starts[at].0, starts[at].1 + offsets[0] as u64, len),
                )?,
                None => self.extend(
                    local,
                    count * offsets.len(),
                    #[inline(always)]
                    move |at| {
                        let (rank, start) = starts[at / offsets.len()];
                        (rank, start + offsets[at % offsets.len()] as u64, len)
                    },
                )?,
            };
            if count < REQUESTED {
                return Ok(());
            }
        }
    }

    /// Takes the bytes of every span that is still to be moved from `enclosure`, in which they lie
    /// one after another.
    pub fn unpack(&mut self, enclosure: &Enclosure) -> Result<()> {
        quarantine::check(&self.plan)?;
        packing::exchange(&self.plan, self.plan.spans(), &enclosure.values);
        (enclosure.nic).carried(self.plan.spans().len(), enclosure.values.len());
        self.plan.mark_moved();
        Ok(())
    }

    /// Moves the bytes of every span so far.
    pub fn flush(&mut self) -> Result<()> {
        self.transfer()?;
        let ledger = self.core.counters.ledger();
        self.core.count_spans(&mut ledger.sheet(), &self.plan);
        self.plan.clear_spans();
        Ok(())
    }

    /// Moves the last bytes of `call`, and counts it with the bytes of each of its `arrays`.
    #[inline]
    pub fn finish(
        &self,
        call: Call<'_>,
        arrays: impl IntoIterator<Item = (&'a Live, usize)>,
    ) -> Result<()> {
        self.transfer()?;
        call.end(self.core, &self.plan, arrays);
        Ok(())
    }

    fn transfer(&self) -> Result<()> {
        if self.plan.spans().is_empty() {
            return Ok(());
        }
        let peers = self.plan.peers();
        let failures = peers.failures();
        self.core.transfer(&self.plan).map_err(|error| match error {
            Error::System(_) if peers.failures() > failures => blame_loss(&self.plan, error),
            _ => error,
        })
    }
}

//! Ragged rows. Their offsets stay with their owners, so a read first asks where the rows lie.

use std::cell::Cell;

use super::array::Live;
use super::batch::{Batch, Source};
use super::layout::Place;
use super::rows::{Rows, Runs};
use crate::memory::Memory;
use crate::transport::enclosure::{Enclosure, Pair, Values};
use crate::transport::{Piece, Span, Targets};
use crate::{Error, Result};

const PAIR: usize = size_of::<Pair>();

/// Asks for the two offsets of each of `rows`, which land in `pairs`, and gives their owners.
/// Those may enclose the values, if they are `welcome`.
pub(super) fn add_pairs<'a>(
    batch: &mut Batch<'a>,
    (live, source, rows): (&'a Live, Source, &Rows<'_>),
    pairs: &'a Memory,
    welcome: bool,
) -> Result<Vec<u32>> {
    batch.begin(offsets_of(live), pairs);
    if welcome {
        batch.plan.welcome(Values {
            targets: &live.values.targets,
            element_bytes: live.facts.schema.row_bytes(),
        });
    }
    let mut ranks = vec![0; rows.count()];
    let cells = Cell::from_mut(&mut ranks[..]).as_slice_of_cells();
    let piece = |position: usize, place: Place| {
        let (rank, remote) = pair_at(place);
        cells[position].set(rank as u32);
        (rank, remote, PAIR)
    };
    if let (Source::Home, Rows::List(list)) = (source, rows) {
        batch.extend_by_index(&live.layout, list, piece)?;
    } else {
        for (at, place) in source.find_all(live, rows).enumerate() {
            let (rank, remote, len) = piece(at, place);
            batch.push(rank, remote, at * PAIR, len)?;
        }
    }
    Ok(ranks)
}

/// Whether the offsets can be had without a flight.
pub(super) fn are_mapped(live: &Live) -> bool {
    live.core.maps(offsets_of(live))
}

fn offsets_of(live: &Live) -> &Targets {
    &live.offsets.as_ref().expect("the array is ragged").targets
}

/// The owner of a row, and where in its offsets the row's two lie.
#[inline(always)]
fn pair_at(place: Place) -> (usize, u64) {
    (place.rank, place.row * size_of::<u64>() as u64)
}

/// Room for what [`add_pairs`] reads.
pub(super) fn room_for_pairs(rows: &Rows<'_>) -> Result<Memory> {
    Memory::allocate(rows.count() * PAIR, None)
}

/// Where each row of a batch lies in its owner's values, and in the result.
pub(super) struct Extents<'a> {
    live: &'a Live,
    ranks: Vec<u32>,
    pairs: Vec<Pair>,
    /// Where each row starts in the result, and the last one ends.
    pub offsets: Vec<i64>,
    /// Which rows came with their offsets. Empty if none did.
    enclosed: Vec<bool>,
}

impl<'a> Extents<'a> {
    /// Those of rows of the home copy, whose offsets [are mapped](are_mapped).
    pub fn of_mapped(live: &'a Live, indices: &[i64]) -> Result<Self> {
        let finder = live.layout.finder();
        let places = indices
            .iter()
            .map(|&index| pair_at(finder.find_index(index)));
        let (ranks, pairs) = live.core.read_pairs(offsets_of(live), places);
        Self::new(live, ranks, pairs)
    }

    /// The pairs come from peers, so they are not trusted.
    pub fn new(live: &'a Live, ranks: Vec<u32>, pairs: Vec<Pair>) -> Result<Self> {
        let mut offsets = vec![0; ranks.len() + 1];
        let element_bytes = live.facts.schema.row_bytes() as u64;
        let (shards, mut total) = (live.values.targets.entries(), 0i64);
        for ((&rank, &[start, end]), offset) in ranks.iter().zip(&pairs).zip(&mut offsets[1..]) {
            let inside = |bytes| bytes <= shards[rank as usize].len;
            total = (end.checked_sub(start))
                .filter(|_| end.checked_mul(element_bytes).is_some_and(inside))
                .and_then(|length| total.checked_add_unsigned(length))
                .ok_or_else(|| damaged(live, rank))?;
            *offset = total;
        }
        Ok(Self {
            live,
            ranks,
            pairs,
            offsets,
            enclosed: Vec::new(),
        })
    }

    /// Those of the same rows in `live`, which has the same offsets.
    pub fn of_twin(&self, live: &'a Live) -> Result<Self> {
        Self::new(live, self.ranks.clone(), self.pairs.clone())
    }

    /// How many elements the rows have in all.
    pub fn elements(&self) -> usize {
        self.offsets[self.ranks.len()] as usize
    }

    /// Adds `runs` of every element of the rows that were not enclosed. The rows lie one after
    /// another in `memory`.
    pub fn add_values(&self, batch: &mut Batch<'a>, runs: &Runs, memory: &'a Memory) -> Result<()> {
        batch.begin(&self.live.values.targets, memory);
        let element_bytes = self.live.facts.schema.row_bytes();
        let (ranks, pairs) = (&self.ranks[..], &self.pairs[..]);
        if !self.enclosed.is_empty() {
            for at in (0..ranks.len()).filter(|&at| !self.enclosed[at]) {
                let (rank, remote, len) = whole(ranks[at], pairs[at], element_bytes);
                batch.push(rank, remote, self.offsets[at] as usize * element_bytes, len)?;
            }
        } else if runs.len == element_bytes {
            let pieces = ranks
                .iter()
                .zip(pairs)
                .map(|(&rank, &pair)| whole(rank, pair, element_bytes));
            if self
                .live
                .core
                .read_pieces(&self.live.values.targets, memory, pieces)
            {
                return Ok(());
            }
            batch.extend(
                0,
                ranks.len(),
                #[inline(always)]
                move |at| whole(ranks[at], pairs[at], element_bytes),
            )?;
        } else {
            let starts = ranks.iter().zip(pairs).flat_map(|(&rank, &[start, end])| {
                (start..end).map(move |element| (rank as usize, element * element_bytes as u64))
            });
            batch.add_runs(starts, runs)?;
        }
        Ok(())
    }

    /// Plans the rows whose offsets were read by `spans`, and gives their size.
    fn add_enclosed<'b>(
        &mut self,
        batch: &mut Batch<'b>,
        spans: &[Span],
        memory: &'b Memory,
    ) -> usize
    where
        'a: 'b,
    {
        batch.begin(&self.live.values.targets, memory);
        self.enclosed.resize(self.ranks.len(), false);
        let (element_bytes, mut bytes) = (self.live.facts.schema.row_bytes(), 0);
        for span in spans {
            for at in span.local / PAIR..(span.local + span.len) / PAIR {
                let (rank, remote, len) = whole(self.ranks[at], self.pairs[at], element_bytes);
                let local = self.offsets[at] as usize * element_bytes;
                batch.plan.push(rank, remote, local, len);
                (self.enclosed[at], bytes) = (true, bytes + len);
            }
        }
        bytes
    }
}

/// Moves the values of `enclosure` to their places. `legs` has the extents and the result for each
/// leg of pairs in the plan that it came with.
pub(super) fn place_enclosed<'a: 'b, 'b>(
    batch: &mut Batch<'b>,
    enclosure: &Enclosure,
    legs: &mut [(&mut Extents<'a>, &'b Memory)],
) -> Result<()> {
    let mut bytes = 0;
    for spans in enclosure.pairs.chunk_by(|span, next| span.leg == next.leg) {
        let (extents, result) = &mut legs[spans[0].leg as usize];
        bytes += extents.add_enclosed(batch, spans, result);
    }
    match enclosure.pairs.first() {
        Some(first) if bytes != enclosure.values.len() => {
            Err(damaged(legs[first.leg as usize].0.live, first.peer))
        }
        _ => batch.unpack(enclosure),
    }
}

#[inline(always)]
fn whole(rank: u32, [start, end]: Pair, element_bytes: usize) -> Piece {
    let len = (end - start) as usize * element_bytes;
    (rank as usize, start * element_bytes as u64, len)
}

#[cold]
fn damaged(live: &Live, rank: u32) -> Error {
    let owner = live.values.targets.peers().describe(rank as usize);
    let name = &live.facts.name;
    Error::System(format!("the offsets of {name:?} at {owner} are damaged"))
}

/// Fails unless `offsets` can divide `elements` values into rows.
pub(super) fn check_offsets(offsets: &[i64], elements: u64) -> Result<()> {
    let refuse = |why: String| Err(Error::Value(why));
    let (Some(&first), Some(&last)) = (offsets.first(), offsets.last()) else {
        return refuse("offsets is empty: it needs one entry more than there are rows".into());
    };
    if let Some(at) = offsets.iter().position(|&offset| offset < 0) {
        return refuse(format!("offsets[{at}] is negative: {}", offsets[at]));
    }
    if let Some(at) = offsets.windows(2).position(|pair| pair[0] > pair[1]) {
        let (from, to) = (offsets[at], offsets[at + 1]);
        return refuse(format!(
            "offsets decrease from {from} to {to} at offsets[{}]",
            at + 1
        ));
    }
    if last.max(first) as u64 > elements {
        return refuse(format!(
            "offsets end at {last}, past the end of the {elements} values"
        ));
    }
    Ok(())
}

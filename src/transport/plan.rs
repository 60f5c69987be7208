//! A transfer, as spans of bytes between local buffers and peers' regions.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use super::enclosure::{Enclosure, Values};
use super::{Entry, Peers, Targets};
use crate::memory::Memory;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// A local buffer, and the regions that it exchanges bytes with.
#[derive(Clone, Copy)]
pub(crate) struct Leg<'a> {
    pub targets: &'a Targets,
    pub memory: &'a Memory,
    /// For the offsets of ragged rows: the values that their owners may enclose.
    pub values: Option<Values<'a>>,
}

/// Bytes that lie inside both their leg's buffer and their peer's region. Never empty.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Span {
    pub leg: u32,
    pub peer: u32,
    pub remote: u64,
    pub local: usize,
    pub len: usize,
}

impl Span {
    /// The same bytes, in pieces of at most `limit`.
    pub fn pieces(self, limit: usize) -> impl Iterator<Item = Self> {
        (0..self.len).step_by(limit).map(move |offset| Self {
            remote: self.remote + offset as u64,
            local: self.local + offset,
            len: limit.min(self.len - offset),
            ..self
        })
    }
}

/// A peer, an offset in its region, and a length.
pub(crate) type Piece = (usize, u64, usize);

/// Spans that travel together. All legs have the same peers.
pub(crate) struct Plan<'a> {
    pub direction: Direction,
    legs: Vec<Leg<'a>>,
    spans: Vec<Span>,
    /// How many of the first spans were moved while they were planned.
    moved: usize,
    pub enclosures: RefCell<Vec<Enclosure>>,
}

impl<'a> Plan<'a> {
    pub fn new(direction: Direction) -> Self {
        Self {
            direction,
            legs: Vec::new(),
            spans: Vec::new(),
            moved: 0,
            enclosures: RefCell::default(),
        }
    }

    /// Later spans lie between `targets` and `memory`.
    pub fn begin(&mut self, targets: &'a Targets, memory: &'a Memory) {
        assert!(self.direction == Direction::Write || memory.is_writable());
        self.legs.push(Leg {
            targets,
            memory,
            values: None,
        });
    }

    /// Says that the spans of the last leg are pairs of offsets into `values`.
    pub fn welcome(&mut self, values: Values<'a>) {
        self.legs.last_mut().expect("a leg has begun").values = Some(values);
    }

    /// Adds a span, merged with the last if it continues it on both sides.
    ///
    /// # Panics
    /// If it reaches outside the buffer or the region: every transport relies on that.
    #[inline]
    pub fn push(&mut self, peer: usize, remote: u64, local: usize, len: usize) {
        self.extend(local, 0..1, |_| (peer, remote, len), |_, _| ());
    }

    /// Adds the `piece` at each of `positions`, as [`push`](Self::push) would. They lie one after
    /// another from `local` on. Shows each to `checked`, and gives the offset after the last.
    #[inline(always)]
    pub fn extend(
        &mut self,
        mut local: usize,
        positions: Range<usize>,
        piece: impl Fn(usize) -> Piece,
        mut checked: impl FnMut(Span, &Entry),
    ) -> usize {
        let leg = self.legs.len() - 1;
        let Leg {
            targets, memory, ..
        } = self.legs[leg];
        let (leg, room, entries) = (leg as u32, memory.len(), targets.entries());
        assert!(local <= room);
        // Kept out of the list's memory, so that the loop runs in registers.
        let mut spans = std::mem::take(&mut self.spans);
        spans.reserve(positions.len());
        let last = spans[self.moved..]
            .last()
            .filter(|last| (last.leg, last.local + last.len) == (leg, local));
        let mut sequel = last.map_or((u32::MAX, 0), |last| {
            (last.peer, last.remote + last.len as u64)
        });
        for position in positions {
            let (peer, remote, len) = piece(position);
            let end = remote.saturating_add(len as u64);
            assert!(len <= room - local && end <= entries[peer].len);
            let (entry, peer) = (&entries[peer], peer as u32);
            let span = Span {
                leg,
                peer,
                remote,
                local,
                len,
            };
            checked(span, entry);
            if remote == sequel.1 && peer == sequel.0 {
                spans.last_mut().expect("it has a sequel").len += len;
            } else if len > 0 {
                spans.push(span);
            } else {
                continue;
            }
            sequel = (peer, end);
            local += len;
        }
        self.spans = spans;
        local
    }

    /// The same legs, with only some of its spans.
    pub fn with_spans(&self, spans: Vec<Span>) -> Self {
        Self {
            direction: self.direction,
            legs: self.legs.clone(),
            spans,
            moved: 0,
            enclosures: RefCell::default(),
        }
    }

    pub fn clear_spans(&mut self) {
        self.spans.clear();
        self.moved = 0;
    }

    /// Notes that every span so far has been moved.
    pub fn mark_moved(&mut self) {
        self.moved = self.spans.len();
    }

    /// The spans that are still to be moved.
    #[inline]
    pub fn spans(&self) -> &[Span] {
        &self.spans[self.moved..]
    }

    #[inline]
    pub fn all_spans(&self) -> &[Span] {
        &self.spans
    }

    pub fn legs(&self) -> &[Leg<'a>] {
        &self.legs
    }

    /// The leg that new spans join.
    #[inline]
    pub fn last_leg(&self) -> Leg<'a> {
        self.legs[self.legs.len() - 1]
    }

    #[inline]
    pub fn leg(&self, span: &Span) -> Leg<'a> {
        self.legs[span.leg as usize]
    }

    /// The address of the span's local side.
    #[inline]
    pub fn local(&self, span: &Span) -> *mut u8 {
        self.leg(span).memory.start().wrapping_add(span.local)
    }

    /// The span's remote side: its region, and its bytes there.
    pub fn remote(&self, span: &Span) -> (u64, Range<u64>) {
        let region = self.leg(span).targets.entry(span.peer as usize).region;
        (region, span.remote..span.remote + span.len as u64)
    }

    pub fn peers(&self) -> &'a Arc<Peers> {
        self.legs[0].targets.peers()
    }
}

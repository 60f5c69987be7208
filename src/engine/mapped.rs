//! Reads of regions that are all mapped. Those have no round trip to start first, so they need no
//! finished plan, and ragged rows and tiny pieces do without one.

use std::ops::Range;
use std::ptr::with_exposed_provenance;

use super::Core;
use crate::counters::Table;
use crate::memory::Memory;
use crate::transport::copy::{Belt, Conveyor, Pattern, Run, prefetch};
use crate::transport::enclosure::Pair;
use crate::transport::{Direction, Leg, Piece, Plan, Targets, quarantine};

impl Core {
    /// Whether this process may copy from every one of `targets` without asking anybody.
    #[inline]
    pub(crate) fn maps(&self, targets: &Targets) -> bool {
        targets.is_all_mapped() && !self.is_child()
    }

    /// Adds pieces as [`Plan::extend`] does, and copies them at once if they are mapped.
    #[inline(always)]
    pub(crate) fn plan(
        &self,
        plan: &mut Plan<'_>,
        local: usize,
        positions: Range<usize>,
        piece: impl Fn(usize) -> Piece,
    ) -> usize {
        let leg = plan.last_leg();
        let is_plain_copy = plan.direction == Direction::Read
            && plan.spans().is_empty()
            && self.may_copy(leg.targets, leg.memory);
        if !is_plain_copy {
            return plan.extend(local, positions, piece, |_, _| ());
        }
        let (mut belt, start) = (Belt::EMPTY, leg.memory.start());
        let mut conveyor = Conveyor::new(&mut belt, leg.memory.len());
        let end = plan.extend(
            local,
            positions,
            piece,
            #[inline(always)]
            |span, region| {
                let run = Run {
                    from: with_exposed_provenance((region.address + span.remote) as usize),
                    to: start.wrapping_add(span.local),
                    len: span.len,
                };
                // SAFETY: as for the mapped spans in `transfer_on_host`.
                unsafe { conveyor.push(run) };
            },
        );
        conveyor.drain();
        plan.mark_moved();
        end
    }

    /// Reads and counts a pair at each of `places`: a peer, and an offset in its region. Gives the
    /// peers and the pairs.
    ///
    /// # Panics
    /// Unless it [`maps`](Self::maps) the targets, and each pair lies inside its region.
    #[inline(always)]
    pub(crate) fn read_pairs(
        &self,
        targets: &Targets,
        places: impl ExactSizeIterator<Item = (usize, u64)>,
    ) -> (Vec<u32>, Vec<Pair>) {
        const BYTES: u64 = size_of::<Pair>() as u64;
        assert!(self.maps(targets));
        let entries = targets.entries();
        let (mut peers, mut pairs) = (vec![0; places.len()], vec![[0; 2]; places.len()]);
        for (((peer, offset), noted), pair) in places.zip(&mut peers).zip(&mut pairs) {
            let region = &entries[peer];
            assert!(offset.saturating_add(BYTES) <= region.len);
            (*noted, pair[0]) = (peer as u32, region.address + offset);
            prefetch(with_exposed_provenance(pair[0] as usize));
        }
        // While they are on their way.
        let copied = |&peer: &u32| Copied {
            peer: peer as usize,
            from: 0,
            to: BYTES,
            pieces: 1,
            bytes: BYTES as usize,
        };
        self.count_mapped(targets, peers.iter().map(copied));
        for pair in &mut pairs {
            // SAFETY: it is the address of a pair inside a region that the targets keep mapped.
            *pair = unsafe { with_exposed_provenance::<Pair>(pair[0] as usize).read_unaligned() };
        }
        (peers, pairs)
    }

    /// Copies and counts `pieces`, one after another, into `memory`. Says whether it could.
    ///
    /// # Panics
    /// If one reaches outside the buffer or its region.
    #[inline(always)]
    pub(crate) fn read_pieces(
        &self,
        targets: &Targets,
        memory: &Memory,
        pieces: impl Iterator<Item = Piece> + Clone,
    ) -> bool {
        if !self.may_copy(targets, memory) {
            return false;
        }
        assert!(memory.is_writable());
        let (entries, mut belt, mut local) = (targets.entries(), Belt::EMPTY, 0);
        let (start, room) = (memory.start(), memory.len());
        let mut conveyor = Conveyor::new(&mut belt, room);
        for (peer, remote, len) in pieces.clone() {
            let region = &entries[peer];
            assert!(len <= room - local && remote.saturating_add(len as u64) <= region.len);
            let from = with_exposed_provenance((region.address + remote) as usize);
            let to = start.wrapping_add(local);
            // SAFETY: as for the mapped spans in `transfer_on_host`.
            unsafe { conveyor.push(Run { from, to, len }) };
            local += len;
        }
        conveyor.drain();
        let pieces = pieces.filter(|&(_, _, len)| len > 0);
        self.count_mapped(
            targets,
            pieces.map(|(peer, remote, len)| Copied {
                peer,
                from: remote,
                to: remote + len as u64,
                pieces: 1,
                bytes: len,
            }),
        );
        true
    }

    /// Copies and counts `pattern` from each of `rows`, a peer and an offset in its region, into
    /// the buffer from `local` on. Gives the offset after the last piece, if it could.
    ///
    /// # Panics
    /// If a piece reaches outside the buffer or its region.
    pub(crate) fn read_pattern(
        &self,
        Leg {
            targets, memory, ..
        }: Leg<'_>,
        local: usize,
        rows: &[(usize, u64)],
        pattern: Pattern<'_>,
    ) -> Option<usize> {
        if !self.may_copy(targets, memory) {
            return None;
        }
        let (entries, Pattern { offsets, len }) = (targets.entries(), pattern);
        let reach = offsets.iter().max()?.saturating_add(len) as u64;
        let row_bytes = offsets.len().checked_mul(len)?;
        let end = row_bytes.checked_mul(rows.len())?.checked_add(local)?;
        assert!(memory.is_writable() && end <= memory.len());
        let address = |&(peer, start): &(usize, u64)| {
            assert!(start.saturating_add(reach) <= entries[peer].len);
            with_exposed_provenance((entries[peer].address + start) as usize)
        };
        let addresses: Vec<_> = rows.iter().map(address).collect();
        // SAFETY: as for the mapped spans in `transfer_on_host`.
        unsafe { pattern.copy(&addresses, memory.start().wrapping_add(local)) };
        let is_gap = |pair: &&[usize]| pair[0] + len != pair[1];
        let pieces = 1 + offsets.windows(2).filter(is_gap).count();
        let (first, after_last) = (offsets[0], offsets[offsets.len() - 1] + len);
        let copied = |&(peer, start): &(usize, u64)| Copied {
            peer,
            from: start + first as u64,
            to: start + after_last as u64,
            pieces,
            bytes: row_bytes,
        };
        self.count_mapped(targets, rows.iter().map(copied));
        Some(end)
    }

    #[inline(always)]
    fn may_copy(&self, targets: &Targets, memory: &Memory) -> bool {
        self.maps(targets) && memory.device().is_none() && quarantine::is_empty()
    }

    /// As the spans of a plan would be counted, in which neighbours have merged.
    #[inline(always)]
    fn count_mapped(&self, targets: &Targets, copied: impl Iterator<Item = Copied>) {
        let mut sheet = self.counters.ledger().sheet();
        let (pieces, bytes) = sheet.peers(Table::Any, targets.entries().len());
        let mut sequel = (usize::MAX, 0);
        for row in copied {
            pieces[row.peer] += (row.pieces - usize::from((row.peer, row.from) == sequel)) as u64;
            bytes[row.peer] += row.bytes as u64;
            sequel = (row.peer, row.to);
        }
    }
}

/// What was copied of one row.
struct Copied {
    peer: usize,
    /// Where in the region its first piece begins, and its last one ends.
    from: u64,
    to: u64,
    pieces: usize,
    bytes: usize,
}

//! Which rank holds which rows, in each full copy of an array.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::rows::row_of;
use crate::transport::copy::prefetch;
use crate::{Error, Result};

/// Small groups get this many hints, so that nearly every hint names the owner outright.
const FEWEST_HINTS: usize = 256;
/// From this many ranks, the tables of a few arrays outgrow a core's own caches.
const MANY_RANKS: usize = 2048;

/// Where a row lies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Place {
    pub rank: usize,
    /// The row's position in that rank's shard.
    pub row: u64,
    /// How many rows the shard has from this one on.
    pub left: u64,
}

#[derive(Debug)]
pub(super) struct Layout {
    /// For each rank, the row after its last one. It starts afresh with each copy.
    ends: Box<[u64]>,
    width: usize,
    /// The copy that this rank reads.
    home: usize,
    /// For each `1 << shift` rows, the first rank of the home copy that can hold one.
    hints: Box<[u32]>,
    shift: u32,
    len: u64,
}

impl Layout {
    /// From each rank's number of rows, for a reader of copy `home`.
    pub fn new(mut rows: Vec<u64>, width: usize, home: usize) -> Result<Self> {
        if width == 0 || home >= rows.len().div_ceil(width) {
            return Err(Error::Value(format!(
                "{} ranks with width={width} have no copy {home}",
                rows.len()
            )));
        }
        let mut len = None;
        for (copy, counts) in rows.chunks_mut(width).enumerate() {
            let mut end = 0u64;
            for count in counts {
                end = (end.checked_add(*count))
                    .filter(|&end| i64::try_from(end).is_ok())
                    .ok_or_else(|| Error::Value("the shards have too many rows in all".into()))?;
                *count = end;
            }
            let first = *len.get_or_insert(end);
            if end != first {
                return Err(Error::Value(format!(
                    "with width={width}, each group of ranks must hold all rows, but the group \
                     of rank 0 has {first} and the group of rank {} has {end}",
                    copy * width
                )));
            }
        }
        let mut layout = Self {
            ends: rows.into(),
            width,
            home,
            hints: Box::default(),
            shift: 0,
            len: len.unwrap_or(0),
        };
        let ranks = layout.ranks(home);
        let wanted = ranks.len().max(FEWEST_HINTS) as u64;
        layout.shift = layout.len.div_ceil(wanted).next_power_of_two().ilog2();
        layout.hints = (0..(layout.len >> layout.shift) + 2)
            .map(|hint| owner(&layout.ends, ranks.clone(), hint << layout.shift) as u32)
            .collect();
        Ok(layout)
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// Every copy, beginning with the home copy.
    pub fn copies(&self) -> impl ExactSizeIterator<Item = usize> + use<> {
        let (home, count) = (self.home, self.ends.len().div_ceil(self.width));
        (0..count).map(move |step| (home + step) % count)
    }

    /// The rows that `rank` holds.
    pub fn rows_of(&self, rank: usize) -> Range<u64> {
        let is_first = rank.is_multiple_of(self.width);
        (if is_first { 0 } else { self.ends[rank - 1] })..self.ends[rank]
    }

    /// Where `row`, which must exist, lies in the home copy.
    #[inline(always)]
    pub fn find(&self, row: u64) -> Place {
        self.finder().find(row)
    }

    #[inline(always)]
    pub fn finder(&self) -> Finder<'_> {
        Finder {
            ends: &self.ends,
            hints: &self.hints,
            shift: self.shift,
            first_rank: self.home * self.width,
            len: self.len,
        }
    }

    /// Whether [`request`](Self::request) is worth its time.
    #[inline]
    pub fn is_large(&self) -> bool {
        self.width >= MANY_RANKS
    }

    /// Requests from memory what finding `indices` will need, with their owners' items of
    /// `by_rank`. Found one by one, each row would wait for three tables in turn.
    pub fn request<T>(&self, indices: &[i64], by_rank: &[T]) {
        let finder = self.finder();
        let hints = indices.iter().map(|&index| finder.hint(finder.row(index)));
        for hint in hints.clone() {
            prefetch(self.hints.as_ptr().wrapping_add(hint).cast());
        }
        for rank in hints.clone().map(|hint| self.hints[hint] as usize) {
            prefetch(self.ends.as_ptr().wrapping_add(rank).cast());
        }
        for (&index, hint) in indices.iter().zip(hints) {
            // Without a search, whose branches would hold up the requests after it.
            let (first, last) = (self.hints[hint] as usize, self.ends.len() - 1);
            let row = row_of(index, self.len);
            let passed = (first..first + 3).filter(|&rank| self.ends[rank.min(last)] <= row);
            prefetch(by_rank.as_ptr().wrapping_add(first + passed.count()).cast());
        }
    }

    /// Where `row`, which must exist, lies in `copy`.
    pub fn find_in(&self, copy: usize, row: u64) -> Place {
        let ranks = self.ranks(copy);
        place(&self.ends, ranks.start, owner(&self.ends, ranks, row), row)
    }

    fn ranks(&self, copy: usize) -> Range<usize> {
        copy * self.width..self.ends.len().min((copy + 1) * self.width)
    }
}

/// Finds rows in the home copy. A loop keeps it in registers, which it cannot do with a [`Layout`].
#[derive(Clone, Copy)]
pub(super) struct Finder<'a> {
    ends: &'a [u64],
    hints: &'a [u32],
    shift: u32,
    first_rank: usize,
    len: u64,
}

impl Finder<'_> {
    /// Where the [row](Self::row) of `index` lies.
    #[inline(always)]
    pub fn find_index(self, index: i64) -> Place {
        self.find(self.row(index))
    }

    /// `index` has been checked, so if it is out of range it has since been changed by another
    /// thread, and may give any row.
    #[inline(always)]
    pub fn row(self, index: i64) -> u64 {
        row_of(index, self.len).min(self.len - 1)
    }

    #[inline(always)]
    fn hint(self, row: u64) -> usize {
        (row >> self.shift) as usize
    }

    #[inline(always)]
    fn find(self, row: u64) -> Place {
        let hint = self.hint(row);
        let mut rank = self.hints[hint] as usize;
        if self.ends[rank] <= row {
            rank = owner(self.ends, rank + 1..self.hints[hint + 1] as usize, row);
        }
        place(self.ends, self.first_rank, rank, row)
    }
}

/// The first of `ranks` that ends after `row`, or else the next rank.
#[inline(never)]
fn owner(ends: &[u64], ranks: Range<usize>, row: u64) -> usize {
    ranks.start + ends[ranks].partition_point(|&end| end <= row)
}

/// Where `row` lies at `rank`, in the copy that begins with `first_rank`.
#[inline(always)]
fn place(ends: &[u64], first_rank: usize, rank: usize, row: u64) -> Place {
    // Without a branch, which random rows would defeat.
    let before = select_unpredictable(rank == first_rank, 0, ends[rank.saturating_sub(1)]);
    Place {
        rank,
        row: row - before,
        left: ends[rank] - row,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_found_among_uneven_and_empty_shards() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let shards = 0..random.usize(1..40);
            let rows: Vec<u64> = shards
                .map(|_| random.u64(0..3) * random.u64(0..50))
                .collect();
            let layout = Layout::new(rows.clone(), rows.len(), 0).unwrap();
            let places = rows.iter().enumerate().flat_map(|(rank, &count)| {
                let left = move |row| count - row;
                (0..count).map(move |row| (rank, row, left(row)))
            });
            for (global, (rank, row, left)) in places.enumerate() {
                assert_eq!(layout.find(global as u64), Place { rank, row, left });
            }
        }
    }

    #[test]
    fn each_copy_may_be_split_in_its_own_way() {
        let layout = Layout::new(vec![2, 3, 4, 1, 5], 2, 1).unwrap();
        assert_eq!(layout.find(3).rank, 2);
        let owners = layout.copies().map(|copy| layout.find_in(copy, 3).rank);
        assert_eq!(owners.collect::<Vec<_>>(), [2, 4, 1]);
        assert_eq!(layout.rows_of(3), 4..5);
    }

    #[test]
    fn a_copy_that_does_not_exist_is_refused() {
        for (width, home) in [(0, 0), (4, 1), (3, 2), (4, usize::MAX)] {
            assert!(Layout::new(vec![0; 4], width, home).is_err());
        }
    }

    #[test]
    fn copies_of_different_length_are_refused() {
        assert!(matches!(
            Layout::new(vec![2, 3, 4], 2, 0),
            Err(Error::Value(_))
        ));
    }
}

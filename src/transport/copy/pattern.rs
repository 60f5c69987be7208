//! Copies the same few bytes at many places of each row, such as one channel of an image.

use super::{Run, prefetch};

/// A row's pieces are requested this many rows ahead.
const AHEAD: usize = 2;

/// Pieces of one length, at offsets within a row.
#[derive(Clone, Copy)]
pub(crate) struct Pattern<'a> {
    pub offsets: &'a [usize],
    pub len: usize,
}

impl Pattern<'_> {
    /// The longest piece that costs less to copy than to plan.
    pub const LONGEST: usize = 32;

    /// Packs the pieces of each of `rows` one after another, from `to` on.
    ///
    /// # Safety
    /// Each piece must be host memory that may be read, apart from the room for all at `to`.
    pub unsafe fn copy(self, rows: &[*const u8], to: *mut u8) {
        let fixed = |len| Self { len, ..self };
        // SAFETY: the caller's promise. A constant length makes each piece one load and one store.
        unsafe {
            match self.len {
                1 => fixed(1).copy_each(rows, to),
                2 => fixed(2).copy_each(rows, to),
                4 => fixed(4).copy_each(rows, to),
                8 => fixed(8).copy_each(rows, to),
                _ => self.copy_each(rows, to),
            }
        }
    }

    /// # Safety
    /// As for [`copy`](Self::copy).
    #[inline(always)]
    unsafe fn copy_each(self, rows: &[*const u8], mut to: *mut u8) {
        for (at, &row) in rows.iter().enumerate() {
            let later = rows.get(at + AHEAD).unwrap_or(&row);
            for &offset in self.offsets {
                prefetch(later.wrapping_add(offset));
                let (from, len) = (row.wrapping_add(offset), self.len);
                // SAFETY: the caller's promise.
                unsafe { Run { from, to, len }.copy() };
                to = to.wrapping_add(len);
            }
        }
    }
}

//! Copies many runs of bytes, hiding the time that each waits for memory.

mod pattern;
#[cfg(target_arch = "x86_64")]
mod vectors;

use std::mem::MaybeUninit;

pub(crate) use pattern::Pattern;

const LINE: usize = 64;
/// A run's first line is requested this many runs ahead of the copy, which also finds its page.
const AHEAD: usize = 16;
/// Its first few lines are requested this many runs ahead. The hardware does better on the rest.
const NEAR: usize = 6;
const NEAR_LINES: usize = 4;
/// How many runs wait on a [`Conveyor`].
const BELT: usize = 128;

/// Where the vector loops change their ways. The tests use them on every processor.
#[cfg(any(test, target_arch = "x86_64"))]
mod sizes {
    /// Runs of this length are copied abreast.
    pub const WIDE: usize = 2 << 10;
    /// A run of this length makes all the lanes by itself.
    pub const LONG: usize = 32 << 10;
    /// Long runs of this size in all would only push everything else out of the caches.
    pub const BEYOND_CACHES: usize = 16 << 20;
}

/// Bytes to copy within this address space.
#[derive(Debug, Clone, Copy)]
pub struct Run {
    /// The first byte to read.
    pub from: *const u8,
    /// The first byte to write.
    pub to: *mut u8,
    /// How many.
    pub len: usize,
}

impl Run {
    /// # Safety
    /// As for one run of [`copy_runs`].
    #[inline(always)]
    unsafe fn copy(self) {
        // SAFETY: the caller's promise, and each length has both its ends.
        unsafe {
            match self.len {
                4..=8 => self.copy_ends::<4>(),
                9..=16 => self.copy_ends::<8>(),
                17..=32 => self.copy_ends::<16>(),
                33..=64 => self.copy_ends::<32>(),
                len => self.to.copy_from_nonoverlapping(self.from, len),
            }
        }
    }

    /// Copies its first and its last `BYTES`, which as a constant length need no call.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), and it must have so many.
    #[inline(always)]
    unsafe fn copy_ends<const BYTES: usize>(self) {
        for at in [0, self.len - BYTES] {
            // SAFETY: the caller's promise.
            unsafe { (self.to.add(at)).copy_from_nonoverlapping(self.from.add(at), BYTES) };
        }
    }
}

/// Copies each run. Where destinations overlap, the later run wins.
///
/// # Safety
/// Each run must be host memory that may be read at `from` and written at `to`, the two apart.
pub unsafe fn copy_runs(runs: &[Run]) {
    runs.iter().take(AHEAD).for_each(|run| prefetch(run.from));
    // SAFETY: the caller's promise.
    unsafe { copy_requested(runs, runs.iter().map(|run| run.len).sum()) }
}

/// For runs of which the first [`AHEAD`] have been requested, out of `total` bytes in all.
///
/// # Safety
/// As for [`copy_runs`].
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
#[inline(never)]
unsafe fn copy_requested(runs: &[Run], total: usize) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the caller's promise, and the processor has the instructions.
        return unsafe { vectors::copy_runs(runs, total) };
    }
    for (at, run) in runs.iter().enumerate() {
        request_after(runs, at);
        // SAFETY: the caller's promise.
        unsafe { run.copy() };
    }
}

/// Requests what is wanted after run `at`.
#[inline(always)]
fn request_after(runs: &[Run], at: usize) {
    if let Some(run) = runs.get(at + AHEAD) {
        prefetch(run.from);
    }
    if let Some(run) = runs.get(at + NEAR).filter(|run| run.len > LINE) {
        (1..NEAR_LINES).for_each(|line| prefetch(run.from.wrapping_add(line * LINE)));
    }
}

/// The runs on a [`Conveyor`]. They lie apart from it, so that it can live in registers.
pub struct Belt([MaybeUninit<Run>; BELT]);

impl Belt {
    /// Room, which costs nothing to make.
    pub const EMPTY: Self = Self([const { MaybeUninit::uninit() }; BELT]);
}

/// Copies runs that are worked out one by one, many at a time. The processor waits for several
/// runs at once only in a loop that does nothing else.
pub struct Conveyor<'a> {
    belt: &'a mut Belt,
    count: usize,
    total: usize,
}

impl<'a> Conveyor<'a> {
    /// For runs of about `total` bytes in all.
    #[inline(always)]
    pub fn new(belt: &'a mut Belt, total: usize) -> Self {
        Self {
            belt,
            count: 0,
            total,
        }
    }

    /// # Safety
    /// As for one run of [`copy_runs`], until the next [`drain`](Self::drain).
    #[inline(always)]
    pub unsafe fn push(&mut self, run: Run) {
        if self.count < AHEAD {
            prefetch(run.from);
        }
        self.belt.0[self.count % BELT].write(run);
        self.count += 1;
        if self.count == BELT {
            self.drain();
        }
    }

    /// Copies what is still waiting.
    #[inline(always)]
    pub fn drain(&mut self) {
        let waiting = &self.belt.0[..std::mem::take(&mut self.count)];
        // SAFETY: these have been written, and whoever pushed them vouches for them.
        unsafe {
            let runs = std::slice::from_raw_parts(waiting.as_ptr().cast(), waiting.len());
            copy_requested(runs, self.total);
        }
    }
}

/// Into the second-level cache, which can wait for several times more lines than the first.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly));
    }
}

#[cfg(test)]
mod tests {
    use super::sizes::{BEYOND_CACHES, LONG, WIDE};
    use super::*;

    #[test]
    fn runs_of_every_length_and_alignment_arrive_and_touch_nothing_else() {
        let mut random = fastrand::Rng::with_seed(4);
        let mut source = vec![0; 2 * LONG];
        random.fill(&mut source);
        let edges = [
            LINE,
            LINE + 1,
            WIDE - 1,
            WIDE,
            WIDE + LINE - 1,
            3 * WIDE + 5,
            LONG - 1,
            LONG,
            LONG + 77,
        ];
        for total in [0, BEYOND_CACHES] {
            let mut lens = edges.repeat(3);
            lens.extend(0..LINE);
            random.shuffle(&mut lens);
            lens.extend((0..BELT + 1).map(|_| random.usize(WIDE..2 * WIDE)));
            let mut copied = vec![0; lens.iter().map(|len| len + 1).sum()];
            let (mut wanted, start) = (Vec::new(), copied.as_mut_ptr());
            let runs = lens.into_iter().map(|len| {
                let (bytes, to) = (
                    &source[random.usize(..LINE)..][..len],
                    start.wrapping_add(wanted.len()),
                );
                wanted.extend_from_slice(bytes);
                wanted.push(0);
                let from = bytes.as_ptr();
                Run { from, to, len }
            });
            let mut belt = Belt::EMPTY;
            let mut conveyor = Conveyor::new(&mut belt, total);
            // SAFETY: each run lies inside the two vectors.
            runs.for_each(|run| unsafe { conveyor.push(run) });
            conveyor.drain();
            assert!(copied == wanted);
        }
    }

    #[test]
    fn the_last_of_several_runs_to_one_place_wins() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut source = vec![0; 2 * LONG];
        random.fill(&mut source);
        for longest in [LINE, WIDE, 2 * WIDE, 2 * LONG] {
            let (mut copied, mut wanted) = (vec![0; 3 * longest], vec![0; 3 * longest]);
            let start = copied.as_mut_ptr();
            // Each overlaps the one before it.
            let runs = (0..2 * AHEAD).map(|turn| {
                let len = random.usize(longest / 2..longest);
                let bytes = &source[random.usize(..=source.len() - len)..][..len];
                let place = turn * longest / AHEAD;
                wanted[place..][..len].copy_from_slice(bytes);
                let (from, to) = (bytes.as_ptr(), start.wrapping_add(place));
                Run { from, to, len }
            });
            // SAFETY: each run lies inside the two vectors.
            unsafe { copy_runs(&runs.collect::<Vec<_>>()) };
            assert!(copied == wanted);
        }
    }
}

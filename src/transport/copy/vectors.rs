//! Copies with AVX. On Zen 3, libc's `rep movsb` reads memory a third slower than these loops, and
//! five times slower if the destination lies just after the source in its page, as NumPy's do.

use std::arch::x86_64::{
    __m256i, _mm_sfence, _mm256_loadu_si256, _mm256_storeu_si256, _mm256_stream_si256,
};

use super::sizes::{BEYOND_CACHES, LONG, WIDE};
use super::{LINE, Run, request_after};

/// How many runs of at least [`WIDE`] bytes are copied abreast.
const LANES: usize = 4;

/// For runs out of `total` bytes in all.
///
/// # Safety
/// As for [`super::copy_runs`].
#[target_feature(enable = "avx")]
pub(super) unsafe fn copy_runs(runs: &[Run], total: usize) {
    let mut at = 0;
    while let Some(&run) = runs.get(at) {
        request_after(runs, at);
        // SAFETY: the caller's promise, and each way is given the lengths that it needs.
        unsafe {
            match run.len {
                LINE..WIDE => copy(run),
                ..LINE => run.copy(),
                LONG.. if total >= BEYOND_CACHES => copy_past_caches(run),
                LONG.. => copy_abreast(lanes_of(run)),
                _ => match runs[at..].first_chunk().filter(|lanes| are_lanes(lanes)) {
                    Some(&lanes) => {
                        (1..LANES).for_each(|lane| request_after(runs, at + lane));
                        copy_abreast(lanes);
                        at += LANES - 1;
                    }
                    None => copy(run),
                },
            }
        }
        at += 1;
    }
}

/// Whether they are of a like size, and the order in which they are copied makes no difference.
fn are_lanes(runs: &[Run; LANES]) -> bool {
    runs.windows(2).all(|pair| {
        (WIDE..LONG).contains(&pair[1].len) && pair[0].to.wrapping_add(pair[0].len) <= pair[1].to
    })
}

fn lanes_of(run: Run) -> [Run; LANES] {
    let share = run.len / LANES / LINE * LINE;
    std::array::from_fn(|lane| match after(run, lane * share) {
        rest if lane + 1 == LANES => rest,
        rest => Run { len: share, ..rest },
    })
}

/// `run` without its first `count` bytes.
fn after(run: Run, count: usize) -> Run {
    Run {
        from: run.from.wrapping_add(count),
        to: run.to.wrapping_add(count),
        len: run.len - count,
    }
}

/// # Safety
/// As for one run of [`copy_runs`], of at least a line.
#[inline]
#[target_feature(enable = "avx")]
unsafe fn copy(run: Run) {
    let (mut at, last) = (0, run.len - LINE);
    // SAFETY: every line lies inside the run.
    unsafe {
        while at < last {
            copy_line::<false>(run, at);
            at += LINE;
        }
        copy_line::<false>(run, last);
    }
}

/// Copies a line of each run in turn, so that the hardware prefetches all of them at once.
///
/// # Safety
/// As for [`copy`], and no two destinations may overlap.
#[inline(never)]
#[target_feature(enable = "avx")]
unsafe fn copy_abreast(runs: [Run; LANES]) {
    let shortest = runs.iter().fold(usize::MAX, |len, run| len.min(run.len));
    let common = (shortest - LINE) / LINE * LINE;
    // SAFETY: every line lies inside its run, and at least one is left of each.
    unsafe {
        for at in (0..common).step_by(LINE) {
            for run in runs {
                copy_line::<false>(run, at);
            }
        }
        for run in runs {
            copy(after(run, common));
        }
    }
}

/// Writes whole lines straight to memory, which spares reading them first.
///
/// # Safety
/// As for [`copy`].
#[inline(never)]
#[target_feature(enable = "avx")]
unsafe fn copy_past_caches(run: Run) {
    let (head, last) = (run.to.addr().wrapping_neg() % LINE, run.len - LINE);
    // SAFETY: every line lies inside the run, and those that are streamed are aligned. The fence
    // orders them before anything else touches the bytes.
    unsafe {
        copy_line::<false>(run, 0);
        for at in (head..last).step_by(LINE) {
            copy_line::<true>(run, at);
        }
        _mm_sfence();
        copy_line::<false>(run, last);
    }
}

/// # Safety
/// `run` must have a line from `at` on, whose destination is aligned if `PAST_CACHES`.
#[inline]
#[target_feature(enable = "avx")]
unsafe fn copy_line<const PAST_CACHES: bool>(run: Run, at: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let from = run.from.add(at).cast::<__m256i>();
        let to = run.to.add(at).cast::<__m256i>();
        let halves = [_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1))];
        for (at, half) in halves.into_iter().enumerate() {
            match PAST_CACHES {
                true => _mm256_stream_si256(to.add(at), half),
                false => _mm256_storeu_si256(to.add(at), half),
            }
        }
    }
}

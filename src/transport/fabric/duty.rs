//! Whether callers poll so much of the time that our thread would only get in their way.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

/// The longest that peers wait for a caller who was expected back.
pub(super) const ABSENCE: Duration = Duration::from_micros(200);
/// A caller is expected back after so many short pauses.
const HABIT: u8 = 8;
/// How many of those a long pause undoes, so that a few calls in each step make no habit.
const LAPSE: u8 = HABIT;

pub(super) struct Duty {
    /// When polling last began or ended.
    since: Instant,
    /// The longest pause that is short beside the polling before it.
    short: Duration,
    short_pauses: u8,
}

impl Duty {
    pub fn new(now: Instant) -> Self {
        Self {
            since: now,
            short: Duration::ZERO,
            short_pauses: 0,
        }
    }

    pub fn begin(&mut self, now: Instant) {
        self.short_pauses = match now - self.since < self.short {
            true => (self.short_pauses + 1).min(HABIT + LAPSE),
            false => self.short_pauses.saturating_sub(LAPSE),
        };
        self.since = now;
    }

    /// Says whether polling is expected to begin again at once.
    pub fn end(&mut self, now: Instant) -> bool {
        self.short = ((now - self.since) / 2).min(ABSENCE);
        self.since = now;
        self.short_pauses >= HABIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For calls of `polling` µs, each after one of `pauses`: whether the next is expected.
    fn expected(polling: u64, pauses: &[u64]) -> Vec<bool> {
        let mut now = Instant::now();
        let mut duty = Duty::new(now);
        let call = |&pause: &u64| {
            now += Duration::from_micros(pause);
            duty.begin(now);
            now += Duration::from_micros(polling);
            duty.end(now)
        };
        pauses.iter().map(call).collect()
    }

    #[test]
    fn a_tight_loop_is_expected_back_despite_one_long_pause_but_not_two() {
        let mut pauses = vec![2; 300];
        pauses.extend([5000, 5000]);
        let found = expected(30, &pauses);
        assert!(!found[0] && found[20..=300].iter().all(|&it| it) && !found[301]);
    }

    #[test]
    fn a_loop_that_computes_between_its_reads_is_never_expected_back() {
        for (polling, step) in [
            (30, &[20][..]),
            (5000, &[300]),
            (30, &[5000, 2, 2, 2, 2, 2]),
        ] {
            assert!(!expected(polling, &step.repeat(50)).contains(&true));
        }
    }
}

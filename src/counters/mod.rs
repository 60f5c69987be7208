//! What a store counts as it runs. A call pays for one uncontended swap and two additions a row.

#[cfg(test)]
mod overhead;
mod sheet;
mod stats;
mod summary;
mod ticket;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
pub(crate) use sheet::{ArrayKey, Kind, Sheet, Table, Timed};
use spin::mutex::{SpinMutex, SpinMutexGuard};
pub use stats::{ArrayStats, Calls, Latency, Stats, Traffic};
pub(crate) use ticket::Ticket;

use crate::process::PerProcess;
use crate::trace::{self, Load, Recorder};

/// As many threads can count at one moment. Only sheets that are used take memory.
const SHEETS: usize = 4;
/// Reading the clock would slow a quick call, so after the first few only one in so many is timed.
/// A prime, so that a loop over several arrays has each of them timed.
const QUICK_CALLS_PER_TIMING: u64 = 31;
const QUICK_CALLS_ALL_TIMED: u64 = 4 * QUICK_CALLS_PER_TIMING;

/// One store's counters. A forked child starts its own from zero.
#[derive(Default)]
pub(crate) struct Counters {
    ledger: PerProcess<Arc<Ledger>>,
    setting: OnceLock<(Ranks, Option<trace::Plan>)>,
    arrays: Mutex<HashMap<Arc<str>, usize>>,
}

/// Which of the peers is this process, and which are on its node, in ascending order.
#[derive(Clone, Default)]
pub(crate) struct Ranks {
    pub own: Option<usize>,
    pub near: Vec<usize>,
}

/// What one process has counted.
#[derive(Default)]
pub(crate) struct Ledger {
    sheets: [SpinMutex<Sheet>; SHEETS],
    /// Threads may overwrite each other's count, which only shifts the next timing.
    quick_calls: AtomicU64,
    staged_bytes: AtomicU64,
    staging_reason: OnceLock<String>,
    /// None in a child. Its rows pass through its parent, which counts them at its NICs.
    nics: OnceLock<Vec<Arc<NicCounters>>>,
    ranks: OnceLock<Ranks>,
    begun: OnceLock<()>,
    /// Reads in the background that nobody has waited for yet, if they are traced.
    reads_ahead: AtomicU32,
}

/// What this process has sent one NIC to fetch or deliver.
#[derive(Default)]
pub(crate) struct NicCounters {
    name: String,
    pieces: AtomicU64,
    bytes: AtomicU64,
    registration_hits: AtomicU64,
    registration_misses: AtomicU64,
}

/// A call that is being timed, and how many calls it stands for.
#[derive(Clone, Copy)]
pub(crate) struct Stopwatch {
    started: Instant,
    weight: u64,
}

impl Counters {
    pub fn new(nics: Vec<Arc<NicCounters>>) -> Self {
        let counters = Self::default();
        counters.ledger.get().nics.get_or_init(|| nics);
        counters
    }

    /// Says whose counters these are, and starts the trace if there is a `plan`.
    pub fn begin(&self, ranks: Ranks, plan: Option<trace::Plan>) {
        self.setting.get_or_init(|| (ranks, plan));
        self.begun_ledger();
    }

    #[inline]
    fn is_traced(&self) -> bool {
        matches!(self.setting.get(), Some((_, Some(_))))
    }

    pub fn finish_trace(&self) {
        Recorder::finish(self.ledger.get());
    }

    /// Under what the array of this name is counted, even if it is removed and added again.
    pub fn array(&self, name: &str) -> ArrayKey {
        let mut arrays = self.arrays.lock();
        let (name, next) = (Arc::<str>::from(name), arrays.len());
        let index = *arrays.entry(name.clone()).or_insert(next);
        ArrayKey { index, name }
    }

    /// This process's ledger.
    #[inline]
    pub fn ledger(&self) -> &Arc<Ledger> {
        match self.ledger.is_inherited() {
            false => self.ledger.get(),
            true => self.begun_ledger(),
        }
    }

    /// A child's ledger begins with its first call.
    #[inline(never)]
    fn begun_ledger(&self) -> &Arc<Ledger> {
        let ledger = self.ledger.get();
        if let Some((ranks, plan)) = self.setting.get() {
            ledger.begun.get_or_init(|| {
                ledger.ranks.get_or_init(|| ranks.clone());
                if let Some(plan) = plan {
                    Recorder::start(plan, ledger, self.ledger.is_inherited());
                }
            });
        }
        ledger
    }

    /// Counts GPU memory that was copied through the host on its way to or from a peer.
    pub fn staged(&self, bytes: usize) {
        self.ledger().staged_bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub fn explain_staging(&self, why: &str) {
        self.ledger().staging_reason.get_or_init(|| why.to_owned());
    }

    pub fn stats(&self) -> Stats {
        let ledger = self.ledger();
        ledger.stats(&ledger.total())
    }
}

/// Always, except in the measurement of what counting costs.
#[inline]
pub(crate) fn is_on() -> bool {
    #[cfg(test)]
    return !overhead::IS_OFF.load(Relaxed);
    #[cfg(not(test))]
    true
}

impl Ledger {
    fn stats(&self, total: &Sheet) -> Stats {
        let mut stats = total.stats(self.ranks.get().unwrap_or(&Ranks::default()));
        stats.staged_bytes = self.staged_bytes.load(Relaxed);
        for nic in self.nics.get().into_iter().flatten() {
            *stats.nics.entry(nic.name.clone()).or_default() += Traffic {
                pieces: nic.pieces.load(Relaxed),
                bytes: nic.bytes.load(Relaxed),
            };
            stats.registration_hits += nic.registration_hits.load(Relaxed);
            stats.registration_misses += nic.registration_misses.load(Relaxed);
        }
        stats
    }

    /// Grows with every call and every wait.
    pub fn calls(&self) -> u64 {
        let mut calls = 0;
        self.each_sheet(|sheet| calls += sheet.calls());
        calls
    }

    /// Starts timing a call, unless it `is_quick` and it is not its turn.
    #[inline]
    pub fn stopwatch(&self, is_quick: bool) -> Option<Stopwatch> {
        if !is_quick {
            return Some(Stopwatch::start(1));
        }
        let count = self.quick_calls.load(Relaxed) + 1;
        if count < QUICK_CALLS_ALL_TIMED + QUICK_CALLS_PER_TIMING {
            self.quick_calls.store(count, Relaxed);
            return (count <= QUICK_CALLS_ALL_TIMED).then(|| Stopwatch::start(1));
        }
        self.quick_calls.store(QUICK_CALLS_ALL_TIMED, Relaxed);
        Some(Stopwatch::start(QUICK_CALLS_PER_TIMING))
    }

    /// A sheet that no other thread is writing on. Never hold it across a wait.
    #[inline]
    pub fn sheet(&self) -> SpinMutexGuard<'_, Sheet> {
        loop {
            if let Some(sheet) = self.sheets.iter().find_map(SpinMutex::try_lock) {
                return sheet;
            }
            std::thread::yield_now();
        }
    }

    /// Runs `wait`, and counts the time that it takes.
    pub fn time<T>(&self, kind: Kind, wait: impl FnOnce() -> T) -> T {
        let stopwatch = Stopwatch::start(1);
        let outcome = wait();
        let timed = stopwatch.stop(kind);
        self.sheet().time(&timed, Load::default());
        outcome
    }

    pub fn each_sheet(&self, mut visit: impl FnMut(&mut Sheet)) {
        for sheet in &self.sheets {
            loop {
                match sheet.try_lock() {
                    Some(mut sheet) => break visit(&mut sheet),
                    None => std::thread::yield_now(),
                }
            }
        }
    }

    fn total(&self) -> Sheet {
        let mut total = Sheet::default();
        self.each_sheet(|sheet| total.absorb(sheet));
        total
    }
}

impl Stopwatch {
    fn start(weight: u64) -> Self {
        let started = Instant::now();
        Self { started, weight }
    }

    pub fn stop(self, kind: Kind) -> Timed {
        let took = self.started.elapsed();
        Timed {
            kind,
            started: self.started,
            nanos: took.as_secs() * 1_000_000_000 + u64::from(took.subsec_nanos()),
            weight: self.weight,
        }
    }
}

impl NicCounters {
    pub fn new(name: &str) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            ..Self::default()
        })
    }

    /// Counts `pieces` that have been posted, with `bytes` in all.
    #[inline]
    pub fn carried(&self, pieces: usize, bytes: usize) {
        if is_on() && pieces > 0 {
            self.pieces.fetch_add(pieces as u64, Relaxed);
            self.bytes.fetch_add(bytes as u64, Relaxed);
        }
    }

    /// Counts a caller's buffer that was `known` to the NIC, or else had to be registered.
    pub fn registered(&self, known: bool) {
        match known {
            true => self.registration_hits.fetch_add(1, Relaxed),
            false => self.registration_misses.fetch_add(1, Relaxed),
        };
    }
}

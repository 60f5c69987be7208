//! Follows a read in the background, to count how long its consumer waits for it.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Counters, Kind, Ledger, Stopwatch};
use crate::process::Birthplace;
use crate::trace::Load;

pub(crate) struct Ticket {
    ledger: Arc<Ledger>,
    is_traced: bool,
    /// Whether it is among the ledger's reads ahead.
    is_ahead: AtomicBool,
    birthplace: Birthplace,
}

/// A wait, which is counted when this is dropped.
pub(crate) struct Waiting<'a>(&'a Ticket, Stopwatch);

impl Ticket {
    #[inline]
    pub fn new(counters: &Counters) -> Self {
        let ledger = counters.ledger().clone();
        let is_traced = counters.is_traced();
        if is_traced {
            ledger.reads_ahead.fetch_add(1, Relaxed);
        }
        Self {
            ledger,
            is_traced,
            is_ahead: AtomicBool::new(is_traced),
            birthplace: Birthplace::here(),
        }
    }

    /// Nothing in a forked child, which must leave its parent's sheets alone.
    pub fn wait(&self) -> Option<Waiting<'_>> {
        (!self.birthplace.is_forked()).then(|| Waiting(self, Stopwatch::start(1)))
    }

    /// A wait of no length, which only a trace shows.
    #[inline]
    pub fn find_ready(&self) {
        if self.is_traced {
            drop(self.wait());
        }
    }

    /// How many reads were ahead, with this one, the first time that it is called.
    fn redeem(&self) -> u32 {
        match self.is_ahead.swap(false, Relaxed) {
            true => self.ledger.reads_ahead.fetch_sub(1, Relaxed),
            false => 0,
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.redeem();
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let Self(ticket, stopwatch) = self;
        let (timed, ahead) = (stopwatch.stop(Kind::Wait), ticket.redeem());
        let mut sheet = ticket.ledger.sheet();
        sheet.time(&timed, Load::default());
        if let Some(journal) = &mut sheet.journal {
            journal.activity.most_ahead = journal.activity.most_ahead.max(ahead);
        }
    }
}

//! Who polls the rails. A caller that waits for a transfer does, because waking a thread costs
//! more than most transfers. When none does, our thread sleeps on the completion queues.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::event::epoll::EventFlags;

use super::duty::{ABSENCE, Duty};
use super::rail::Rail;
use crate::Result;
use crate::error::Doing;
use crate::process::random_token;
use crate::transport::poller::{Alarm, Poller};
use crate::transport::quarantine;

/// The thread polls on for this long after serving, since requests come in runs.
const LINGER: Duration = Duration::from_micros(50);
/// Providers can miss a wake-up, so the thread never sleeps longer.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// The longest sleep where the provider has nothing to sleep on.
pub(super) const LONGEST_BLIND_SLEEP: Duration = Duration::from_millis(5);
const NAP: Duration = Duration::from_millis(1);
/// cxi has 48 bits of tag.
const TAG_MASK: u64 = (1 << 48) - 1;

pub(super) struct Progress {
    pub rails: Vec<Arc<Rail>>,
    poller: Poller,
    /// Calls the thread when a caller who was expected back stays away.
    alarm: Alarm,
    drivers: Mutex<Drivers>,
    sleepers: AtomicUsize,
    bed: Mutex<()>,
    completed: Condvar,
    next_tag: AtomicU64,
    stopped: AtomicBool,
    is_software: bool,
}

/// The callers who are polling.
struct Drivers {
    count: usize,
    /// Whether the completion queues wake our thread.
    is_watched: bool,
    duty: Duty,
}

impl Progress {
    pub fn new(rails: Vec<Arc<Rail>>) -> Result<Self> {
        let poller = Poller::new()?;
        for queue in rails.iter().filter_map(|rail| rail.endpoint().wait_fd()) {
            poller
                .add(queue, 0, EventFlags::IN)
                .doing("watch a completion queue")?;
        }
        Ok(Self {
            is_software: !rails[0].registers_buffers(),
            rails,
            alarm: Alarm::new(&poller, 0)?,
            poller,
            drivers: Mutex::new(Drivers {
                count: 0,
                is_watched: true,
                duty: Duty::new(Instant::now()),
            }),
            sleepers: AtomicUsize::new(0),
            bed: Mutex::new(()),
            completed: Condvar::new(),
            next_tag: AtomicU64::new(random_token()?),
            stopped: AtomicBool::new(false),
        })
    }

    /// Whether nothing moves unless somebody polls.
    pub fn is_software(&self) -> bool {
        self.is_software
    }

    /// Whether there is nothing to sleep on, as with cxi before libfabric 2.1.
    pub fn is_blind(&self) -> bool {
        (self.rails.iter()).any(|rail| rail.endpoint().wait_fd().is_none())
    }

    /// A tag that no other reply has, and that a stranger cannot guess.
    pub fn new_tag(&self) -> u64 {
        self.next_tag.fetch_add(1, Ordering::Relaxed) & TAG_MASK
    }

    pub fn wake(&self) {
        self.poller.wake();
    }

    pub fn stop(&self) {
        self.stopped.store(true, Ordering::SeqCst);
        self.wake();
    }

    /// Polls each rail once, and counts what has ended.
    #[inline]
    pub fn poll(&self) -> Result<usize> {
        let mut count = 0;
        for rail in &self.rails {
            count += rail.poll()?;
        }
        if count > 0 && self.sleepers.load(Ordering::SeqCst) > 0 {
            let _bed = self.bed.lock();
            self.completed.notify_all();
        }
        Ok(count)
    }

    /// Sleeps until somebody else sees a completion, unless there `is_news` already.
    pub fn sleep(&self, longest: Duration, is_news: impl FnOnce() -> bool) {
        let mut bed = self.bed.lock();
        self.sleepers.fetch_add(1, Ordering::SeqCst);
        if !is_news() {
            self.completed.wait_for(&mut bed, longest);
        }
        self.sleepers.fetch_sub(1, Ordering::SeqCst);
    }

    /// Makes the caller a poller until the result is dropped.
    pub fn drive(&self) -> Driver<'_> {
        let mut drivers = self.drivers.lock();
        drivers.count += 1;
        if drivers.count == 1 && self.is_software {
            drivers.duty.begin(Instant::now());
            match drivers.is_watched {
                // Every packet would wake the thread, only to fight for the provider's lock.
                true => self.watch_queues(&mut drivers, false),
                false => self.alarm.set(Duration::ZERO),
            }
        }
        Driver {
            progress: self,
            is_done: false,
        }
    }

    /// Makes our thread the poller, unless a caller is.
    fn take_over(&self) -> bool {
        let mut drivers = self.drivers.lock();
        if drivers.count == 0 && !drivers.is_watched {
            self.watch_queues(&mut drivers, true);
        }
        drivers.count == 0
    }

    fn watch_queues(&self, drivers: &mut Drivers, is_watched: bool) {
        drivers.is_watched = is_watched;
        let mut events = EventFlags::empty();
        events.set(EventFlags::IN, is_watched);
        for queue in self
            .rails
            .iter()
            .filter_map(|rail| rail.endpoint().wait_fd())
        {
            self.poller.change(queue, 0, events);
        }
    }

    fn may_sleep(&self) -> bool {
        self.rails.iter().all(|rail| rail.endpoint().may_sleep())
    }

    fn next_chore(&self) -> Option<Duration> {
        self.rails.iter().filter_map(|rail| rail.next_chore()).min()
    }

    /// The thread's whole life.
    pub fn run(&self) {
        let is_blind = self.is_blind();
        let mut last_work = Instant::now();
        while !self.stopped.load(Ordering::SeqCst) {
            if !self.take_over() {
                match self.is_software {
                    true => drop(self.poller.wait(Some(LONGEST_SLEEP))),
                    // Nobody tells us when a caller is done: that would cost it a system call.
                    false => std::thread::sleep(NAP),
                }
                continue;
            }
            match self.poll() {
                Ok(0) => {}
                Ok(_) => last_work = Instant::now(),
                Err(error) => {
                    tracing::error!("{error}");
                    std::thread::sleep(LONGEST_SLEEP);
                }
            }
            let idle = last_work.elapsed();
            if idle < LINGER || !self.may_sleep() {
                std::thread::yield_now();
                continue;
            }
            quarantine::sweep();
            let longest = if is_blind {
                (idle / 4).min(LONGEST_BLIND_SLEEP)
            } else {
                LONGEST_SLEEP
            };
            self.poller.wait(Some(
                self.next_chore().map_or(longest, |soon| soon.min(longest)),
            ));
        }
    }
}

pub(super) struct Driver<'a> {
    progress: &'a Progress,
    is_done: bool,
}

impl Driver<'_> {
    /// For a caller whose transfer has ended, and who may well begin another.
    pub fn finish(mut self) {
        self.is_done = true;
    }
}

impl Drop for Driver<'_> {
    fn drop(&mut self) {
        let progress = self.progress;
        let mut drivers = progress.drivers.lock();
        drivers.count -= 1;
        if drivers.count > 0 || !progress.is_software {
            return;
        }
        if drivers.duty.end(Instant::now()) && self.is_done {
            return progress.alarm.set(ABSENCE);
        }
        let may_sleep = progress.may_sleep();
        progress.watch_queues(&mut drivers, true);
        if !may_sleep || progress.next_chore().is_some() {
            progress.wake();
        }
    }
}

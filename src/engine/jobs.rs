//! Transfers that run in the background, on threads that exist only while there is work.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::counters::Ticket;
use crate::process::{self, Birthplace, Patience};
use crate::{Deadline, Error, Result};

/// Enough to keep a NIC busy while another batch waits for a stream or a slow peer.
const MOST_WORKERS: usize = 4;
const IDLE_LIFE: Duration = Duration::from_secs(5);
/// Waking a worker costs its caller as much as a small read. So while reads ahead come faster than
/// this, a worker looks for the next by itself.
const BRISK: Duration = Duration::from_millis(2);
/// How often it looks within the time that the last one took to come. It gives up after twice that.
const LOOKS: u32 = 4;

/// When the outcome of background work is wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Due {
    /// As soon as can be.
    Soon,
    /// After a step of a loop that reads ahead.
    Later,
}

enum Stage<T> {
    Queued,
    Running,
    Ended(Result<T>),
}

struct Task<T, Work: ?Sized> {
    birthplace: Birthplace,
    stage: Mutex<Stage<T>>,
    ended: Condvar,
    /// Called once, by whoever finds the task queued.
    work: Mutex<Work>,
}

trait Run: Send + Sync {
    /// Does the work, unless somebody else has begun it.
    fn run(&self);
}

impl<T: Send, Work: FnMut() -> Result<T> + Send + ?Sized> Run for Task<T, Work> {
    fn run(&self) {
        let mut stage = self.stage.lock();
        match std::mem::replace(&mut *stage, Stage::Running) {
            Stage::Queued => {
                let outcome = MutexGuard::unlocked(&mut stage, || {
                    catch_unwind(AssertUnwindSafe(|| self.work.lock()()))
                        .unwrap_or_else(|_| Err(Error::System("a transfer panicked".into())))
                });
                *stage = Stage::Ended(outcome);
                drop(stage);
                self.ended.notify_all();
            }
            other => *stage = other,
        }
    }
}

/// A transfer in the background. It runs to its end, holding its buffers, even if this is dropped.
#[must_use]
pub struct Job<T> {
    task: Arc<Task<T, dyn FnMut() -> Result<T> + Send>>,
    /// Counts the time that is spent waiting for it.
    pub(crate) ticket: Option<Ticket>,
}

impl<T: Clone + Send> Job<T> {
    /// Whether it has ended, well or not.
    pub fn is_done(&self) -> bool {
        matches!(self.stage().as_deref(), Some(Stage::Ended(_)))
    }

    /// How it ended, if it has. That counts as a wait of no length.
    #[inline]
    fn outcome(&self) -> Option<Result<T>> {
        let outcome = match &*self.stage()? {
            Stage::Ended(outcome) => outcome.clone(),
            _ => return None,
        };
        self.ticket.iter().for_each(Ticket::find_ready);
        Some(outcome)
    }

    #[inline]
    fn stage(&self) -> Option<MutexGuard<'_, Stage<T>>> {
        match self.task.birthplace.is_forked() {
            // A child may have inherited the lock, held.
            true => self.task.stage.try_lock(),
            false => Some(self.task.stage.lock()),
        }
    }

    /// How it ended, or `None` if it is still running after `timeout`. Fails on an interrupt,
    /// which leaves it running too.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<Result<T>>> {
        if let Some(outcome) = self.outcome() {
            return Ok(Some(outcome));
        }
        (self.task.birthplace).refuse_forked("wait for its parent's transfer")?;
        let _waiting = self.ticket.as_ref().map(Ticket::wait);
        let deadline = Deadline::after(timeout.unwrap_or(Duration::MAX));
        loop {
            let sleep = deadline.next_sleep()?;
            let mut stage = self.task.stage.lock();
            match (&*stage, sleep) {
                (Stage::Ended(outcome), _) => return Ok(Some(outcome.clone())),
                (_, None) => return Ok(None),
                // Quicker than waiting for a worker to wake.
                (Stage::Queued, _) if timeout.is_none() => {
                    MutexGuard::unlocked(&mut stage, || self.task.run());
                    if matches!(*stage, Stage::Ended(Err(Error::Interrupted))) {
                        let why = "the transfer was interrupted".to_owned();
                        *stage = Stage::Ended(Err(Error::System(why)));
                        return Err(Error::Interrupted);
                    }
                }
                (_, Some(sleep)) => _ = self.task.ended.wait_for(&mut stage, sleep),
            }
        }
    }
}

impl<T> Drop for Job<T> {
    /// The outcome may hold buffers, and the queue holds a task that its waiter ran until a
    /// worker is free to look at it.
    fn drop(&mut self) {
        if self.task.birthplace.is_forked() {
            return;
        }
        let mut stage = self.task.stage.lock();
        if matches!(*stage, Stage::Ended(_)) {
            let _outcome = std::mem::replace(&mut *stage, Stage::Running);
            // First, because a buffer's owner may run any code.
            drop(stage);
        }
    }
}

/// How soon after one task the next comes. Workers take turns, so none can tell by itself.
struct Pace {
    last_end: Instant,
    last_pause: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            last_end: Instant::now(),
            last_pause: BRISK,
        }
    }
}

impl Pace {
    fn note_start(&mut self) {
        // A backlog says nothing of the pace, so the estimate only halves.
        self.last_pause = (self.last_end.elapsed()).max(self.last_pause.min(BRISK) / 2);
    }

    /// How long to sleep before looking again, if the next task is expected soon.
    fn nap(&self) -> Option<Duration> {
        let is_due = self.last_pause < BRISK && self.last_end.elapsed() < 2 * self.last_pause;
        is_due.then(|| self.last_pause / LOOKS)
    }
}

#[derive(Default)]
struct Queue {
    tasks: VecDeque<Arc<dyn Run>>,
    workers: usize,
    idle: usize,
    /// Whether one of the idle will look again shortly.
    has_napper: bool,
    pace: Pace,
    /// Whether the newest task is [`Due::Later`].
    reads_ahead: bool,
    closed: bool,
}

#[derive(Default)]
pub(super) struct Workers {
    queue: Mutex<Queue>,
    work: Condvar,
}

impl Workers {
    /// Queues `work`, or does it `at_once` without touching the queue or its lock.
    pub fn spawn<T: Send + 'static>(
        self: &Arc<Self>,
        at_once: bool,
        due: Due,
        work: impl FnMut() -> Result<T> + Send + 'static,
    ) -> Result<Job<T>> {
        let task = Arc::new(Task {
            birthplace: Birthplace::here(),
            stage: Mutex::new(Stage::Queued),
            ended: Condvar::new(),
            work: Mutex::new(work),
        });
        if at_once {
            task.run();
        } else {
            let mut queue = self.queue.lock();
            if queue.idle <= queue.tasks.len() && queue.workers < MOST_WORKERS {
                let workers = self.clone();
                process::spawn("nearwire-worker", move || workers.serve())?;
                queue.workers += 1;
            }
            queue.tasks.push_back(task.clone());
            queue.reads_ahead = due == Due::Later;
            let will_be_found = queue.reads_ahead && queue.has_napper && queue.tasks.len() == 1;
            drop(queue);
            if !will_be_found {
                self.work.notify_one();
            }
        }
        Ok(Job { task, ticket: None })
    }

    /// Lets the workers end as soon as the queue is empty.
    pub fn close(&self) {
        self.queue.lock().closed = true;
        self.work.notify_all();
    }

    fn serve(&self) {
        let mut patience = Patience::of_this_thread();
        let mut queue = self.queue.lock();
        let mut idle_since = Instant::now();
        loop {
            if let Some(task) = queue.tasks.pop_front() {
                queue.pace.note_start();
                // The call that was meant for the next task may have woken the napper for this one.
                if !queue.tasks.is_empty() {
                    self.work.notify_one();
                }
                let reads_ahead = queue.reads_ahead;
                MutexGuard::unlocked(&mut queue, || {
                    task.run();
                    drop(task);
                    // Pushing the loop aside to read ahead of it would hide nothing.
                    patience.set(reads_ahead);
                });
                idle_since = Instant::now();
                queue.pace.last_end = idle_since;
            } else if queue.closed || idle_since.elapsed() >= IDLE_LIFE {
                queue.workers -= 1;
                return;
            } else {
                let nap = (queue.pace.nap()).filter(|_| queue.reads_ahead && !queue.has_napper);
                queue.idle += 1;
                queue.has_napper |= nap.is_some();
                self.work.wait_for(&mut queue, nap.unwrap_or(IDLE_LIFE));
                queue.has_napper &= nap.is_none();
                queue.idle -= 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_does_not_wait_behind_one_that_a_napper_takes() {
        let workers = Arc::new(Workers::default());
        let spawn = |due, mut work: Box<dyn FnMut() + Send>| {
            (workers.spawn(false, due, move || {
                work();
                Ok(())
            }))
            .unwrap()
        };
        let ends = |job: Job<()>| job.wait(Some(IDLE_LIFE / 2)).unwrap().is_some();
        for _ in 0..30 {
            for _ in 0..8 {
                assert!(ends(spawn(Due::Later, Box::new(|| ()))));
                std::thread::sleep(BRISK / 4);
            }
            // Of two workers that end together, one naps, and the other waits behind it.
            let both = Arc::new(std::sync::Barrier::new(2));
            let meet = |both: Arc<std::sync::Barrier>| {
                spawn(Due::Later, Box::new(move || _ = both.wait()))
            };
            assert!([meet(both.clone()), meet(both)].into_iter().all(ends));
            let (_release, held) = std::sync::mpsc::channel::<()>();
            let _long = spawn(Due::Later, Box::new(move || _ = held.recv()));
            assert!(ends(spawn(Due::Soon, Box::new(|| ()))));
        }
    }

    #[test]
    fn a_job_stays_done_while_a_worker_looks_at_it() {
        let job = (Arc::new(Workers::default()).spawn(true, Due::Soon, || Ok(()))).unwrap();
        let looking = job.task.stage.lock();
        std::thread::scope(|scope| {
            let asking = scope.spawn(|| job.is_done());
            std::thread::sleep(Duration::from_millis(20));
            drop(looking);
            assert!(asking.join().unwrap());
        });
    }
}

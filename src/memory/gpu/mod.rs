//! One GPU's copies: the streams that run them, and what each keeps until it has ended.

mod blocks;
mod order;
mod shelf;

use std::sync::{Arc, Weak};
use std::time::Duration;

pub(crate) use blocks::{Piece, Stretch};
use nearwire_gpu::{Copier, Device, Event, Place, Run, Stream};
pub use order::Order;
use parking_lot::Mutex;
pub(super) use shelf::{allocate, note_stream};

use super::Memory;
use crate::{Deadline, Error, Result};

/// Whatever keeps the two ends of a copy in place.
pub(crate) type Held = Box<dyn Send>;

/// The limit for a copy that belongs to no store, and waits for nothing but its GPU.
const STALL: Duration = Duration::from_secs(60);

static IN_USE: Mutex<Vec<Weak<Gpu>>> = Mutex::new(Vec::new());

/// Shared by the stores and engines that use a GPU. What it has pinned goes with the last of them.
pub(crate) struct Gpu {
    device: Device,
    copier: Copier,
    idle_streams: Mutex<Vec<Stream>>,
    idle_blocks: Mutex<Vec<Memory>>,
    /// Copies that were given up. They may yet overwrite a buffer, so no other starts before they end.
    late: Mutex<Vec<(Event, Held)>>,
}

impl Gpu {
    pub fn of(device: Device) -> Result<Arc<Self>> {
        // First, because it refuses a forked child, which may find the lock held.
        let copier = Copier::new(device)?;
        let mut in_use = IN_USE.lock();
        in_use.retain(|gpu| gpu.strong_count() > 0);
        let mut living = in_use.iter().filter_map(Weak::upgrade);
        if let Some(gpu) = living.find(|gpu| gpu.device == device) {
            return Ok(gpu);
        }
        let gpu = Arc::new(Self {
            device,
            copier,
            idle_streams: Mutex::default(),
            idle_blocks: Mutex::default(),
            late: Mutex::default(),
        });
        in_use.push(Arc::downgrade(&gpu));
        Ok(gpu)
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// Loads the gather kernel, which may wait for the whole GPU, so that no batch has to.
    /// An error says why batches do without it.
    pub fn prepare_kernel(&self) -> Result<()> {
        Ok(self.copier.prepare_kernel()?)
    }

    /// Queues `runs` on `stream`. The event comes also if queueing failed part of the way.
    ///
    /// # Safety
    /// As for [`Copier::copy`]. Without an event, the memory must stay for ever.
    pub unsafe fn queue(
        &self,
        stream: &Stream,
        (from, to): (Place, Place),
        runs: &[Run],
    ) -> (Option<Event>, Result<()>) {
        // SAFETY: the caller's promise.
        match unsafe { self.copier.copy(stream, from, to, runs) } {
            Ok(copying) => (Some(copying.done), Ok(())),
            Err(error) => (stream.record().ok(), Err(error.into())),
        }
    }

    /// Starts `runs` on a stream of our own, and allows them `limit` to end.
    ///
    /// # Safety
    /// As for [`Copier::copy`], with `held` keeping the memory of both ends.
    pub unsafe fn start(
        self: &Arc<Self>,
        places: (Place, Place),
        runs: &[Run],
        held: Held,
        limit: Duration,
    ) -> Result<Copying> {
        self.outwait_late_copies(limit)?;
        let idle = self.idle_streams.lock().pop();
        let stream = idle.map_or_else(|| Stream::new(self.device), Ok)?;
        // SAFETY: the caller's promise; `held` stays until the event is done, or else for ever.
        let (done, queued) = unsafe { self.queue(&stream, places, runs) };
        let Some(done) = done else {
            std::mem::forget(held);
            return Err(queued.expect_err("a copy that was queued has an event"));
        };
        Ok(Copying {
            gpu: self.clone(),
            running: Some((stream, done, held)),
            queued,
            limit,
        })
    }

    /// Fails while a copy that was given up is still running after `limit`.
    pub fn outwait_late_copies(&self, limit: Duration) -> Result<()> {
        loop {
            let Some(event) = self.late.lock().first().map(|(event, _)| event.clone()) else {
                return Ok(());
            };
            self.wait(&event, limit)?;
            let is_done = |(event, _): &mut (Event, Held)| matches!(event.is_done(), Ok(true));
            let ended: Vec<_> = self.late.lock().extract_if(.., is_done).collect();
            // After the lock: a buffer's owner may run any code.
            drop(ended);
        }
    }

    /// Deaf to Ctrl-C, since the waiting thread may be serving a peer.
    fn wait(&self, event: &Event, limit: Duration) -> Result<()> {
        match event.wait(limit)? {
            true => Ok(()),
            false => Err(Error::Timeout {
                rank: None,
                message: format!(
                    "{} has not finished a copy within {limit:.1?}; look for a hung kernel",
                    self.device
                ),
            }),
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        for (event, held) in self.late.get_mut().drain(..) {
            event.release_when_done(held);
        }
    }
}

/// A copy under way. Dropping it waits too, so that an error elsewhere leaves its buffers free.
pub(crate) struct Copying {
    gpu: Arc<Gpu>,
    running: Option<(Stream, Event, Held)>,
    /// A failure is told at the end, since the runs before it are under way all the same.
    queued: Result<()>,
    limit: Duration,
}

impl Copying {
    /// What tells of its end, until it has been finished.
    pub fn event(&self) -> Option<Event> {
        self.running.as_ref().map(|(_, done, _)| done.clone())
    }

    pub fn finish(&mut self) -> Result<()> {
        let Some((stream, done, held)) = self.running.take() else {
            return Ok(());
        };
        let outcome = self.gpu.wait(&done, self.limit);
        match outcome {
            Ok(()) => self.gpu.idle_streams.lock().push(stream),
            Err(_) => self.gpu.late.lock().push((done, held)),
        }
        self.queued.clone().and(outcome)
    }
}

impl Drop for Copying {
    fn drop(&mut self) {
        _ = self.finish();
    }
}

/// Fills `target` from `source`, of which at least one is on `device`. Host memory is touched only
/// by this thread, and not kept.
pub(super) fn copy_whole(device: Device, target: &Memory, source: &Memory) -> Result<()> {
    let gpu = Gpu::of(device)?;
    for memory in [target, source] {
        memory.wait_for_order(&Deadline::after(Duration::MAX))?;
    }
    let run = Run {
        source: source.start.expose_provenance(),
        destination: target.start.expose_provenance(),
        len: target.len,
    };
    match (source.device, target.device) {
        (Some(from), Some(to)) => {
            let held = Box::new((target.clone(), source.clone()));
            // SAFETY: the two have this length, lie apart, and are held.
            unsafe { gpu.start((Place::Gpu(from), Place::Gpu(to)), &[run], held, STALL) }?.finish()
        }
        (from, _) => {
            let on_gpu = if from.is_some() { source } else { target };
            // SAFETY: as above.
            unsafe { gpu.copy_pageable(from.is_none(), &[run], on_gpu, STALL) }
        }
    }
}

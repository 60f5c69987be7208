//! Between nodes: libfabric. Rows are read one-sidedly where the NIC does that, and asked of their
//! owner where RMA would be software anyway.

mod asking;
mod buffer;
pub(crate) mod choice;
mod duty;
mod fault;
mod flight;
mod gpu;
mod held;
mod one_sided;
mod operation;
mod outbox;
mod progress;
mod rail;
mod reach;
mod registrations;
mod serving;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use progress::Progress;
use rail::Rail;
pub(crate) use reach::Reach;
pub use registrations::registered_by_this_thread;

use super::request::Request;
use super::{Exposure, Peers, RailCard, Service};
use crate::counters::NicCounters;
use crate::memory::Memory;
use crate::settings::Settings;
use crate::{Device, Result, process};

/// One endpoint on each chosen NIC of one provider, and the thread that serves them.
pub(crate) struct Fabric {
    progress: Arc<Progress>,
    thread: Mutex<Option<JoinHandle<()>>>,
    one_sided: bool,
    max_message: usize,
    expects_gpus: bool,
    /// The rails nearest to each GPU that has been used.
    gpu_rails: Mutex<HashMap<Device, gpu::Rails>>,
    turn: AtomicUsize,
    reason: String,
}

impl Fabric {
    pub fn open(
        choice: choice::Choice,
        service: &Arc<Service>,
        settings: &Settings,
    ) -> Result<Self> {
        let rails = choice
            .offers
            .iter()
            .enumerate()
            .map(|(index, offer)| Rail::open(index, offer, service, settings.timeout));
        let progress = Arc::new(Progress::new(rails.collect::<Result<_>>()?)?);
        let serving = progress.clone();
        let thread = process::spawn("nearwire-fabric", move || serving.run())?;
        Ok(Self {
            one_sided: settings.one_sided.unwrap_or(!progress.is_software()),
            max_message: settings.max_message,
            progress,
            expects_gpus: choice.expects_gpus,
            gpu_rails: Mutex::default(),
            turn: AtomicUsize::new(0),
            thread: Mutex::new(Some(thread)),
            reason: choice.reason,
        })
    }

    fn rails(&self) -> &[Arc<Rail>] {
        &self.progress.rails
    }

    /// Rails take turns across transfers too, so that small ones spread as well.
    #[inline]
    fn next_rail(&self) -> usize {
        match self.rails().len() {
            1 => 0,
            count => self.turn.fetch_add(1, Ordering::Relaxed) % count,
        }
    }

    pub fn provider(&self) -> &str {
        &self.rails()[0].offer().provider
    }

    pub fn nics(&self) -> Vec<String> {
        self.rails()
            .iter()
            .map(|rail| rail.offer().domain.clone())
            .collect()
    }

    pub fn counters(&self) -> Vec<Arc<NicCounters>> {
        self.rails()
            .iter()
            .map(|rail| rail.counters.clone())
            .collect()
    }

    /// Why these NICs.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    pub fn cards(&self) -> Vec<RailCard<'_>> {
        let cards = self.rails().iter().map(|rail| RailCard {
            name: rail.endpoint().name(),
            ip: rail.offer().ip,
        });
        cards.collect()
    }

    /// Registers anchored or GPU memory with the NICs, ahead of transfers.
    pub fn register(&self, memory: &Memory) -> Result<()> {
        if let Some(device) = memory.device() {
            // What they refuse is staged, and the first transfer says why.
            let _ = device.while_current(|| self.admit(memory, device))?;
            return Ok(());
        }
        (self.rails().iter()).try_for_each(|rail| rail.register(memory).map(drop))
    }

    pub fn registers_buffers(&self) -> bool {
        self.rails()[0].registers_buffers()
    }

    /// Lets peers' NICs reach the region, unless they do better to ask for it.
    pub fn expose(&self, exposure: &mut Exposure) -> Result<()> {
        let memory = exposure.memory().clone();
        if !self.one_sided || memory.is_empty() {
            return Ok(());
        }
        let access = exposure.access();
        for rail in self.rails() {
            // SAFETY: the exposure drops its registrations before its memory, which peers may use.
            exposure.add(unsafe {
                rail.endpoint()
                    .register(memory.start(), memory.len(), access, None)
            }?);
        }
        Ok(())
    }

    /// Sends a letter without waiting, on every link that is left: a link may die in silence.
    /// A failure is reported to the mailbox.
    pub fn post(&self, peers: &Arc<Peers>, rank: usize, letter: &Request<'_>) {
        for rail in self
            .rails()
            .iter()
            .filter(|rail| !peers.reach.is_dead(rank, rail.index))
        {
            let sent = peers
                .reach
                .get(peers, rank, rail.index, rail)
                .and_then(|(address, _)| {
                    let mut buffer = rail.lease()?;
                    buffer.message.set_request(letter);
                    rail.send(outbox::Parcel::request(buffer, address, peers, rank));
                    Ok(())
                });
            if let Err(error) = sent {
                rail.report_broken(peers, rank, error.to_string());
            }
        }
        self.progress.wake();
    }

    /// Whether everything that was sent has left.
    pub fn is_flushed(&self) -> bool {
        self.rails().iter().all(|rail| rail.is_flushed())
    }

    pub fn stop(&self) {
        self.progress.stop();
        process::join(self.thread.lock().take());
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        self.stop();
    }
}

//! The engine: serves regions, finds the best route to each peer's, and carries out plans.

mod counting;
mod device;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod guests;
mod jobs;
pub(crate) mod kin;
mod mapped;
mod path;
mod relay;
mod standalone;
mod transfer;

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(crate) use guests::{GuestCards, is_far};
pub use jobs::{Due, Job};
use nearwire_gpu::Device;
use nearwire_topology::{CpuSet, Placement};
pub use path::{Method, Path, Paths};
pub(crate) use relay::{Errand, Piece};
pub use standalone::{RawEngine, RawRegion, Span};

use crate::counters::Counters;
use crate::memory::{Memory, Segment};
use crate::process::{self, Birthplace};
use crate::settings::Settings;
use crate::sys::mpi::Communicator;
use crate::trace::NicSurvey;
use crate::transport::fabric::Fabric;
use crate::transport::fabric::choice::{Choice, Menu, Scope};
use crate::transport::letters::Mailbox;
use crate::transport::request::Request;
use crate::transport::{Card, Exposure, Near, Peers, Service, Targets, local, quarantine};
use crate::{Deadline, Error, Result, Transport};

/// How long a closing process waits for its last messages to leave.
const FLUSH: Duration = Duration::from_secs(1);
const LINGER: Duration = Duration::from_millis(100);

/// One process's transports, for one store or one engine.
pub(crate) struct Core {
    settings: Settings,
    identity: u64,
    node: u64,
    host: String,
    birthplace: Birthplace,
    pub kin: kin::Kin,
    service: Arc<Service>,
    local: local::Server,
    fabric: Option<Fabric>,
    /// Only serves, for readers whom `fabric` does not reach.
    guest_fabric: OnceLock<Fabric>,
    /// Under the `mpi` transport, which takes the fabric's place.
    communicator: Option<Arc<Communicator>>,
    /// Why there is no fabric.
    without_fabric: String,
    workers: Arc<jobs::Workers>,
    pub counters: Arc<Counters>,
    survey: NicSurvey,
}

impl Core {
    /// Opens the local transport, and a fabric on the NICs of `choice`.
    pub fn open(settings: Settings, choice: Option<Choice>) -> Result<Self> {
        let (identity, service) = (process::random_token()?, Service::new(&settings)?);
        let survey = choice.as_ref().map(|choice| choice.survey.clone());
        let fabric = choice
            .map(|choice| Fabric::open(choice, &service, &settings))
            .transpose()?;
        let nics = fabric.as_ref().map_or_else(Vec::new, Fabric::counters);
        Ok(Self {
            counters: Arc::new(Counters::new(nics)),
            survey: survey.unwrap_or_default(),
            identity,
            node: process::node_identity()?,
            host: process::host_name(),
            birthplace: Birthplace::here(),
            kin: kin::Kin::new()?,
            local: local::Server::start(identity, service.clone())?,
            guest_fabric: OnceLock::new(),
            fabric,
            communicator: None,
            without_fabric: "the local transport was chosen".to_owned(),
            workers: Arc::default(),
            service,
            settings,
        })
    }

    /// Opens an engine that knows nothing of its peers yet. Without libfabric it serves its node.
    fn open_alone(settings: Settings) -> Result<Arc<Self>> {
        let choose = || {
            let menu = Menu::read(&settings, Scope::Unknown)?;
            let provider = menu.providers().into_iter().next().unwrap_or("tcp".into());
            menu.choose(&provider, &[own_placement(&settings)?], 0)
        };
        let (choice, missing) = match settings.transport {
            Transport::Local => (None, None),
            Transport::Mpi => {
                return Err(Error::Value(
                    "an engine has no group, so it cannot use mpi".into(),
                ));
            }
            _ => match choose() {
                Err(Error::Unavailable(why)) if settings.transport == Transport::Auto => {
                    (None, Some(why))
                }
                choice => (Some(choice?), None),
            },
        };
        let may_do_without = settings.transport == Transport::Auto && choice.is_some();
        let (mut core, missing) = match Self::open(settings.clone(), choice) {
            Err(Error::Unavailable(why)) if may_do_without => {
                (Self::open(settings, None)?, Some(why))
            }
            core => (core?, missing),
        };
        core.without_fabric = missing.unwrap_or(core.without_fabric);
        Ok(Arc::new(core))
    }

    /// Reaches through MPI, because of `why`, whatever the local transport does not.
    pub fn over_mpi(mut self, communicator: Arc<Communicator>, why: String) -> Self {
        (self.communicator, self.without_fabric) = (Some(communicator), why);
        self
    }

    pub fn communicator(&self) -> Option<&Arc<Communicator>> {
        self.communicator.as_ref()
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn timeout(&self) -> Duration {
        self.settings.timeout
    }

    pub fn register_ahead(&self, memory: &Memory) -> Result<()> {
        (self.fabric.iter()).try_for_each(|fabric| fabric.register(memory))
    }

    pub fn registers_buffers(&self) -> bool {
        self.fabric.as_ref().is_some_and(Fabric::registers_buffers)
    }

    pub fn card(&self) -> Card<'_> {
        Card {
            identity: self.identity,
            secret: self.service.secret,
            node: self.node,
            user: rustix::process::geteuid().as_raw(),
            host: &self.host,
            provider: self.fabric.as_ref().map_or("", Fabric::provider),
            rails: self.fabric.as_ref().map_or_else(Vec::new, Fabric::cards),
        }
    }

    /// The peers with these cards. If they are `ranked`, `own_index` may say which of them we are.
    pub fn meet<'a>(
        &self,
        cards: impl Iterator<Item = &'a [u8]>,
        ranked: bool,
        own_index: Option<usize>,
    ) -> Result<Arc<Peers>> {
        let own = self.card();
        let judge = |card: &Card<'_>| {
            let may_be_local =
                matches!(self.settings.transport, Transport::Auto | Transport::Local);
            let is_near = may_be_local && card.node == self.node;
            if is_near || self.communicator.is_some() {
                return Ok(is_near);
            }
            let why = match (own.provider, card.provider) {
                ("", _) => format!("this process has no fabric ({})", self.without_fabric),
                (_, "") => "it has no fabric".to_owned(),
                (ours, theirs) if ours == theirs => return Ok(false),
                (ours, theirs) => format!("it uses provider {theirs}, and this process {ours}"),
            };
            Err(Error::Unavailable(format!(
                "cannot reach the peer on {}: {why}",
                card.host
            )))
        };
        Peers::new(cards, (ranked, own_index), own.rails.len(), judge).map(Arc::new)
    }

    /// Serves the caller's own memory.
    pub fn expose(&self, memory: Memory, writable: bool) -> Result<Exposure> {
        if let Some(device) = memory.device() {
            return self.expose_gpu(memory, device, writable);
        }
        self.register(self.service.expose(memory, writable, None)?)
    }

    /// Serves new memory, full of zeros, that neighbours can map.
    pub fn expose_zeros(&self, len: usize, device: Option<Device>) -> Result<Exposure> {
        if let Some(device) = device {
            return self.expose(Memory::for_sharing(len, device, true)?, true);
        }
        if len == 0 {
            return self.expose(Memory::allocate(len, None)?, true);
        }
        let Segment { file, memory } = Segment::new(len)?;
        self.register(self.service.expose(memory, true, Some(file))?)
    }

    pub fn expose_copy(&self, source: &Memory) -> Result<Exposure> {
        source.wait_for_order(&Deadline::after(self.timeout()))?;
        let exposure = match source.device() {
            Some(device) => self.expose(Memory::for_sharing(source.len(), device, false)?, true),
            None => self.expose_zeros(source.len(), None),
        }?;
        exposure.memory().copy_from(source)?;
        Ok(exposure)
    }

    fn register(&self, mut exposure: Exposure) -> Result<Exposure> {
        if let Some(fabric) = &self.fabric {
            fabric.expose(&mut exposure)?;
        }
        Ok(exposure)
    }

    /// Opens the shortest route to each of `wanted` that is on this node.
    pub fn connect(&self, targets: &mut Targets, wanted: Range<usize>) -> Result<()> {
        let peers = targets.peers().clone();
        if self.communicator.is_some() {
            targets.use_window();
        }
        for peer in (wanted.start..wanted.end.min(peers.len())).filter(|&peer| peers.is_near(peer))
        {
            let entry = targets.entry(peer);
            if entry.len == 0 {
                targets.skip_empty(peer);
                continue;
            }
            // A process cannot map its own GPU memory, as an engine that reads itself would.
            let is_own_gpu = entry.on_device && self.service.region(entry.region).is_some();
            let near = match is_own_gpu || peers.own_index() == Some(peer) {
                true => self.service.region(entry.region).map(Near::Own),
                false if self.kin.spawner().is_some() => self.open_for_worker(targets, peer)?,
                false => local::open(targets, peer, &Deadline::after(self.timeout()))?,
            };
            if let Some(Near::Own(own)) = &near {
                // A copy would go by the entry, and that may come from any descriptor.
                let (len, on_device) = (own.memory.len() as u64, own.memory.device().is_some());
                if (entry.len, entry.on_device, entry.writable) != (len, on_device, own.writable) {
                    return Err(peers.refused(peer));
                }
                let is_registered = self.registers_buffers() || self.communicator.is_some();
                targets.share_with_children(own, is_registered)?;
            }
            if let Some(near) = near {
                targets.shorten(peer, near);
            }
        }
        Ok(())
    }

    /// Runs `work` in the background, where that can be done.
    pub fn spawn<T: Send + 'static>(
        &self,
        due: Due,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Job<T>> {
        let mut work = Some(work);
        self.spawn_in_place(due, move || work.take().expect("it is called once")())
    }

    /// As [`spawn`](Self::spawn), but what `work` holds stays until the job is dropped. A thread
    /// allocates much faster what it has freed itself.
    #[inline]
    pub fn spawn_in_place<T: Send + 'static>(
        &self,
        due: Due,
        work: impl FnMut() -> Result<T> + Send + 'static,
    ) -> Result<Job<T>> {
        self.workers.spawn(!self.has_workers(), due, work)
    }

    /// Whether anything can run in the background.
    pub fn has_workers(&self) -> bool {
        // Below MPI_THREAD_MULTIPLE, our thread could meet the application inside MPI.
        !self.birthplace.is_forked() && self.communicator().is_none_or(|mpi| mpi.allows_threads())
    }

    /// Hands control messages, those that came early too, to `mailbox`.
    pub fn deliver_to(&self, mailbox: std::sync::Weak<dyn Mailbox>) {
        self.service.letters.deliver_to(mailbox);
    }

    /// Sends a piece of a control message without waiting.
    pub fn post(&self, peers: &Arc<Peers>, rank: usize, letter: &Request<'_>) {
        match self.fabric_to(peers, rank) {
            Some(fabric) => fabric.post(peers, rank, letter),
            None => self.local.post(peers, rank, letter),
        }
    }

    fn notify(&self, peers: &Arc<Peers>, peer: usize, bytes: &[u8]) -> Result<()> {
        match self.ask(peers, peer, bytes, &Deadline::after(self.timeout()))? {
            true => Ok(()),
            false => Err(peers.refused_notification(peer)),
        }
    }

    fn fabric_to(&self, peers: &Peers, peer: usize) -> Option<&Fabric> {
        self.fabric.as_ref().filter(|_| !peers.is_near(peer))
    }

    /// Notes that peers may go from now on, so that a link which ends is no news.
    pub fn note_leaving(&self) {
        self.service.has_left.store(true, Ordering::Relaxed);
    }

    pub fn is_leaving(&self) -> bool {
        self.service.has_left.load(Ordering::Relaxed)
    }

    pub fn is_serving(&self) -> bool {
        self.service.check_open().is_ok()
    }

    /// Serves on for a moment, so that peers read our last words: hanging up can swallow them.
    pub fn linger(&self) {
        if self.fabric.is_some() {
            std::thread::sleep(LINGER);
        }
    }

    /// Lets the last messages leave, and stops serving.
    pub fn shut_down(&self) {
        let deadline = Deadline::after(FLUSH.min(self.timeout()));
        let fabrics = || self.fabric.iter().chain(self.guest_fabric.get());
        let is_flushed = || self.local.is_flushed() && fabrics().all(Fabric::is_flushed);
        while !is_flushed() && !deadline.passed() {
            std::thread::sleep(Duration::from_micros(200));
        }
        self.service.close();
        self.workers.close();
        self.local.stop();
        fabrics().for_each(Fabric::stop);
        self.service.gpus.close();
        quarantine::sweep();
        self.counters.finish_trace();
    }
}

/// Where this process runs.
pub(crate) fn own_placement(settings: &Settings) -> Result<Placement> {
    let cpus = CpuSet::of_this_process().map_err(|error| Error::System(error.to_string()))?;
    Ok(Placement {
        cpus,
        gpu: device::own_gpu(settings)?,
    })
}

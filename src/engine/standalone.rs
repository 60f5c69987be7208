//! The engine without a store: registered regions, and descriptors that lead to them.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Core, Job, Path};
use crate::memory::Memory;
use crate::private_files::checksum;
use crate::process::Birthplace;
use crate::settings::{Options, Settings};
use crate::transport::{Direction, Exposed, Exposure, Peers, Plan, Targets};
use crate::{Deadline, Error, Result, Transport, limits, wire};

/// How many remote regions are remembered. One that is forgotten is only looked up again.
const REMEMBERED_REGIONS: usize = 4096;
const DESCRIPTOR_MARK: [u8; 4] = *b"nwde";

/// What moves between a local and a remote region, counted in items of the local one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    /// The offset in the local region.
    pub local: usize,
    /// The offset in the remote region.
    pub remote: usize,
    /// How much moves.
    pub len: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Descriptor<'a> {
    mark: [u8; 4],
    pub card: &'a [u8],
    pub region: Exposed,
}

impl<'a> Descriptor<'a> {
    pub fn encode(card: &'a [u8], region: Exposed) -> Vec<u8> {
        let mark = DESCRIPTOR_MARK;
        with_checksum(&wire::encode(&Self { mark, card, region }))
    }

    pub fn decode(bytes: &'a [u8]) -> Result<Self> {
        let foreign = || Error::Value("these bytes are not a descriptor".into());
        let (record, sum) = bytes.split_last_chunk().ok_or_else(foreign)?;
        let descriptor: Self = wire::decode(record, "the descriptor")?;
        if descriptor.mark != DESCRIPTOR_MARK {
            return Err(foreign());
        }
        if *sum != checksum(record).to_le_bytes() {
            return Err(Error::Value("the descriptor is damaged".into()));
        }
        Ok(descriptor)
    }
}

/// Descriptors travel by the user's own means, and a changed address would give other bytes.
pub(super) fn with_checksum(record: &[u8]) -> Vec<u8> {
    [record, &checksum(record).to_le_bytes()].concat()
}

/// Moves bytes between registered regions of any processes. Clones share it.
#[derive(Clone)]
pub struct RawEngine(Arc<Shared>);

struct Shared {
    birthplace: Birthplace,
    open: Mutex<Option<Open>>,
}

struct Open {
    core: Arc<Core>,
    card: Vec<u8>,
    regions: HashMap<u64, Exposure>,
    /// By card.
    peers: HashMap<Vec<u8>, Arc<Peers>>,
    /// By descriptor.
    targets: HashMap<Vec<u8>, Arc<Targets>>,
}

/// Memory that peers can reach until this is dropped.
pub struct RawRegion {
    engine: RawEngine,
    identity: u64,
    memory: Memory,
    descriptor: Vec<u8>,
}

impl RawEngine {
    /// Opens an engine. Naming a provider sends all traffic through it, even within a node.
    pub fn open(options: Options) -> Result<Self> {
        let mut settings = Settings::resolve(options)?;
        if settings.transport == Transport::Auto && settings.provider.is_some() {
            settings.transport = Transport::Fabric;
        }
        let core = Core::open_alone(settings)?;
        Ok(Self(Arc::new(Shared {
            birthplace: Birthplace::here(),
            open: Mutex::new(Some(Open {
                card: wire::encode(&core.card()),
                core,
                regions: HashMap::new(),
                peers: HashMap::new(),
                targets: HashMap::new(),
            })),
        })))
    }

    /// Lets holders of the region's descriptor read `memory`, and write it too if `writable`.
    pub fn register(&self, memory: Memory, writable: bool) -> Result<RawRegion> {
        if writable && !memory.is_writable() {
            return Err(Error::Value(
                "a read-only buffer cannot be registered as writable".into(),
            ));
        }
        let timeout = self.with_open(|open| Ok(open.core.timeout()))?;
        memory.wait_for_order(&Deadline::after(timeout))?;
        let memory = memory.after(None).self_anchored();
        self.with_open(|open| {
            let exposure = open.core.expose(memory.clone(), writable)?;
            let region = exposure.exposed().clone();
            let identity = region.region;
            open.regions.insert(identity, exposure);
            Ok(RawRegion {
                engine: self.clone(),
                identity,
                memory,
                descriptor: Descriptor::encode(&open.card, region),
            })
        })
    }

    /// Starts reading `spans` of the remote region into `local`.
    pub fn read(&self, local: Memory, descriptor: &[u8], spans: Vec<Span>) -> Result<Job<()>> {
        if !local.is_writable() {
            return Err(Error::Value("the local region is read-only".into()));
        }
        self.start(Direction::Read, local, descriptor, spans, None)
    }

    /// Starts writing `spans` of `local` to the remote region. Once they are visible there,
    /// `notify` is given to the remote engine's [`next_notification`](Self::next_notification).
    pub fn write(
        &self,
        local: Memory,
        descriptor: &[u8],
        spans: Vec<Span>,
        notify: Option<Vec<u8>>,
    ) -> Result<Job<()>> {
        if notify
            .as_ref()
            .is_some_and(|bytes| bytes.len() > limits::NOTIFICATION_BYTES)
        {
            return Err(Error::Value(format!(
                "notify is longer than the limit of {} bytes",
                limits::NOTIFICATION_BYTES
            )));
        }
        self.start(Direction::Write, local, descriptor, spans, notify)
    }

    /// The oldest notification, waiting up to `timeout` or else the engine's own.
    pub fn next_notification(&self, timeout: Option<Duration>) -> Result<Vec<u8>> {
        let core = self.with_open(|open| Ok(open.core.clone()))?;
        let deadline = Deadline::after(timeout.unwrap_or(core.timeout()));
        let notification = core.service.next_notification(&deadline)?;
        core.see_writes_to_gpus().map(|()| notification)
    }

    /// How bytes travel to the region of `descriptor`, and why.
    pub fn path_to(&self, descriptor: &[u8]) -> Result<Path> {
        let (core, targets) = self.resolve(descriptor)?;
        Ok(core.path(&targets, 0))
    }

    /// Withdraws every region and stops serving. Closing twice is harmless.
    pub fn close(&self) {
        self.0.close();
    }

    fn start(
        &self,
        direction: Direction,
        local: Memory,
        descriptor: &[u8],
        spans: Vec<Span>,
        notify: Option<Vec<u8>>,
    ) -> Result<Job<()>> {
        let (core, targets) = self.resolve(descriptor)?;
        if direction == Direction::Write && !targets.is_writable(0) {
            return Err(Error::Value(
                "the remote region was not registered as writable".into(),
            ));
        }
        for (index, span) in spans.iter().enumerate() {
            let sides = [
                ("local", span.local, local.len()),
                ("remote", span.remote, targets.len_of(0) as usize),
            ];
            for (side, offset, size) in sides {
                if offset.checked_add(span.len).is_none_or(|end| end > size) {
                    return Err(Error::Index(format!(
                        "span {index} is out of range: {} bytes at offset {offset} of the {side} \
                         region, which has {size}",
                        span.len
                    )));
                }
            }
        }
        targets.refuse_overlap(
            core.identity,
            &local,
            spans.iter().map(|span| (span.local, span.remote, span.len)),
        )?;
        core.clone().spawn(super::Due::Soon, move || {
            let mut plan = Plan::new(direction);
            plan.begin(&targets, &local);
            for span in spans {
                plan.push(0, span.remote as u64, span.local, span.len);
            }
            core.transfer(&plan)?;
            notify.map_or(Ok(()), |bytes| core.notify(targets.peers(), 0, &bytes))
        })
    }

    fn resolve(&self, bytes: &[u8]) -> Result<(Arc<Core>, Arc<Targets>)> {
        let (core, known) =
            self.with_open(|open| Ok((open.core.clone(), open.targets.get(bytes).cloned())))?;
        if let Some(targets) = known {
            return Ok((core, targets));
        }
        let descriptor = Descriptor::decode(bytes)?;
        let peers = self.with_open(|open| match open.peers.get(descriptor.card) {
            Some(peers) => Ok(peers.clone()),
            None => {
                let peers = core.meet([descriptor.card].into_iter(), false, None)?;
                open.peers.insert(descriptor.card.to_vec(), peers.clone());
                Ok(peers)
            }
        })?;
        let mut targets = Targets::new(&peers);
        targets.push(&descriptor.region);
        core.connect(&mut targets, 0..1)?;
        let targets = Arc::new(targets);
        self.with_open(|open| {
            if open.targets.len() >= REMEMBERED_REGIONS {
                open.targets.clear();
                open.peers.clear();
            }
            open.targets.insert(bytes.to_vec(), targets.clone());
            Ok((core, targets))
        })
    }

    fn with_open<T>(&self, act: impl FnOnce(&mut Open) -> Result<T>) -> Result<T> {
        self.0.birthplace.refuse_forked("use the engine")?;
        match &mut *self.0.open.lock() {
            Some(open) => act(open),
            None => Err(Error::Closed("the engine is closed".into())),
        }
    }
}

impl Shared {
    fn close(&self) {
        if self.birthplace.is_forked() {
            return;
        }
        let open = self.open.lock().take();
        if let Some(open) = open {
            open.core.shut_down();
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.close();
        // What is left belongs to the parent process.
        std::mem::forget(self.open.get_mut().take());
    }
}

impl RawRegion {
    /// The registered memory, to use as the local side of transfers.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Bytes that lead any engine to this region. Whoever has them has access.
    pub fn descriptor(&self) -> &[u8] {
        &self.descriptor
    }
}

impl Drop for RawRegion {
    fn drop(&mut self) {
        // Dropped outside the lock: a buffer's owner may run any code.
        let _holders = self.engine.with_open(|open| {
            // A route to a region of this same engine holds its memory too.
            let route = open.targets.remove(&self.descriptor);
            Ok((open.regions.remove(&self.identity), route))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn engine_and_region() -> (RawEngine, RawRegion) {
        let engine = RawEngine::open(Options::new().transport(Transport::Local)).unwrap();
        let region = engine.register(Memory::from(vec![7u8; 64]).slice(0..8), false);
        (engine, region.unwrap())
    }

    #[test]
    fn a_descriptor_with_any_bit_changed_is_refused() {
        let (engine, region) = engine_and_region();
        assert!(engine.path_to(region.descriptor()).is_ok());
        for bit in 0..region.descriptor().len() * 8 {
            let mut bytes = region.descriptor().to_vec();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(Descriptor::decode(&bytes).is_err(), "bit {bit}");
        }
    }

    #[test]
    fn the_owner_refuses_a_descriptor_that_misstates_its_region() {
        let (engine, region) = engine_and_region();
        let changes: [fn(&mut Exposed); 2] = [|it| it.len += 1, |it| it.on_device = true];
        for change in changes {
            let mut descriptor = Descriptor::decode(region.descriptor()).unwrap();
            change(&mut descriptor.region);
            let bytes = Descriptor::encode(descriptor.card, descriptor.region);
            assert!(engine.path_to(&bytes).is_err());
        }
    }
}

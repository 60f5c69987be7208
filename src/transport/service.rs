//! What this process serves: its regions, and the answers to requests for them.

use std::collections::{HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Condvar, Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::copy::{Run, copy_runs};
use super::doors::Doors;
use super::gpus::Gpus;
use super::letters::Receiver;
use super::request::{Kind, Request, Wanted};
use super::{Direction, Mirror, enclosure};
use crate::memory::Memory;
use crate::process::random_token;
use crate::settings::Settings;
use crate::sys::fabric::{Access, Registration};
use crate::{Deadline, Error, Result, limits};

/// The reply to a request that returns no rows.
pub(crate) const DONE: [u8; 1] = [1];

/// Memory that peers may reach.
pub(crate) struct Served {
    pub memory: Memory,
    pub writable: bool,
    /// The shared memory that holds it, if neighbours can map it.
    pub file: Option<OwnedFd>,
    /// Its identity until it is withdrawn. A reader across processes reads this after the rows.
    pub seal: AtomicU64,
}

/// What a peer must know to reach a region.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Exposed {
    /// Random, so that it cannot be guessed from another.
    pub region: u64,
    pub len: u64,
    pub address: u64,
    pub writable: bool,
    pub on_device: bool,
    /// Whether a NIC reaches it by its address, and not by an offset.
    pub by_address: bool,
    /// One for each rail; none if it can only be asked for.
    pub keys: Vec<u64>,
    /// Why GPU memory has no keys.
    pub unreachable: Option<String>,
}

/// Serves a region until it is dropped.
pub(crate) struct Exposure {
    exposed: Exposed,
    pub mirror: Option<Mirror>,
    // Before the memory, which must outlive them.
    registrations: Vec<Registration>,
    served: Arc<Served>,
    service: Arc<Service>,
}

impl Exposure {
    pub fn exposed(&self) -> &Exposed {
        &self.exposed
    }

    pub fn memory(&self) -> &Memory {
        &self.served.memory
    }

    pub fn note_unreachable(&mut self, why: String) {
        self.exposed.unreachable = Some(why);
    }

    pub(super) fn access(&self) -> Access {
        match self.exposed.writable {
            true => Access::RemoteReadWrite,
            false => Access::RemoteRead,
        }
    }

    /// Lets one more rail's NIC serve the region.
    pub(super) fn add(&mut self, registration: Registration) {
        self.exposed.by_address = registration.base() != 0;
        self.exposed.keys.push(registration.key());
        self.registrations.push(registration);
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        self.served.seal.store(0, Ordering::SeqCst);
        self.service.regions.write().remove(&self.exposed.region);
    }
}

/// Shared by this process's transports.
pub(crate) struct Service {
    pub secret: u64,
    pub letters: Receiver,
    pub gpus: Gpus,
    pub doors: Doors,
    regions: RwLock<HashMap<u64, Arc<Served>>>,
    notifications: Mutex<VecDeque<Vec<u8>>>,
    notified: Condvar,
    /// Whether this rank has said that it is done, after which its peers may go.
    pub has_left: AtomicBool,
    closed: AtomicBool,
}

impl Service {
    pub fn new(settings: &Settings) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            secret: random_token()?,
            letters: Receiver::default(),
            gpus: Gpus::new(settings),
            doors: Doors::new()?,
            regions: RwLock::default(),
            notifications: Mutex::default(),
            notified: Condvar::new(),
            has_left: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        }))
    }

    pub fn expose(
        self: &Arc<Self>,
        memory: Memory,
        writable: bool,
        file: Option<OwnedFd>,
    ) -> Result<Exposure> {
        let exposed = Exposed {
            region: random_token()?,
            len: memory.len() as u64,
            address: memory.start().expose_provenance() as u64,
            writable: writable && memory.is_writable(),
            on_device: memory.device().is_some(),
            by_address: false,
            keys: Vec::new(),
            unreachable: None,
        };
        let served = Arc::new(Served {
            memory,
            writable: exposed.writable,
            file,
            seal: AtomicU64::new(exposed.region),
        });
        self.regions.write().insert(exposed.region, served.clone());
        Ok(Exposure {
            exposed,
            mirror: None,
            registrations: Vec::new(),
            served,
            service: self.clone(),
        })
    }

    pub fn region(&self, identity: u64) -> Option<Arc<Served>> {
        self.regions.read().get(&identity).cloned()
    }

    /// The request in `bytes`, if it comes from somebody who has our card.
    pub fn admit<'a>(&self, bytes: &'a [u8]) -> Option<Request<'a>> {
        Request::parse(bytes)
            .filter(|request| request.secret == self.secret || self.doors.admit(request))
    }

    /// Carries out a request, with its reply in the front of `room`, which is host memory of our
    /// own. Gives the reply's length, which is 0 for a refusal, or `None` if no reply is due.
    pub fn answer(&self, request: &Request<'_>, room: &Memory) -> Option<usize> {
        let done = match request.kind {
            Kind::Letter | Kind::LastLetter => {
                self.letters.receive(request);
                return None;
            }
            Kind::Read => return Some(self.read(request.wanted(), room).unwrap_or(0)),
            Kind::ReadRagged => {
                let read = self.read(request.wanted(), room);
                return Some(
                    read.map_or(0, |len| len + self.enclose(request, room, len).unwrap_or(0)),
                );
            }
            Kind::Write => {
                let (start, len) = (request.payload.as_ptr().cast_mut(), request.payload.len());
                (self.exchange(Direction::Write, request.wanted(), start, len)).is_some()
            }
            Kind::Notify => match self.doors.desk() {
                Some(desk) => desk.answer(request.payload),
                None => self.notify(request.payload),
            },
            Kind::Open | Kind::Relay => false,
        };
        let reply = &DONE[..usize::from(done)];
        assert!(room.len() >= reply.len());
        // SAFETY: there is room, in host memory of our own.
        unsafe {
            room.start()
                .copy_from_nonoverlapping(reply.as_ptr(), reply.len())
        };
        Some(reply.len())
    }

    fn read(&self, wanted: impl ExactSizeIterator<Item = Wanted>, room: &Memory) -> Option<usize> {
        self.exchange(Direction::Read, wanted, room.start(), room.len())
    }

    /// Adds the values of the offsets in the first `len` bytes of `room`, and gives their size.
    fn enclose(&self, request: &Request<'_>, room: &Memory, len: usize) -> Option<usize> {
        // SAFETY: these bytes of our own have just been written, and nothing else writes to them.
        let read = unsafe { std::slice::from_raw_parts(room.start(), len) };
        let values = enclosure::wanted(request, read)?;
        self.read(values.into_iter(), &room.slice(len..room.len()))
    }

    /// Copies between the wanted bytes and the `len` at `packed`, which only a read writes to.
    /// Moves nothing unless every record is in bounds.
    fn exchange(
        &self,
        direction: Direction,
        records: impl ExactSizeIterator<Item = Wanted>,
        packed: *mut u8,
        len: usize,
    ) -> Option<usize> {
        let is_write = direction == Direction::Write;
        let mut held: Vec<(u64, Arc<Served>)> = Vec::new();
        let mut runs = Vec::with_capacity(records.len());
        let (mut used, mut on_gpus) = (0usize, Vec::new());
        for wanted in records {
            if held
                .last()
                .is_none_or(|(region, _)| *region != wanted.region)
            {
                held.push((wanted.region, self.region(wanted.region)?));
            }
            let served = &held.last()?.1;
            let end = wanted.offset.checked_add(wanted.len)?;
            if end > served.memory.len() as u64
                || wanted.len > (len - used) as u64
                || (is_write && !served.writable)
            {
                return None;
            }
            let there = served.memory.start().wrapping_add(wanted.offset as usize);
            let here = packed.wrapping_add(used);
            let (from, to) = if is_write {
                (here, there)
            } else {
                (there, here)
            };
            let len = wanted.len as usize;
            match served.memory.device() {
                None => runs.push(Run { from, to, len }),
                Some(_) => on_gpus.push((served.clone(), Run { from, to, len })),
            }
            used += len;
        }
        if !on_gpus.is_empty() {
            // SAFETY: each run lies inside its region and inside the message.
            unsafe { self.gpus.serve(is_write, &on_gpus) }
                .inspect_err(|error| tracing::error!("cannot serve GPU memory: {error}"))
                .ok()?;
        }
        // SAFETY: each run lies inside a held region and inside the message, which is no region.
        unsafe { copy_runs(&runs) };
        Some(used)
    }

    fn notify(&self, bytes: &[u8]) -> bool {
        let mut waiting = self.notifications.lock();
        let has_room = waiting.len() < limits::WAITING_NOTIFICATIONS
            && bytes.len() <= limits::NOTIFICATION_BYTES;
        if has_room {
            waiting.push_back(bytes.to_vec());
            self.notified.notify_one();
        }
        has_room
    }

    pub fn next_notification(&self, deadline: &Deadline) -> Result<Vec<u8>> {
        loop {
            let sleep = deadline.next_sleep()?;
            let mut waiting = self.notifications.lock();
            if let Some(bytes) = waiting.pop_front() {
                return Ok(bytes);
            }
            self.check_open()?;
            let sleep = sleep.ok_or_else(|| Error::Timeout {
                rank: None,
                message: format!("no notification came within {:.1?}", deadline.limit()),
            })?;
            self.notified.wait_for(&mut waiting, sleep);
        }
    }

    /// Makes every wait fail from now on.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        self.notified.notify_all();
    }

    pub fn check_open(&self) -> Result<()> {
        if self.closed.load(Ordering::Relaxed) {
            return Err(Error::Closed(
                "the store or engine was closed during the call".into(),
            ));
        }
        Ok(())
    }
}

//! One endpoint on one NIC, with all that is in flight on it. Any thread may poll it.

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::buffer::Buffer;
use super::choice::is_tcp;
use super::gpu::GpuRegistrations;
use super::operation::{Endings, Head, Role};
use super::outbox::{Content, Outbox, Parcel};
use super::registrations::Registrations;
use super::serving::Inboxes;
use crate::counters::NicCounters;
use crate::memory::Memory;
use crate::sys::fabric::{Access, Context, Endpoint, Failure, Offer, Registration};
use crate::transport::packing::Message;
use crate::transport::{Peers, Service};
use crate::{Deadline, Result};

/// A flight takes two for each peer, and a new one costs page faults.
const MOST_IDLE_BUFFERS: usize = 48;
/// How long a closing rail waits for what it has cancelled or sent.
const LAST_COMPLETIONS: Duration = Duration::from_secs(1);

pub(super) struct Rail {
    /// `None` only while the rail is dropped.
    endpoint: Option<Arc<Endpoint>>,
    /// Its place among the fabric's rails.
    pub index: usize,
    pub service: Arc<Service>,
    pub inboxes: Inboxes,
    pub counters: Arc<NicCounters>,
    outbox: Mutex<Outbox>,
    /// Whether the outbox, the inboxes or `broken` have something for the next poll.
    has_chores: AtomicBool,
    /// Failures for a poll to report, since the sender of a letter must not be called back.
    broken: Mutex<Vec<(Arc<Peers>, usize, String)>>,
    idle_buffers: Mutex<Vec<Buffer>>,
    registrations: Arc<Registrations>,
    pub(super) gpu_registrations: GpuRegistrations,
    /// How many more one-sided operations fit in the queue. Knowing it lets a burst end in time:
    /// one that is refused would leave those before it held back for ever.
    credits: AtomicUsize,
    patience: Duration,
    /// Set once the provider is known to touch no more memory.
    pub closed: Arc<AtomicBool>,
}

impl Rail {
    pub fn open(
        index: usize,
        offer: &Offer,
        service: &Arc<Service>,
        patience: Duration,
    ) -> Result<Arc<Self>> {
        let key =
            crate::sys::fabric::job_auth_key(&offer.domain).filter(|_| offer.provider == "cxi");
        let depth = offer.limits.send_depth;
        let rail = Arc::new(Self {
            endpoint: Some(Endpoint::open(offer, key.as_deref())?),
            index,
            service: service.clone(),
            inboxes: Inboxes::default(),
            counters: NicCounters::new(&offer.domain),
            outbox: Mutex::default(),
            has_chores: AtomicBool::new(false),
            broken: Mutex::default(),
            idle_buffers: Mutex::default(),
            registrations: Arc::default(),
            gpu_registrations: GpuRegistrations::default(),
            // The rest is left for messages.
            credits: AtomicUsize::new((depth - depth / 8).max(1)),
            patience,
            closed: Arc::default(),
        });
        rail.open_inboxes()?;
        Ok(rail)
    }

    #[inline]
    pub fn endpoint(&self) -> &Arc<Endpoint> {
        self.endpoint.as_ref().expect("the rail is open")
    }

    pub fn offer(&self) -> &Offer {
        self.endpoint().offer()
    }

    /// Whether local buffers must be registered, or are much faster for it.
    pub fn registers_buffers(&self) -> bool {
        !is_tcp(self.offer())
    }

    /// A registration of `memory`, if the provider wants one. Drop it before `memory`.
    pub fn register(&self, memory: &Memory) -> Result<Option<Arc<Registration>>> {
        if let Some(device) = memory.device() {
            // Not counted: the buffer has just been admitted.
            let (registration, _) =
                (self.gpu_registrations).covering(self.endpoint(), memory, device)?;
            return Ok(Some(registration));
        }
        let register = || (self.registrations).covering(self.endpoint(), memory, &self.counters);
        self.registers_buffers().then(register).transpose()
    }

    pub fn lease(&self) -> Result<Buffer> {
        let mut idle = self.idle_buffers.lock();
        // A reader may still have to unpack an enclosure from one.
        if let Some(at) = (idle.iter()).rposition(|buffer| !buffer.message.room().is_shared()) {
            return Ok(idle.remove(at));
        }
        drop(idle);
        let message = Message::new()?;
        let (start, len) = (message.room().start(), message.room().len());
        // SAFETY: a buffer drops its registration before its memory.
        let register = || unsafe { self.endpoint().register(start, len, Access::Local, None) };
        Ok(Buffer {
            registration: self.registers_buffers().then(register).transpose()?,
            message,
        })
    }

    pub fn give_back(&self, buffer: Buffer) {
        let mut idle = self.idle_buffers.lock();
        if idle.len() < MOST_IDLE_BUFFERS {
            idle.push(buffer);
        }
    }

    /// Takes up to `wanted` credits, and says how many.
    #[inline]
    pub fn take_credits(&self, wanted: usize) -> usize {
        let take = |credits: usize| Some(credits.saturating_sub(wanted));
        let before = self
            .credits
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
        before.unwrap_or(0).min(wanted)
    }

    #[inline]
    pub fn return_credits(&self, count: usize) {
        if count > 0 {
            self.credits.fetch_add(count, Ordering::Relaxed);
        }
    }

    pub fn send(&self, parcel: Box<Parcel>) {
        let mut outbox = self.outbox.lock();
        outbox.send(self.endpoint(), parcel);
        if outbox.needs_attention() {
            self.note_chores();
        }
    }

    pub fn report_broken(&self, peers: &Arc<Peers>, peer: usize, why: String) {
        self.broken.lock().push((peers.clone(), peer, why));
        self.note_chores();
    }

    pub fn note_chores(&self) {
        self.has_chores.store(true, Ordering::SeqCst);
    }

    /// How soon it must be polled although nothing arrives, if at all.
    pub fn next_chore(&self) -> Option<Duration> {
        self.has_chores.load(Ordering::SeqCst).then(|| {
            // A connection is made within moments, or the peer is in trouble.
            let waited = self.outbox.lock().waited().unwrap_or_default();
            (waited / 8).clamp(Duration::from_micros(200), Duration::from_millis(50))
        })
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.lock().is_flushed()
    }

    /// Makes progress without blocking, serves what has arrived, and counts what has ended.
    #[inline]
    pub fn poll(&self) -> Result<usize> {
        let (mut credits, mut endings) = (0, Endings::default());
        let count = self.endpoint().poll(
            #[inline(always)]
            |context, outcome| {
                if context.is_null() {
                    return tracing::debug!("{} reported {outcome:?}", self.offer());
                }
                // SAFETY: every context that we post begins a live `Head`.
                match unsafe { (*context.cast::<Head>()).role } {
                    role @ (Role::OneSided | Role::Reply) => {
                        credits += usize::from(role == Role::OneSided);
                        // SAFETY: these roles are steps, and this is the completion.
                        unsafe { endings.add(context.cast(), outcome) };
                    }
                    Role::Inbox => {
                        // Serving may take long.
                        endings.report();
                        self.serve(context, outcome);
                    }
                    Role::Parcel => self.sent(context, outcome),
                }
            },
        );
        self.return_credits(credits);
        endings.report();
        if self.has_chores.load(Ordering::Relaxed) && self.has_chores.swap(false, Ordering::SeqCst)
        {
            self.do_chores();
        }
        count
    }

    fn sent(&self, context: *mut Context, outcome: Result<usize, Failure>) {
        let parcel = self.outbox.lock().complete(context);
        if let Some(parcel) = parcel {
            self.retire(*parcel, outcome.err().map(|failure| failure.to_string()));
        }
    }

    fn retire(&self, parcel: Parcel, failure: Option<String>) {
        if let (Some((peers, peer)), Some(why)) = (&parcel.peer, failure) {
            self.lose_link(peers, *peer, &why);
        }
        if let Content::Buffer(buffer) = parcel.content {
            self.give_back(buffer);
        }
    }

    /// Leaves this rail out of all traffic with `peer`, who is lost if it was the last.
    pub fn lose_link(&self, peers: &Peers, peer: usize, why: &str) {
        let was_dead = peers.reach.is_dead(peer, self.index);
        if peers.reach.kill(peer, self.index) == 0 {
            peers.lose(peer, why);
            if peers.own_index().is_some() {
                self.service.letters.link_lost(peer, why);
            }
        } else if !was_dead
            && !peers.is_lost(peer)
            && !self.service.has_left.load(Ordering::Relaxed)
        {
            let (nic, peer) = (&self.offer().domain, peers.describe(peer));
            tracing::warn!("the link from {nic} to {peer} is left out: {why}");
        }
    }

    #[cold]
    fn do_chores(&self) {
        self.repost_inboxes();
        let mut outbox = self.outbox.lock();
        outbox.retry(self.endpoint(), self.patience);
        let returned = take(&mut outbox.returned);
        if outbox.needs_attention() {
            self.note_chores();
        }
        drop(outbox);
        for (parcel, why) in returned {
            self.retire(*parcel, Some(why));
        }
        let broken = take(&mut *self.broken.lock());
        for (peers, peer, why) in broken {
            self.lose_link(&peers, peer, &why);
        }
    }
}

impl Drop for Rail {
    /// Operations must end before their regions close, and regions before their endpoint.
    fn drop(&mut self) {
        let is_software = !self.registers_buffers();
        self.outbox.get_mut().forget_waiting();
        let is_quiet = || self.inboxes.is_empty() && self.outbox.lock().is_empty();
        if !is_software {
            self.close_inboxes();
            let deadline = Deadline::after(LAST_COMPLETIONS);
            while !is_quiet() && !deadline.passed() && self.poll().is_ok() {
                std::thread::yield_now();
            }
        }
        let may_close = is_software || is_quiet();
        self.registrations.clear();
        self.gpu_registrations.clear();
        self.idle_buffers.get_mut().clear();
        let in_use = (take(self.outbox.get_mut()), take(&mut self.inboxes));
        match self
            .endpoint
            .take()
            .filter(|_| may_close)
            .and_then(Arc::into_inner)
        {
            Some(endpoint) => {
                drop(endpoint);
                self.closed.store(is_software, Ordering::Release);
            }
            // A registration keeps it open, so it may still use these.
            None => std::mem::forget(in_use),
        }
    }
}

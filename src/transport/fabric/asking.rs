//! The reader's side of requests. The receive for each reply is posted before its request leaves,
//! straight into the caller's buffer where the rows lie together there.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::Fabric;
use super::fault::Fault;
use super::held::Held;
use super::operation::Role;
use super::outbox::Parcel;
use crate::Result;
use crate::sys::fabric::{Local, Posted};
use crate::transport::enclosure::{self, Enclosure};
use crate::transport::packing;
use crate::transport::request::{Bundles, CHUNK, Kind, LONE, MESSAGE_BYTES, Request};
use crate::transport::service::DONE;
use crate::transport::{Direction, Peers, Plan, Span};

/// The longest reply that is sent from the shard itself, and so needs no buffer at either end.
const LONGEST_IN_PLACE: usize = 1 << 20;
/// More than this in flight from one peer only waits in socket buffers, outside the cache.
const BYTES_PER_PEER: usize = 512 << 10;
const MOST_BYTES: usize = 8 << 20;
const MOST_REQUESTS: usize = 128;
/// In flight whatever their size, so that the owner works on one while the other travels.
const FEWEST_GATHERED: usize = 2;
/// More, because a request waits behind our own long replies on the same connection.
const FEWEST_LONE: usize = 4;

/// A request that has left.
struct Asked {
    bundle: usize,
    step: usize,
    /// How long its reply may be. Whatever passes the shortest is an enclosure.
    reply: RangeInclusive<usize>,
}

#[derive(Default)]
pub(super) struct Asking {
    bundles: Bundles,
    /// A notification, which takes the place of any bundles: its peer and its bytes.
    notification: Option<(usize, Vec<u8>)>,
    count: usize,
    next: usize,
    asked: Vec<Asked>,
    bytes_in_flight: usize,
    window: usize,
    /// The most bytes that one reply may enclose.
    enclosure_room: usize,
}

impl Fabric {
    /// Whether a reply may go straight to the caller's buffer. One that a dying link cuts short
    /// holds its buffer for ever, and the read could then not be repeated on another link.
    fn lands_in_place(&self) -> bool {
        self.rails().len() == 1
    }
}

impl Asking {
    pub fn new(fabric: &Fabric, plan: &Plan<'_>, spans: Vec<Span>) -> Self {
        if spans.is_empty() {
            return Self::default();
        }
        let bundles = Bundles::new(spans, |span| {
            let leg = plan.leg(span);
            let in_place = plan.direction == Direction::Read
                && fabric.progress.is_software()
                && fabric.lands_in_place()
                && leg.memory.device().is_none()
                && !leg.targets.entry(span.peer as usize).on_device;
            if in_place { LONGEST_IN_PLACE } else { CHUNK }
        });
        let window = (bundles.peers() * fabric.rails().len() * BYTES_PER_PEER).min(MOST_BYTES);
        let is_welcome = |bundle: &&_| enclosure::is_welcome(plan, bundles.spans(bundle));
        Self {
            window,
            // Each enclosure keeps a buffer until the flight has ended, so they share the window.
            enclosure_room: match bundles.list.iter().filter(is_welcome).count() {
                count @ 1..=MOST_REQUESTS => window / count,
                _ => 0,
            },
            count: bundles.list.len(),
            bundles,
            ..Self::default()
        }
    }

    pub fn notification(peer: usize, bytes: &[u8]) -> Self {
        Self {
            notification: Some((peer, bytes.to_vec())),
            count: 1,
            ..Self::default()
        }
    }

    pub fn rewind(&mut self) {
        (self.next, self.bytes_in_flight) = (0, 0);
        self.asked.clear();
    }

    pub fn left(&self) -> usize {
        self.count - self.next
    }

    pub fn next_peer(&self) -> Option<usize> {
        (self.left() > 0).then(|| self.peer_and_bytes(self.next).0)
    }

    fn peer_and_bytes(&self, bundle: usize) -> (usize, usize) {
        match &self.notification {
            Some((peer, _)) => (*peer, 0),
            None => (
                self.bundles.list[bundle].peer,
                self.bundles.list[bundle].bytes,
            ),
        }
    }

    fn spans(&self, bundle: usize) -> &[Span] {
        self.bundles
            .list
            .get(bundle)
            .map_or(&[], |bundle| self.bundles.spans(bundle))
    }

    /// Takes in the replies that have come, and sends the requests that then fit.
    #[inline]
    pub fn advance(
        &mut self,
        fabric: &Fabric,
        plan: &Plan<'_>,
        peers: &Arc<Peers>,
        held: &mut Held,
    ) -> Result<(), Fault> {
        while let Some(at) = self
            .asked
            .iter()
            .position(|asked| held.steps()[asked.step].received().is_some())
        {
            let asked = self.asked.swap_remove(at);
            self.land(fabric, plan, peers, held, &asked)?;
        }
        while self.left() > 0 {
            let (peer, bytes) = self.peer_and_bytes(self.next);
            peers.check(peer)?;
            let is_lone = bytes >= LONE && self.spans(self.next).len() == 1;
            let fewest = if is_lone {
                FEWEST_LONE
            } else {
                FEWEST_GATHERED
            };
            let fits = self.asked.len() < fewest || self.bytes_in_flight + bytes <= self.window;
            if !fits || self.asked.len() == MOST_REQUESTS || !self.ask(fabric, plan, peers, held)? {
                break;
            }
            self.bytes_in_flight += bytes;
            self.next += 1;
        }
        Ok(())
    }

    /// Sends the next request. Says whether there was room for its reply's receive.
    fn ask(
        &mut self,
        fabric: &Fabric,
        plan: &Plan<'_>,
        peers: &Arc<Peers>,
        held: &mut Held,
    ) -> Result<bool, Fault> {
        let ((peer, bytes), spans) = (self.peer_and_bytes(self.next), self.spans(self.next));
        let index = peers.reach.living(peer, fabric.next_rail());
        let rail = &fabric.rails()[index];
        let (address, _) = peers.reach.get(peers, peer, index, rail)?;
        let is_read = plan.direction == Direction::Read;
        let spare = self.enclosure_room.min(MESSAGE_BYTES.saturating_sub(bytes));
        let wishes = (spare > 0 && enclosure::is_welcome(plan, spans))
            .then(|| enclosure::payload(plan, spans, spare));
        let due = if is_read { bytes } else { DONE.len() };
        let reply = due..=due + wishes.as_ref().map_or(0, |_| spare);
        let mut outgoing = rail.lease()?;
        let mut landing = None;
        let room = match packing::contiguous(plan, spans)
            .filter(|_| is_read && wishes.is_none() && fabric.lands_in_place())
        {
            Some(start) => Local {
                start,
                len: bytes,
                descriptor: held.descriptor(fabric, plan, &spans[0], index)?,
            },
            None => landing.insert(rail.lease()?).front(*reply.end()),
        };
        let writes = (room.start.addr(), if landing.is_none() { bytes } else { 0 });
        let (step, tag) = (held.steps().len(), fabric.progress.new_tag());
        // SAFETY: the flight keeps the room and the step until the completion, in quarantine if
        // need be.
        let posted = held.post((Role::Reply, index, peer), writes, |step| unsafe {
            rail.endpoint().receive_tagged(room, tag, step.context())
        });
        if posted.map_err(|failure| Fault::of(fabric, peers, peer, index, &failure))?
            == Posted::QueueFull
        {
            landing
                .into_iter()
                .chain([outgoing])
                .for_each(|buffer| rail.give_back(buffer));
            return Ok(false);
        }
        held.landings.extend(landing.map(|buffer| (step, buffer)));

        let ((kind, wanted), payload) = match &self.notification {
            Some((_, bytes)) => ((Kind::Notify, Vec::new()), &bytes[..]),
            None => (
                self.bundles.wanted(plan, &self.bundles.list[self.next]),
                wishes.as_deref().unwrap_or_default(),
            ),
        };
        let kind = wishes.as_ref().map_or(kind, |_| Kind::ReadRagged);
        let mut request = Request::new(kind, peers.secret(peer), &wanted, payload);
        (request.tag, request.sender) = (tag, rail.endpoint().name());
        outgoing.message.set_request(&request);
        outgoing.message.append_spans(plan, spans);
        rail.send(Parcel::request(outgoing, address, peers, peer));
        rail.counters.carried(spans.len(), bytes);
        self.asked.push(Asked {
            bundle: self.next,
            step,
            reply,
        });
        Ok(true)
    }

    fn land(
        &mut self,
        fabric: &Fabric,
        plan: &Plan<'_>,
        peers: &Peers,
        held: &mut Held,
        asked: &Asked,
    ) -> Result<(), Fault> {
        let (peer, bytes) = self.peer_and_bytes(asked.bundle);
        self.bytes_in_flight -= bytes;
        let step = &held.steps()[asked.step];
        let (rail, received) = (&fabric.rails()[usize::from(step.rail)], step.received());
        let is_read = plan.direction == Direction::Read;
        let due = *asked.reply.start();
        let Some(received) = received.filter(|len| asked.reply.contains(len)) else {
            return Err(match self.notification {
                Some(_) => peers.refused_notification(peer),
                None => peers.refused(peer),
            }
            .into());
        };
        if let Some(at) = held
            .landings
            .iter()
            .position(|(step, _)| *step == asked.step)
        {
            let (_, buffer) = held.landings.swap_remove(at);
            let (spans, reply) = (self.spans(asked.bundle), buffer.message.room());
            if is_read {
                packing::exchange(plan, spans, reply);
            }
            if received > due {
                let pairs = spans.iter().filter(|span| plan.leg(span).values.is_some());
                plan.enclosures.borrow_mut().push(Enclosure {
                    pairs: pairs.copied().collect(),
                    values: reply.slice(due..received),
                    nic: rail.counters.clone(),
                });
            }
            rail.give_back(buffer);
        }
        Ok(())
    }
}

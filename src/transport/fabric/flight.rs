//! One transfer over the fabric, from its first operation to its last completion.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use super::Fabric;
use super::asking::Asking;
use super::fault::Fault;
use super::held::Held;
use super::one_sided::OneSided;
use super::progress::{Driver, LONGEST_BLIND_SLEEP};
use crate::deadline::{SLICE, check_interrupt};
use crate::transport::{Direction, Peers, Plan, Span};
use crate::{Deadline, Error, Result};

/// A caller polls for this long after the last completion, and then sleeps.
const SPIN: Duration = Duration::from_millis(1);
/// A NIC needs no CPU of ours, so it is given a round trip before another thread gets the core.
const SPIN_WITHOUT_YIELDING: Duration = Duration::from_micros(20);
/// How long operations that are doomed get to fail by themselves.
const GRACE: Duration = Duration::from_millis(200);
/// With several NICs, a link that carries nothing for this part of the timeout is given up.
const STALLS_PER_TIMEOUT: u32 = 3;

/// Spans on their way. Dropped before they have arrived, it leaves their buffers in quarantine.
pub(crate) struct Flight<'a> {
    fabric: &'a Fabric,
    plan: &'a Plan<'a>,
    peers: &'a Arc<Peers>,
    one_sided: OneSided,
    asking: Asking,
    held: Held,
    driver: Option<Driver<'a>>,
    /// Once there is one, nothing more is posted.
    fault: Option<Fault>,
}

impl Fabric {
    /// Posts as much as fits of the spans that go `one_sided` and those that are `asked` for.
    pub fn launch<'a>(
        &'a self,
        plan: &'a Plan<'a>,
        one_sided: Vec<Span>,
        asked: Vec<Span>,
    ) -> Flight<'a> {
        let (one_sided, asking) = (
            OneSided::new(self, one_sided),
            Asking::new(self, plan, asked),
        );
        let mut flight = Flight::new(self, plan, plan.peers(), one_sided, asking);
        flight.advance();
        flight
    }

    /// Hands `bytes` to the peer's queue of notifications.
    pub fn notify(
        &self,
        peers: &Arc<Peers>,
        peer: usize,
        bytes: &[u8],
        deadline: &Deadline,
    ) -> Result<()> {
        let plan = Plan::new(Direction::Write);
        let asking = Asking::notification(peer, bytes);
        Flight::new(self, &plan, peers, OneSided::new(self, Vec::new()), asking).finish(deadline)
    }
}

impl<'a> Flight<'a> {
    fn new(
        fabric: &'a Fabric,
        plan: &'a Plan<'a>,
        peers: &'a Arc<Peers>,
        one_sided: OneSided,
        asking: Asking,
    ) -> Self {
        Self {
            fabric,
            plan,
            peers,
            held: Held::new(one_sided.left() + asking.left()),
            one_sided,
            asking,
            driver: Some(fabric.progress.drive()),
            fault: None,
        }
    }

    /// Takes in the replies that have come, and posts what fits.
    fn advance(&mut self) {
        if self.fault.is_some() {
            return;
        }
        let (fabric, plan, peers, held) = (self.fabric, self.plan, self.peers, &mut self.held);
        self.fault = match held.take_failure() {
            Some((peer, rail, failure)) => Some(Fault::of(fabric, peers, peer, rail, &failure)),
            None => (self.asking.advance(fabric, plan, peers, held))
                .and_then(|()| self.one_sided.advance(fabric, plan, held))
                .err(),
        };
    }

    /// Leaves the polling to our thread, while the caller is busy with something else.
    pub fn look_away(&mut self) {
        self.driver = None;
    }

    fn is_posted(&self) -> bool {
        self.fault.is_some() || self.one_sided.left() + self.asking.left() == 0
    }

    /// Waits until every span has arrived, serving peers meanwhile.
    pub fn finish(mut self, deadline: &Deadline) -> Result<()> {
        loop {
            self.wait(deadline)?;
            let is_harmless = self.held.pending().all(|step| step.writes.1 == 0);
            match self.fault.take() {
                None => {
                    self.driver.take().into_iter().for_each(Driver::finish);
                    return Ok(());
                }
                // A write that is sent twice could land after a later one.
                Some(Fault::Link(_)) if self.plan.direction == Direction::Read && is_harmless => {
                    self.restart();
                }
                Some(Fault::Link(error) | Fault::Other(error)) => return Err(error),
            }
        }
    }

    /// Begins again, on the links that are left.
    fn restart(&mut self) {
        self.one_sided.rewind();
        self.asking.rewind();
        self.plan.enclosures.take();
        let held = Held::new(self.one_sided.left() + self.asking.left());
        std::mem::replace(&mut self.held, held).abandon(self.fabric, self.plan, self.peers);
    }

    /// Returns once nothing more will end, with or without a fault.
    fn wait(&mut self, deadline: &Deadline) -> Result<()> {
        let progress = &*self.fabric.progress;
        let patience = match progress.is_software() {
            true => Duration::ZERO,
            false => SPIN_WITHOUT_YIELDING,
        };
        let started = deadline.elapsed();
        let (mut last_work, mut last_arrival, mut next_check) = (started, started, SLICE / 2);
        let (mut seen, mut troubles, mut give_up_at) = (0, 0, Duration::MAX);
        loop {
            let ended = self.held.ended();
            let was_over = self.is_posted() && ended == self.held.steps().len();
            self.advance();
            if was_over {
                return Ok(());
            }
            let served = match self.driver {
                Some(_) => progress.poll()?,
                None => 0,
            };
            let now = deadline.elapsed();
            if ended != seen {
                (seen, last_arrival) = (ended, now);
            }
            if now >= next_check {
                // A signal handler may run for long, and must not keep peers waiting.
                self.driver = None;
                check_interrupt()?;
                self.fabric.rails()[0].service.check_open()?;
                next_check = now + SLICE;
                if served == 0 && now - last_arrival > deadline.limit() / STALLS_PER_TIMEOUT {
                    self.suspect_links(now - last_arrival);
                    last_arrival = now;
                }
            }
            if self.peers.troubles() != troubles {
                troubles = self.peers.troubles();
                if self.notice_doom() {
                    give_up_at = now + GRACE;
                }
            }
            // Live peers are still waited for, so that the buffer comes back free.
            if now >= give_up_at && self.held.pending().all(|step| step.is_doomed(self.peers)) {
                return Ok(());
            }
            if now >= deadline.limit() && !(self.is_posted() && self.held.in_flight() == 0) {
                return Err(self.timed_out(deadline));
            }
            last_work = if served > 0 {
                now
            } else {
                last_work.max(last_arrival)
            };
            if now - last_work < SPIN {
                self.driver.get_or_insert_with(|| progress.drive());
                if now - last_work > patience {
                    std::thread::yield_now();
                }
            } else if progress.is_blind() {
                // Our thread would notice the end no sooner, so the caller polls on, ever slower.
                self.driver.get_or_insert_with(|| progress.drive());
                std::thread::sleep(((now - last_work) / 32).min(LONGEST_BLIND_SLEEP));
            } else {
                self.driver = None;
                let longest = if self.is_posted() { SLICE } else { SPIN };
                let longest = longest.min(deadline.limit().saturating_sub(now)).max(SPIN);
                progress.sleep(longest, || self.held.ended() != ended);
            }
        }
    }

    /// Says whether this flight waits for a peer or a link that is lost.
    #[cold]
    fn notice_doom(&mut self) -> bool {
        let peers = self.peers;
        let doomed = self.held.pending().filter(|step| step.is_doomed(peers));
        let Some(step) = doomed.max_by_key(|step| peers.is_lost(step.peer as usize)) else {
            return false;
        };
        if !matches!(self.fault, Some(Fault::Other(_))) {
            self.fault = Some(Fault::of_doomed(
                self.fabric,
                peers,
                step.peer as usize,
                step.rail.into(),
            ));
        }
        self.held
            .cancel_replies(peers, |index| Some(self.fabric.rails()[index].clone()));
        true
    }

    /// Gives up links on which nothing has come. If all of a peer's are silent, so is the peer.
    #[cold]
    fn suspect_links(&self, silence: Duration) {
        let silent = self
            .held
            .pending()
            .map(|step| (step.peer as usize, usize::from(step.rail)));
        let silent: std::collections::BTreeSet<_> = silent.collect();
        for &(peer, rail) in &silent {
            let is_spare =
                |other| !self.peers.reach.is_dead(peer, other) && !silent.contains(&(peer, other));
            if (0..self.fabric.rails().len()).any(is_spare) {
                let why = format!("it carried nothing for {silence:.1?}");
                self.fabric.rails()[rail].lose_link(self.peers, peer, &why);
            }
        }
    }

    fn timed_out(&mut self, deadline: &Deadline) -> Error {
        if let Some(Fault::Other(error)) = self.fault.take() {
            return error;
        }
        let awaited = self.held.pending().map(|step| step.peer as usize).next();
        let awaited = awaited
            .or(self.one_sided.next_peer())
            .or(self.asking.next_peer());
        self.peers.timed_out(awaited.unwrap_or(0), deadline.limit())
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        if self.held.in_flight() > 0 {
            std::mem::replace(&mut self.held, Held::new(0)).abandon(
                self.fabric,
                self.plan,
                self.peers,
            );
        }
    }
}

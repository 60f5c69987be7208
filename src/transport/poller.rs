//! Lets a serving thread sleep on many descriptors, and others wake it.
#![forbid(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use crate::Result;
use crate::error::Doing;

const WAKE: u64 = u64::MAX;

pub(super) struct Poller {
    epoll: OwnedFd,
    bell: OwnedFd,
}

/// Wakes a [`Poller`] later.
pub(super) struct Alarm(OwnedFd);

impl Alarm {
    pub fn new(poller: &Poller, token: u64) -> Result<Self> {
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            .doing("create a timer")?;
        (poller.add(&timer, token, EventFlags::IN | EventFlags::ET)).doing("watch a timer")?;
        Ok(Self(timer))
    }

    /// Makes it ring once after `delay`, or never if that is zero.
    pub fn set(&self, delay: Duration) {
        let time = Itimerspec {
            it_interval: Timespec::default(),
            it_value: delay.try_into().unwrap_or_default(),
        };
        let set = rustix::time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &time);
        debug_assert!(set.is_ok());
    }
}

impl Poller {
    pub fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let poller = Self {
            epoll: epoll::create(CreateFlags::CLOEXEC).doing("create an epoll")?,
            bell: rustix::event::eventfd(0, flags).doing("create an eventfd")?,
        };
        poller
            .add(&poller.bell, WAKE, EventFlags::IN)
            .doing("watch an eventfd")?;
        Ok(poller)
    }

    pub fn add(&self, source: impl AsFd, token: u64, events: EventFlags) -> std::io::Result<()> {
        Ok(epoll::add(
            &self.epoll,
            source,
            EventData::new_u64(token),
            events,
        )?)
    }

    /// Changes what is waited for on a source that was added.
    pub fn change(&self, source: impl AsFd, token: u64, events: EventFlags) {
        let changed = epoll::modify(&self.epoll, source, EventData::new_u64(token), events);
        debug_assert_eq!(changed, Ok(()));
    }

    /// Closing is not enough: a forked child may hold the source open.
    pub fn remove(&self, source: impl AsFd) {
        let _ = epoll::delete(&self.epoll, source);
    }

    pub fn wake(&self) {
        // It fails only when it has been rung already.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Sleeps until a source is ready, a wake-up or `timeout`. Gives the ready sources' tokens.
    pub fn wait(&self, timeout: Option<Duration>) -> Vec<u64> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut events = Vec::with_capacity(32);
        // A signal is an early wake-up.
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), timeout.as_ref());
        let mut tokens: Vec<_> = events.iter().map(|event| event.data.u64()).collect();
        if tokens.contains(&WAKE) {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
            tokens.retain(|&token| token != WAKE);
        }
        tokens
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_alarm_rings_once_each_time_that_it_is_set_unless_it_is_cancelled() {
        let poller = Poller::new().unwrap();
        let alarm = Alarm::new(&poller, 7).unwrap();
        let soon = Duration::from_millis(1);
        for _ in 0..2 {
            alarm.set(soon);
            assert_eq!(poller.wait(Some(Duration::from_secs(60))), [7]);
            assert!(poller.wait(Some(5 * soon)).is_empty());
        }
        alarm.set(soon);
        alarm.set(Duration::ZERO);
        assert!(poller.wait(Some(5 * soon)).is_empty());
    }
}

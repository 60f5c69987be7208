//! Who besides the members of a store may talk to this process, and what they may ask.
#![forbid(unsafe_code)]

use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;

use super::local::Hotline;
use super::request::{Kind, Request};
use crate::Result;
use crate::process::random_token;

/// Answers questions about a published store. They arrive as notifications.
pub(crate) trait Desk: Send + Sync {
    /// Yes or no. It runs on a transport's thread, so it must not wait.
    fn answer(&self, question: &[u8]) -> bool;

    /// Whether processes of other users may connect.
    fn admits_other_users(&self) -> bool;
}

pub(crate) struct Doors {
    /// What readers from other jobs show in place of the members' secret.
    pub guest_secret: u64,
    /// What forked children and spawned workers show.
    pub child_secret: u64,
    desk: RwLock<Option<Arc<dyn Desk>>>,
    welcome: OnceLock<Arc<dyn Fn(Hotline) + Send + Sync>>,
}

impl Doors {
    pub fn new() -> Result<Self> {
        Ok(Self {
            guest_secret: random_token()?,
            child_secret: random_token()?,
            desk: RwLock::new(None),
            welcome: OnceLock::new(),
        })
    }

    /// Lets guests in.
    pub fn open_to_guests(&self, desk: Arc<dyn Desk>) {
        *self.desk.write() = Some(desk);
    }

    pub fn open_to_children(&self, welcome: Arc<dyn Fn(Hotline) + Send + Sync>) {
        self.welcome.get_or_init(|| welcome);
    }

    pub fn welcome_child(&self, line: Hotline) {
        self.welcome.get().inspect(|welcome| welcome(line));
    }

    pub fn desk(&self) -> Option<Arc<dyn Desk>> {
        self.desk.read().clone()
    }

    /// Whether to serve a request that lacks the members' secret.
    pub fn admit(&self, request: &Request<'_>) -> bool {
        match request.kind {
            Kind::Read | Kind::ReadRagged | Kind::Open | Kind::Notify => {
                request.secret == self.guest_secret && self.desk.read().is_some()
            }
            Kind::Relay => request.secret == self.child_secret,
            _ => false,
        }
    }

    pub fn admit_user(&self, user: u32) -> bool {
        user == rustix::process::geteuid().as_raw()
            || self.desk().is_some_and(|desk| desk.admits_other_users())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Polite;

    impl Desk for Polite {
        fn answer(&self, _: &[u8]) -> bool {
            true
        }

        fn admits_other_users(&self) -> bool {
            false
        }
    }

    #[test]
    fn guests_may_read_a_published_store_and_neither_write_nor_send_letters() {
        let doors = Doors::new().unwrap();
        let admits = |kind, secret| doors.admit(&Request::new(kind, secret, &[], &[]));
        assert!(!admits(Kind::Read, doors.guest_secret));
        doors.open_to_guests(Arc::new(Polite));
        assert!(admits(Kind::Read, doors.guest_secret));
        assert!(admits(Kind::ReadRagged, doors.guest_secret));
        assert!(!admits(Kind::Read, doors.guest_secret ^ 1));
        for kind in [Kind::Write, Kind::Letter, Kind::LastLetter, Kind::Relay] {
            assert!(!admits(kind, doors.guest_secret));
        }
        assert!(!doors.admit_user(rustix::process::geteuid().as_raw() + 1));
    }
}

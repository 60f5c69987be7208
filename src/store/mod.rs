//! Named arrays that are sharded over the ranks of a group, for items of any type.
#![forbid(unsafe_code)]

mod add;
mod array;
mod batch;
mod collectives;
mod counting;
mod failover;
mod feed;
mod fetch;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod join;
mod layout;
mod links;
mod ragged;
mod read;
mod readers;
mod relay;
mod ring;
mod rows;
#[cfg(test)]
mod scale;
mod session;
mod ticket;
mod windows;
mod write;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

pub use add::{Content, Shard};
pub use array::{RawArray, Schema};
pub use feed::Feed;
use parking_lot::Mutex;
pub use read::{Answer, Destination, Field, read, read_async};
pub use rows::{Rows, Stride};
use session::Session;
pub use session::{fail_closing_stores, wait_for_closing_stores};

use crate::counters::{Counters, Kind, Stats};
use crate::engine::Paths;
use crate::group::{self, Group};
use crate::process::Birthplace;
use crate::settings::{self, Options};
use crate::{Error, Result};

/// A store for arrays of any item type. Clones share it; dropping the last closes it at once.
#[derive(Clone)]
pub struct RawStore(Arc<Shared>);

const BARRIER: &str = "barrier()";

type Unjoined = (Box<dyn Group>, Result<Options>);

struct Shared {
    rank: usize,
    size: usize,
    birthplace: Birthplace,
    closed: AtomicBool,
    /// Held while the ranks are introduced, so that it happens once.
    unjoined: Mutex<Option<Unjoined>>,
    /// An error if joining failed.
    session: Mutex<Option<Result<Arc<Session>>>>,
    /// The session's, kept where a forked child and a closed store find them.
    counters: OnceLock<Arc<Counters>>,
}

impl RawStore {
    /// A store that joins `group`, or the detected group, with its first collective call.
    /// A rank whose arguments are wrong passes the error, so that every rank learns of it.
    pub fn new(group: Option<Box<dyn Group>>, options: Result<Options>) -> Result<Self> {
        let group = match group {
            Some(group) => group,
            None => group::detect(settings::rendezvous().as_deref())?,
        };
        Ok(Self(Arc::new(Shared {
            rank: group.rank(),
            size: group.size(),
            birthplace: Birthplace::here(),
            closed: AtomicBool::new(false),
            unjoined: Mutex::new(Some((group, options))),
            session: Mutex::new(None),
            counters: OnceLock::new(),
        })))
    }

    /// The store of a process that reads, and is none of the ranks.
    fn of_outsider(session: Arc<Session>) -> Self {
        Self(Arc::new(Shared {
            rank: 0,
            size: session.peers.len(),
            birthplace: Birthplace::here(),
            closed: AtomicBool::new(false),
            unjoined: Mutex::new(None),
            counters: session.core.counters.clone().into(),
            session: Mutex::new(Some(Ok(session))),
        }))
    }

    /// Joins the group now. Collective.
    pub fn join(&self) -> Result<()> {
        self.session().map(drop)
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// How many ranks hold one full copy of the data.
    pub fn width(&self) -> Result<usize> {
        Ok(self.session()?.width)
    }

    /// Whether it has been closed.
    pub fn is_closed(&self) -> bool {
        self.0.closed.load(Ordering::Relaxed)
    }

    /// Adds an array. Collective: an error in place of any rank's shard fails it on all.
    pub fn add(&self, name: &str, shard: Result<Shard>) -> Result<RawArray> {
        let array = self.add_unannounced(name, shard)?;
        self.announce(name).map(|()| array)
    }

    /// Removes an array, once every rank has finished reading it. Collective.
    pub fn remove(&self, name: &str) -> Result<()> {
        self.in_rounds(self.member("remove an array")?.remove(name))
    }

    /// Waits for every rank. Writes made before it are seen after it.
    pub fn barrier(&self) -> Result<()> {
        self.agree(BARRIER, Ok(()))
    }

    /// A barrier that fails on every rank if `mine` is an error on any. `what` names the call.
    pub fn agree(&self, what: &str, mine: Result<()>) -> Result<()> {
        let session = self.member("make a collective call")?;
        let agree = || session.agree(what, mine);
        match what {
            BARRIER => session.core.counters.ledger().time(Kind::Barrier, agree),
            _ => self.in_rounds(agree()),
        }
    }

    /// Every rank's bytes, in rank order. It fails as [`agree`](Self::agree) does.
    pub fn all_gather(&self, what: &str, mine: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let session = self.member("make a collective call")?;
        let all = self.in_rounds(session.control.all_gather(what, mine))?;
        Ok(all.iter().map(<[u8]>::to_vec).collect())
    }

    /// How bytes travel to each rank, and why.
    pub fn paths(&self) -> Result<Vec<Paths>> {
        let session = self.session()?;
        Ok(session.core.paths(&session.peers))
    }

    /// What this process has read and written so far. It answers after `close` too.
    pub fn stats(&self) -> Stats {
        let counters = self.0.counters.get();
        counters.map_or_else(Stats::default, |counters| counters.stats())
    }

    /// Ends this rank's reading. Its shards are served until all ranks have done the same, and
    /// `wait` says whether to wait for that. Closing again only waits, if asked to.
    pub fn close(&self, wait: bool) -> Result<()> {
        self.0.close(wait)
    }

    /// Tells the other ranks that this one has failed because of `why`, and closes at once.
    pub fn fail(&self, why: &str) {
        if let Some(session) = self.0.mark_closed() {
            session.fail(why);
        }
    }

    /// Passes on the outcome of a call of several rounds. Once interrupted it cannot be resumed,
    /// and the other ranks would wait for ever.
    fn in_rounds<T>(&self, outcome: Result<T>) -> Result<T> {
        if matches!(outcome, Err(Error::Interrupted)) {
            self.fail("it was interrupted in a collective call");
        }
        outcome
    }

    fn session(&self) -> Result<Arc<Session>> {
        let shared = &self.0;
        shared.birthplace.refuse_forked("use the store")?;
        let mut unjoined = shared.unjoined.lock();
        if !self.is_closed()
            && let Some((group, options)) = unjoined.take()
        {
            let session = join::join(&*group, options);
            *shared.session.lock() = Some(session);
        }
        let session = shared.session.lock().clone();
        if let Some(Ok(session)) = &session {
            shared
                .counters
                .get_or_init(|| session.core.counters.clone());
        }
        (session.filter(|_| !self.is_closed()))
            .unwrap_or_else(|| Err(Error::Closed("the store is closed".into())))
    }
}

impl Shared {
    /// The session, unless there is none or it is the parent process's.
    fn mark_closed(&self) -> Option<Arc<Session>> {
        self.closed.store(true, Ordering::SeqCst);
        if self.birthplace.is_forked() {
            return None;
        }
        self.session.lock().clone()?.ok()
    }

    fn close(&self, wait: bool) -> Result<()> {
        let Some(session) = self.mark_closed() else {
            return Ok(());
        };
        session.leave(wait)?;
        let outcome = if wait { session.wait_and_end() } else { Ok(()) };
        if wait && outcome != Err(Error::Interrupted) {
            *self.session.lock() = None;
        }
        outcome
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.birthplace.is_forked() {
            // The parent's sockets, threads and NIC objects are not the child's to close.
            std::mem::forget((
                self.session.get_mut().take(),
                self.unjoined.get_mut().take(),
            ));
        } else if std::thread::panicking() && !*self.closed.get_mut() {
            self.mark_closed()
                .inspect(|session| session.fail("it panicked"));
        } else if let Err(error) = self.close(false) {
            tracing::warn!("closing a store failed: {error}");
        }
    }
}

//! Tickets: a few bytes with which another process of this node and user reads an array.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::add::Announcement;
use super::array::{Live, RawArray, Schema};
use super::session::Session;
use super::{RawStore, Shared};
use crate::engine::{Core, Errand};
use crate::transport::local::Parent;
use crate::transport::{Exposed, Peers};
use crate::{Result, wire};

/// The stores that tickets have led to, so that arrays of one store can be read together.
static REDEEMED: Mutex<Vec<(Parent, Weak<Shared>)>> = Mutex::new(Vec::new());
/// A forked child may have inherited the lock, held.
const LOCK_WAIT: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub(super) struct Ticket<'a> {
    parent: Parent,
    timeout: Duration,
    name: &'a str,
    column: u64,
}

/// What a worker learns of a store.
#[derive(Serialize, Deserialize)]
pub(super) struct RanksRecord {
    width: usize,
    cards: Vec<Vec<u8>>,
    /// The identities of those that the local transport reaches.
    neighbours: HashSet<u64>,
}

/// What a worker learns of an array.
#[derive(Serialize, Deserialize)]
pub(super) struct ArrayRecord {
    schema: Schema,
    note: String,
    home: usize,
    offsets_digest: u64,
    /// Each rank's number of rows, values and offsets.
    shards: Vec<(u64, Exposed, Option<Exposed>)>,
}

impl RanksRecord {
    pub fn of(session: &Session) -> Self {
        let (peers, ranks) = (&session.peers, 0..session.peers.len());
        let neighbours = ranks.clone().filter(|&rank| peers.is_near(rank));
        Self {
            width: session.width,
            neighbours: neighbours.map(|rank| peers.card(rank).identity).collect(),
            cards: ranks.map(|rank| wire::encode(&peers.card(rank))).collect(),
        }
    }
}

impl ArrayRecord {
    pub fn of(live: &Live) -> Self {
        let shard = |rank| {
            let rows = live.layout.rows_of(rank);
            let offsets = live.offsets.as_ref();
            (
                rows.end - rows.start,
                live.values.targets.for_worker(rank),
                offsets.map(|offsets| offsets.targets.for_worker(rank)),
            )
        };
        Self {
            schema: live.facts.schema.clone(),
            note: live.facts.note.clone(),
            offsets_digest: live.offsets_digest,
            home: live.layout.copies().next().unwrap_or(0),
            shards: (0..live.values.targets.peers().len()).map(shard).collect(),
        }
    }
}

impl RawArray {
    /// What [`redeem`](Self::redeem) takes. It holds while this array does, and is a secret.
    pub fn ticket(&self) -> Result<Vec<u8>> {
        let live = self.live()?;
        Ok(wire::encode(&Ticket {
            parent: live.core.parent(),
            timeout: live.core.timeout(),
            name: self.name(),
            column: live.values.targets.identity(),
        }))
    }

    /// The array of a ticket, for reading only. What is not mapped is read by the ticket's process.
    pub fn redeem(ticket: &[u8]) -> Result<Self> {
        let ticket: Ticket<'_> = wire::decode(ticket, "an array's ticket")?;
        let redeem = || {
            let store = ticket.store()?;
            Ok(Self::new(&store, &ticket.array(&*store.session()?)?))
        };
        redeem().map_err(|error: crate::Error| {
            error.context(format_args!("cannot open {:?}", ticket.name))
        })
    }
}

impl Ticket<'_> {
    fn store(&self) -> Result<RawStore> {
        let known = REDEEMED.try_lock_for(LOCK_WAIT).and_then(|known| {
            let same = known.iter().filter(|(parent, _)| *parent == self.parent);
            let mut stores = same.filter_map(|(_, store)| store.upgrade().map(RawStore));
            stores.find(|store| !store.is_closed() && !store.0.birthplace.is_forked())
        });
        if let Some(store) = known {
            return Ok(store);
        }
        let core = Arc::new(Core::open_as_worker(self.parent, self.timeout)?);
        let ranks: RanksRecord = core.ask_parent(&Errand::Ranks)?;
        let cards = ranks.cards.iter().map(Vec::as_slice);
        let peers = Peers::new(cards, (true, None), 0, |card| {
            Ok(ranks.neighbours.contains(&card.identity))
        })?;
        let store = RawStore::of_outsider(Session::of_outsider(ranks.width, core, peers.into())?);
        if let Some(mut known) = REDEEMED.try_lock_for(LOCK_WAIT) {
            known.retain(|(_, store)| store.strong_count() > 0);
            known.push((self.parent, Arc::downgrade(&store.0)));
        }
        Ok(store)
    }

    fn array(&self, session: &Session) -> Result<Arc<Live>> {
        let is_same = |live: &Arc<Live>| live.values.targets.identity() == self.column;
        if let Some(live) = session.array(self.name).ok().filter(is_same) {
            return Ok(live);
        }
        let record: ArrayRecord = session.core.ask_parent(&Errand::Array(self.column))?;
        let announcements = record.shards.into_iter().map(|(rows, values, offsets)| {
            Ok(Announcement {
                schema: record.schema.clone(),
                note: record.note.clone(),
                rows,
                values,
                offsets,
                offsets_digest: record.offsets_digest,
            })
        });
        let copy = (session.width, record.home);
        let live = Live::new(
            self.name,
            &session.core,
            &session.peers,
            copy,
            announcements,
        )?;
        let mut arrays = session.arrays.lock();
        // Another thread may have been quicker. Any other array of that name has been removed.
        arrays.retain(|name, other| name != self.name || is_same(other));
        let entry = arrays.entry(self.name.to_owned());
        Ok(entry.or_insert_with(|| Arc::new(live)).clone())
    }
}

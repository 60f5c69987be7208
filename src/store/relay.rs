//! Reads for children: one thread for each of their lines, which sleeps until it is asked.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use serde::Serialize;

use super::array::Live;
use super::session::Session;
use super::ticket::{ArrayRecord, RanksRecord};
use crate::engine::{Errand, Piece, kin};
use crate::error::Doing;
use crate::memory::{Memory, Segment};
use crate::transport::local::Hotline;
use crate::transport::{Direction, Plan, Route, Targets};
use crate::{Error, Result, process, wire};

type Reply = (u64, Option<OwnedFd>);

/// Between errands it keeps neither the store nor any array.
struct Relay {
    session: Weak<Session>,
    room: Option<Memory>,
    /// By column.
    known: HashMap<u64, Weak<Live>>,
}

impl Session {
    pub(super) fn open_to_children(self: &Arc<Self>) {
        let session = Arc::downgrade(self);
        self.core.open_to_children(Arc::new(move |line| {
            let relay = Relay {
                session: session.clone(),
                room: None,
                known: HashMap::new(),
            };
            // It ends when the child hangs up.
            if let Err(error) = process::spawn("nearwire-relay", move || drop(relay.serve(line))) {
                tracing::warn!("cannot read for a child process: {error}");
            }
        }));
    }
}

impl Relay {
    fn serve(mut self, mut line: Hotline) -> Result<()> {
        loop {
            let Some((frame, file)) = line.receive(None)? else {
                continue;
            };
            let (reply, file) = match self.run(&frame, file) {
                Ok((number, file)) => (Ok(number), file),
                Err(error) => (Err(error), None),
            };
            line.send(&wire::encode(&reply), file.as_ref().map(AsFd::as_fd))?;
        }
    }

    fn run(&mut self, frame: &[u8], file: Option<OwnedFd>) -> Result<Reply> {
        let session = self.session.upgrade().filter(|it| it.check_open().is_ok());
        let session = session.ok_or_else(closed)?;
        match wire::decode(frame, "a child's request")? {
            Errand::Read { pieces, room } => {
                if let Some(file) = file {
                    self.room = Some(kin::map(file.as_fd(), room)?.self_anchored());
                }
                self.read(&session, pieces).map(|()| (0, None))
            }
            Errand::Check(column) => self.array(&session, column).map(|_| (0, None)),
            Errand::News => {
                let file = session.core.kin.news_file().ok_or_else(closed)?;
                let copy = file
                    .try_clone_to_owned()
                    .doing("share memory with a child")?;
                Ok((0, Some(copy)))
            }
            Errand::Ranks => in_file(&RanksRecord::of(&session)),
            Errand::Array(column) => in_file(&ArrayRecord::of(&*self.array(&session, column)?)),
        }
    }

    fn array(&mut self, session: &Session, column: u64) -> Result<Arc<Live>> {
        let known = self.known.get(&column).and_then(Weak::upgrade);
        let live = known.or_else(|| {
            let arrays = session.arrays.lock();
            let live = arrays.values().find(|live| live.column(column).is_some())?;
            self.known.retain(|_, live| live.strong_count() > 0);
            self.known.insert(column, Arc::downgrade(live));
            Some(live.clone())
        });
        // In this order: whoever withdraws the array then counts its holders.
        std::sync::atomic::fence(Ordering::SeqCst);
        let live = live.filter(|live| !live.facts.withdrawn.load(Ordering::Relaxed));
        live.ok_or_else(|| match session.check_open() {
            Ok(()) => {
                Error::Closed("the array has been removed, or its publisher has closed".into())
            }
            Err(_) => closed(),
        })
    }

    /// The pieces come from another process, so they are not trusted.
    fn read(&mut self, session: &Session, count: usize) -> Result<()> {
        let damaged = || Error::System("a child's request is damaged".into());
        let room = self.room.clone().ok_or_else(damaged)?;
        let mut used = (count.checked_mul(size_of::<Piece>()))
            .filter(|&bytes| bytes <= room.len())
            .ok_or_else(damaged)?;
        let pieces: Vec<Piece> = room.slice(0..used).to_vec()?;
        let legs = || pieces.chunk_by(|a, b| a.column == b.column);
        let arrays = legs().map(|leg| self.array(session, leg[0].column));
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        let mpi = session.core.communicator();
        let is_mpi_off_limits = mpi.is_some_and(|mpi| !mpi.allows_threads());
        let mut plan = Plan::new(Direction::Read);
        for (leg, live) in legs().zip(&arrays) {
            let targets = live.column(leg[0].column).ok_or_else(damaged)?;
            plan.begin(targets, &room);
            for piece in leg {
                let (peer, len) = (piece.peer as usize, piece.len as usize);
                if peer >= session.peers.len()
                    || piece.remote.saturating_add(piece.len) > targets.len_of(peer)
                    || len > room.len() - used
                {
                    return Err(damaged());
                }
                if is_mpi_off_limits && targets.entry(peer).route == Route::Window {
                    return Err(Error::Unavailable(
                        "to read for a child process, the mpi transport needs MPI_THREAD_MULTIPLE"
                            .into(),
                    ));
                }
                plan.push(peer, piece.remote, used, len);
                used += len;
            }
        }
        let outcome = session.core.transfer(&plan);
        outcome.or_else(|error| Err(arrays[0].loss_behind(&error)?.unwrap_or(error)))
    }
}

impl Live {
    fn column(&self, identity: u64) -> Option<&Targets> {
        let mut all = self.columns().map(|column| &column.targets);
        all.find(|targets| targets.identity() == identity)
    }
}

fn closed() -> Error {
    Error::Closed("the process that reads for this one has closed the store".into())
}

/// A record can be longer than any frame.
fn in_file(record: &impl Serialize) -> Result<Reply> {
    let record = Memory::from(wire::encode(record));
    let segment = Segment::new(record.len())?;
    segment.memory.copy_from(&record)?;
    Ok((record.len() as u64, Some(segment.file)))
}

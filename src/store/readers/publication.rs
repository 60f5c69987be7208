//! A publisher's side: claiming the directory, showing arrays to readers, and taking them back.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Role;
use super::approach::approach;
use super::desk::{Desk, Question, Stage};
use super::files::{Catalogue, Files, Manifest};
use crate::backoff::Backoff;
use crate::private_files::Directory;
use crate::settings::Settings;
use crate::store::add::Announcement;
use crate::store::session::Session;
use crate::transport::{Card, Exposure, local};
use crate::{Deadline, Error, Result, Transport, process, wire};

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// All ranks together ask rank 0 no more often than this.
const PAUSE_PER_RANK: Duration = Duration::from_micros(100);

pub(in crate::store) struct Publication {
    desk: Arc<Desk>,
    /// On rank 0.
    files: Option<Files>,
    mode: u32,
    shown: Mutex<Shown>,
}

#[derive(Default)]
struct Shown {
    catalogue: Catalogue,
    /// This rank's read-only regions, by serial number.
    regions: BTreeMap<u64, Vec<Exposure>>,
    next_serial: u64,
}

impl Session {
    pub(super) fn publish(&self, place: Result<(&Path, u32)>) -> Result<()> {
        const WHAT: &str = "publish()";
        let place = place.and_then(|place| self.check_place(place));
        // Before any door opens.
        (self.control).agree(WHAT, place.as_ref().map(drop).map_err(Error::clone))?;
        let (path, mode) = place?;
        let node = self.core.card().node;
        let desk = Arc::new(Desk::new(node, self.core.timeout(), mode & 0o044 != 0));
        let cards = wire::encode(&self.core.open_to_guests(desk.clone()));
        let mut publication = Publication {
            desk,
            files: None,
            mode,
            shown: Mutex::default(),
        };
        let all = self.control.all_gather(WHAT, Ok(cards))?;
        let claimed = (self.rank == 0).then(|| {
            let ranks = all
                .iter()
                .map(|cards| wire::decode(cards, "a rank's cards"));
            let manifest = Manifest {
                run: process::random_token()?,
                width: self.width,
                ranks: ranks.collect::<Result<_>>()?,
            };
            publication.files = Some(claim(path, &manifest, mode, self.core.settings())?);
            Ok(())
        });
        self.control.agree(WHAT, claimed.unwrap_or(Ok(())))?;
        let names: Vec<_> = self.arrays.lock().keys().cloned().collect();
        for name in names {
            publication.announce(self, &name)?;
        }
        publication.desk.set_stage(Stage::Open);
        self.control.agree(WHAT, Ok(()))?;
        *self.role.lock() = Role::Publisher(Arc::new(publication));
        Ok(())
    }

    fn check_place<'a>(&self, (path, mode): (&'a Path, u32)) -> Result<(&'a Path, u32)> {
        if matches!(self.role(), Role::Publisher(_)) {
            return Err(Error::Value("the store is already published".into()));
        }
        if mode > 0o777 || mode & 0o400 == 0 {
            return Err(Error::Value(format!(
                "mode must be permission bits that let the owner read, such as 0o640, not {mode:#o}"
            )));
        }
        Ok((path, mode))
    }
}

/// Puts `manifest` in the directory, in place of a dead publisher's but never of a live one's.
fn claim(path: &Path, manifest: &Manifest, mode: u32, settings: &Settings) -> Result<Files> {
    let directory = Directory::create(path, mode)?;
    let taken = |by: &str| {
        Error::System(format!(
            "{} is in use: another store is already published there{by}",
            path.display()
        ))
    };
    if let Some(earlier) = Manifest::read(&directory)? {
        let card: Card<'_> = wire::decode(&earlier.ranks[0].main, "a publisher's card")?;
        if is_alive(&earlier, &card, settings)? {
            return Err(taken(&format!(", by a job on {}", card.host)));
        }
        let (directory, run) = (directory.clone(), earlier.run);
        Files { directory, run }.remove();
    }
    let run = manifest.run;
    let files = Files { directory, run };
    match files.claim(manifest, mode)? {
        true => Ok(files),
        false => Err(taken("")),
    }
}

fn is_alive(manifest: &Manifest, first: &Card<'_>, settings: &Settings) -> Result<bool> {
    if first.node == process::node_identity()? {
        return Ok(!local::has_gone(first.identity));
    }
    let settings = Settings {
        transport: Transport::Auto,
        provider: None,
        ..settings.clone()
    };
    match approach(manifest, &settings) {
        Ok(contact) => {
            contact.core.shut_down();
            Ok(true)
        }
        Err(Error::PeerLost { .. }) => Ok(false),
        Err(error) => Err(error.context(format_args!(
            "cannot tell whether the store that a job on {} published here lives; if it does not, \
             remove the directory's nearwire-* files",
            first.host
        ))),
    }
}

impl Publication {
    /// Collective.
    pub(super) fn announce(&self, session: &Session, name: &str) -> Result<()> {
        let what = format!("publishing {name:?}");
        let mut regions = Vec::new();
        let mine = session.array(name).and_then(|live| {
            for own in live.columns().filter_map(|column| column.own.as_ref()) {
                regions.push(session.core.expose_to_guests(own)?);
            }
            let rows = live.layout.rows_of(session.rank);
            Ok(wire::encode(&Announcement {
                schema: live.facts.schema.clone(),
                note: live.facts.note.clone(),
                rows: rows.end - rows.start,
                values: regions[0].exposed().clone(),
                offsets: regions.get(1).map(|offsets| offsets.exposed().clone()),
                offsets_digest: live.offsets_digest,
            }))
        });
        let all = session.control.all_gather(&what, mine)?;
        let mut shown = self.shown.lock();
        let serial = shown.next_serial;
        shown.next_serial += 1;
        shown.regions.insert(serial, regions);
        shown.catalogue.insert(name.to_owned(), serial);
        self.desk.offer(serial);
        let written = self.files.as_ref().map_or(Ok(()), |files| {
            files.write_shards(serial, &all.iter().collect::<Vec<_>>(), self.mode)?;
            files.write_catalogue(&shown.catalogue, self.mode)
        });
        drop(shown);
        session.control.agree(&what, written)
    }

    /// Waits until readers have let go of the array: a NIC may give its keys to the next one.
    pub(super) fn retract(&self, name: &str) -> Option<Vec<Exposure>> {
        let mut shown = self.shown.lock();
        let serial = shown.catalogue.remove(name)?;
        let regions = shown.regions.remove(&serial);
        self.desk.retract(serial);
        if let Some(files) = &self.files {
            if let Err(error) = files.write_catalogue(&shown.catalogue, self.mode) {
                tracing::warn!("readers will still list {name:?}: {error}");
            }
            files.remove_shards(serial);
        }
        drop(shown);
        self.wait_until_unused(Some(serial), || true);
        regions
    }

    /// Waits for the readers for as long as `waits` says so.
    pub(super) fn close(&self, waits: impl Fn() -> bool) {
        self.desk.set_stage(Stage::Closed);
        self.files.iter().for_each(Files::remove);
        self.wait_until_unused(None, waits);
    }

    /// It ends, because a reader that speaks is told to let go, and a silent one is struck out.
    fn wait_until_unused(&self, serial: Option<u64>, waits: impl Fn() -> bool) {
        let backoff = Backoff::new(SHORTEST_PAUSE, LONGEST_PAUSE);
        let deadline = Deadline::after(self.desk.patience() * 3);
        while waits() && self.desk.is_in_use(serial) && backoff.pause(&deadline) == Ok(true) {}
    }

    pub(super) fn wait_for_readers(&self, session: &Session, count: u64) -> Result<()> {
        let (core, question) = (&session.core, Question::HaveLeft(count));
        // MPI carries no questions, so there the other ranks wait for rank 0.
        let over_mpi = core.communicator().is_some();
        let have_left = || match session.rank {
            0 => Ok(self.desk.decide(&question)),
            _ if over_mpi => Ok(true),
            _ => question.ask(core, &session.peers, 0, core.timeout()),
        };
        let longest = LONGEST_PAUSE.max(PAUSE_PER_RANK * session.peers.len() as u32);
        let (backoff, never) = (
            Backoff::new(longest / 8, longest),
            Deadline::after(Duration::MAX),
        );
        while !have_left()? {
            session.check_open()?;
            backoff.pause(&never)?;
        }
        match over_mpi {
            true => session.control.agree("wait_for_readers()", Ok(())),
            false => Ok(()),
        }
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        self.close(|| false);
    }
}

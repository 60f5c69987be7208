//! The flights of a read of several fields: first the offsets of ragged rows, and then whatever has
//! not come with those.

use super::batch::{Batch, MOST_SPANS, Source};
use super::counting::Call;
use super::ragged::{self, Extents};
use super::read::{Answer, Checked};
use super::rows::Rows;
use crate::Result;
use crate::counters::Kind;
use crate::engine::Core;
use crate::memory::Memory;
use crate::transport::enclosure::Enclosure;
use crate::transport::{Direction, Route};

pub(super) fn fetch(kind: Kind, fields: &[Checked], rows: &Rows<'_>) -> Result<Vec<Answer>> {
    let first = &*fields[0].live;
    // Only a plain read can be known to be quick.
    let bytes = match fields {
        [only] if !only.is_ragged() => only.runs.bytes().saturating_mul(rows.count()),
        _ => usize::MAX,
    };
    let call = Call::begin(kind, first, rows.count(), bytes);
    first.with_failover(|| {
        let share = |field| Share {
            field,
            twin: None,
            extents: None,
            early: None,
        };
        let mut fetch = Fetch {
            core: &first.core,
            rows,
            source: Source::for_reading(first),
            shares: fields.iter().map(share).collect(),
        };
        let enclosures = fetch.locate()?;
        fetch.complete(enclosures, call)
    })
}

struct Fetch<'a> {
    core: &'a Core,
    rows: &'a Rows<'a>,
    source: Source,
    shares: Vec<Share<'a>>,
}

/// A field, and what the first flight brought for it.
struct Share<'a> {
    field: &'a Checked,
    /// An earlier field whose offsets serve for it too, as those of a graph's nodes do.
    twin: Option<usize>,
    /// Where its rows lie, if they are ragged.
    extents: Option<Extents<'a>>,
    /// Its fixed rows.
    early: Option<Memory>,
}

impl<'a> Fetch<'a> {
    /// Finds the extents of every ragged field.
    fn locate(&mut self) -> Result<Vec<Enclosure>> {
        // A plan has room for all enclosed rows at once.
        let welcome = self.rows.count().saturating_mul(self.shares.len()) < MOST_SPANS
            && self.wanted().all(|share| share.field.may_be_enclosed());
        // Owners enclose the values of an array only with its own offsets.
        for at in (1..self.shares.len()).filter(|_| !welcome) {
            let field = self.shares[at].field;
            self.shares[at].twin =
                (self.shares[..at].iter()).position(|it| it.field.is_twin(field));
        }
        let enclosures = self.read_offsets(welcome)?;
        for at in 1..self.shares.len() {
            let Share { field, twin, .. } = self.shares[at];
            if let Some(extents) = twin.and_then(|twin| self.shares[twin].extents.as_ref()) {
                self.shares[at].extents = Some(extents.of_twin(&field.live)?);
            }
        }
        Ok(enclosures)
    }

    /// The first flight, if one is needed. If all ragged values are `welcome` it can be the only
    /// one, so fixed rows go with it.
    fn read_offsets(&mut self, welcome: bool) -> Result<Vec<Enclosure>> {
        let (rows, source) = (self.rows, self.source);
        if let (Source::Home, Rows::List(list)) = (source, rows)
            && (self.wanted()).all(|share| ragged::are_mapped(&share.field.live))
        {
            for share in self.wanted() {
                share.extents = Some(Extents::of_mapped(&share.field.live, list)?);
            }
            return Ok(Vec::new());
        }
        let pairs = self.wanted().map(|_| ragged::room_for_pairs(rows));
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        if pairs.is_empty() {
            return Ok(Vec::new());
        }
        for Share { field, early, .. } in &mut self.shares {
            if welcome && !field.is_ragged() && field.is_on_hosts() {
                *early = Some(field.settle(rows.count())?);
            }
        }
        let mut batch = Batch::new(self.core, Direction::Read);
        let mut owners = Vec::with_capacity(pairs.len());
        // First, so that the number of an enclosure's leg is that of its ragged field.
        for (share, pairs) in self.wanted().zip(&pairs) {
            let wanted = (&*share.field.live, source, rows);
            owners.push(ragged::add_pairs(&mut batch, wanted, pairs, welcome)?);
        }
        for Share { field, early, .. } in &self.shares {
            if let Some(values) = early.as_ref().filter(|values| !values.is_empty()) {
                batch.add_rows(&field.live, source, rows, &field.runs, values)?;
            }
        }
        batch.flush()?;
        let enclosures = batch.plan.enclosures.take();
        for ((share, ranks), pairs) in self.wanted().zip(owners).zip(&pairs) {
            share.extents = Some(Extents::new(&share.field.live, ranks, pairs.to_vec()?)?);
        }
        Ok(enclosures)
    }

    /// The last flight, which may have nothing left to fetch.
    fn complete(mut self, enclosures: Vec<Enclosure>, call: Call<'_>) -> Result<Vec<Answer>> {
        let mut answers = Vec::with_capacity(self.shares.len());
        for share in &self.shares {
            let count = (share.extents.as_ref()).map_or(self.rows.count(), Extents::elements);
            answers.push(Answer {
                values: (share.early.clone()).map_or_else(|| share.field.settle(count), Ok)?,
                offsets: None,
            });
        }
        let mut batch = Batch::new(self.core, Direction::Read);
        if !enclosures.is_empty() {
            let mut legs: Vec<_> = (self.shares.iter_mut().zip(&answers))
                .filter_map(|(share, answer)| Some((share.extents.as_mut()?, &answer.values)))
                .collect();
            // Their buffers are free again before anything else is asked for.
            for enclosure in enclosures {
                ragged::place_enclosed(&mut batch, &enclosure, &mut legs)?;
            }
        }
        let results = || self.shares.iter().zip(answers.iter().map(|it| &it.values));
        for (share, values) in results() {
            let Checked { live, runs, .. } = share.field;
            match &share.extents {
                _ if values.is_empty() || share.early.is_some() => {}
                Some(extents) => extents.add_values(&mut batch, runs, values)?,
                None => batch.add_rows(live, self.source, self.rows, runs, values)?,
            }
        }
        let sizes = results().map(|(share, values)| (&*share.field.live, values.len()));
        batch.finish(call, sizes)?;
        for (answer, share) in answers.iter_mut().zip(self.shares) {
            answer.offsets = share.extents.map(|extents| extents.offsets);
        }
        Ok(answers)
    }

    /// Those whose offsets have to be read.
    fn wanted(&mut self) -> impl Iterator<Item = &mut Share<'a>> {
        (self.shares.iter_mut()).filter(|share| share.field.is_ragged() && share.twin.is_none())
    }
}

impl Checked {
    fn is_ragged(&self) -> bool {
        self.live.offsets.is_some()
    }

    fn is_twin(&self, other: &Self) -> bool {
        self.is_ragged()
            && other.is_ragged()
            && self.live.offsets_digest == other.live.offsets_digest
    }

    fn is_on_hosts(&self) -> bool {
        self.destination.is_on_host() && !self.live.values.targets.has_gpu()
    }

    /// Whether whole values come from owners who are asked, with no GPU at either end.
    fn may_be_enclosed(&self) -> bool {
        self.live.values.targets.far_route() == Some(Route::AskFar)
            && self.is_on_hosts()
            && self.runs.len == self.live.facts.schema.row_bytes()
    }

    /// The memory for `count` rows, or elements of ragged rows.
    fn settle(&self, count: usize) -> Result<Memory> {
        (self.destination).settle(self.live.size_of(count, &self.runs)?)
    }
}

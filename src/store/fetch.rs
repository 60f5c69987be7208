//! The flights of a read of several fields: first the offsets of ragged rows, and then whatever has
//! not come with those.

use super::batch::{Batch, MOST_SPANS, Source};
use super::counting::Call;
use super::ragged::{self, Extents};
use super::read::{Answer, Checked};
use super::rows::Rows;
use crate::Result;
use crate::counters::Kind;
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
        let mut fetch = Fetch {
            fields,
            rows,
            source: Source::for_reading(first),
            early: Vec::new(),
            extents: Vec::with_capacity(fields.iter().filter(|it| it.is_ragged()).count()),
            enclosures: Vec::new(),
        };
        if fields.iter().any(Checked::is_ragged) {
            fetch.locate()?;
        }
        fetch.complete(call)
    })
}

struct Fetch<'a> {
    fields: &'a [Checked],
    rows: &'a Rows<'a>,
    source: Source,
    /// By field, the values of fixed rows that came with the first flight. It may be empty.
    early: Vec<Option<Memory>>,
    /// For each ragged field.
    extents: Vec<Extents<'a>>,
    enclosures: Vec<Enclosure>,
}

impl<'a> Fetch<'a> {
    /// The first flight. If owners may enclose all ragged values it can be the only one, so fixed
    /// rows go with it.
    fn locate(&mut self) -> Result<()> {
        let (fields, rows, source) = (self.fields, self.rows, self.source);
        let ragged = || fields.iter().filter(|field| field.is_ragged());
        if let (Source::Home, Rows::List(list)) = (source, rows)
            && ragged().all(|field| ragged::are_mapped(&field.live))
        {
            for field in ragged() {
                self.extents.push(Extents::of_mapped(&field.live, list)?);
            }
            return Ok(());
        }
        // A plan has room for all enclosed rows at once.
        let welcome = rows.count().saturating_mul(fields.len()) < MOST_SPANS
            && ragged().all(Checked::may_be_enclosed);
        if welcome {
            let early = fields.iter().map(|field| {
                let is_early = !field.is_ragged() && field.is_on_hosts();
                is_early.then(|| field.settle(rows.count())).transpose()
            });
            self.early = early.collect::<Result<_>>()?;
        }
        let pairs = ragged().map(|_| ragged::room_for_pairs(rows));
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        let core = &fields[0].live.core;
        let mut batch = Batch::new(core, Direction::Read, rows.count() * pairs.len());
        let mut owners = Vec::with_capacity(pairs.len());
        // First, so that the number of an enclosure's leg is that of its extents.
        for (field, pairs) in ragged().zip(&pairs) {
            let wanted = (&*field.live, source, rows);
            owners.push(ragged::add_pairs(&mut batch, wanted, pairs, welcome)?);
        }
        for (field, values) in fields.iter().zip(&self.early) {
            if let Some(values) = values.as_ref().filter(|values| !values.is_empty()) {
                batch.add_rows(&field.live, source, rows, &field.runs, values)?;
            }
        }
        batch.flush()?;
        self.enclosures = batch.plan.enclosures.take();
        for ((field, ranks), pairs) in ragged().zip(owners).zip(&pairs) {
            (self.extents).push(Extents::new(&field.live, ranks, pairs.to_vec()?)?);
        }
        Ok(())
    }

    /// The last flight, which may have nothing left to fetch.
    fn complete(self, call: Call<'_>) -> Result<Vec<Answer>> {
        let (fields, rows, mut extents) = (self.fields, self.rows, self.extents);
        let early = |at: usize| self.early.get(at).and_then(Option::as_ref);
        let mut elements = extents.iter().map(Extents::elements);
        let mut answers = Vec::with_capacity(fields.len());
        for (at, field) in fields.iter().enumerate() {
            let count = field.is_ragged().then(|| elements.next()).flatten();
            let values = match early(at) {
                Some(values) => values.clone(),
                None => field.settle(count.unwrap_or(rows.count()))?,
            };
            answers.push(Answer {
                values,
                offsets: None,
            });
        }
        let results = || fields.iter().zip(answers.iter().map(|it| &it.values));
        let core = &fields[0].live.core;
        let mut batch = Batch::new(core, Direction::Read, rows.count() * fields.len());
        if !self.enclosures.is_empty() {
            let ragged = results().filter(|(field, _)| field.is_ragged());
            let ragged: Vec<_> = ragged.map(|(_, values)| values).collect();
            // Their buffers are free again before anything else is asked for.
            for enclosure in self.enclosures {
                ragged::place_enclosed(&mut batch, &enclosure, &mut extents, &ragged)?;
            }
        }
        let mut extents_of = extents.iter();
        for (at, (field, values)) in results().enumerate() {
            match field.is_ragged().then(|| extents_of.next()).flatten() {
                _ if values.is_empty() || early(at).is_some() => {}
                Some(extents) => extents.add_values(&mut batch, &field.runs, values)?,
                None => batch.add_rows(&field.live, self.source, rows, &field.runs, values)?,
            }
        }
        batch.finish(
            call,
            results().map(|(it, values)| (&*it.live, values.len())),
        )?;
        let offsets: Vec<_> = extents.into_iter().map(|it| it.offsets).collect();
        let ragged = (fields.iter().zip(&mut answers)).filter(|(field, _)| field.is_ragged());
        for ((_, answer), offsets) in ragged.zip(offsets) {
            answer.offsets = Some(offsets);
        }
        Ok(answers)
    }
}

impl Checked {
    fn is_ragged(&self) -> bool {
        self.live.offsets.is_some()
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

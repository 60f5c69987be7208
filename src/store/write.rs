//! Writing rows, to every copy of an array.

use std::collections::HashSet;

use super::array::{Live, RawArray};
use super::batch::{Batch, Source};
use super::counting::Call;
use super::rows::Rows;
use crate::Result;
use crate::counters::Kind;
use crate::memory::Memory;
use crate::transport::Direction;

impl RawArray {
    /// Overwrites `rows` with `values`. Of several for one row the last wins, as in NumPy.
    pub fn write(&self, rows: &Rows<'_>, values: &Memory) -> Result<()> {
        let live = self.live()?;
        let runs = live.check(rows, &[])?;
        live.check_buffer("rows", values, live.fixed_size(rows, &runs)?)?;
        let call = Call::begin(Kind::Write, &live, rows.count(), values.len());
        let last = match rows {
            Rows::List(_) => Some(last_mentions(&live, rows)?),
            Rows::Stride(_) => None,
        };
        let mut batch = Batch::new(&live.core, Direction::Write);
        for source in live.layout.copies().map(Source::Copy) {
            let Some(last) = &last else {
                batch.add_rows(&live, source, rows, &runs, values)?;
                continue;
            };
            batch.begin(&live.values.targets, values);
            for &(position, row) in last.iter().rev() {
                let place = source.find(&live, row);
                let remote = place.row * runs.len as u64;
                batch.push(place.rank, remote, position * runs.len, runs.len)?;
            }
        }
        batch.finish(call, [(&*live, values.len())])
    }
}

/// Each row once, with its last position, from the back. A NIC keeps no order among writes.
fn last_mentions(live: &Live, rows: &Rows<'_>) -> Result<Vec<(usize, u64)>> {
    let mut seen = HashSet::with_capacity(rows.count());
    let mut last = Vec::with_capacity(rows.count());
    for position in (0..rows.count()).rev() {
        let row = rows.at(position, &live.facts.name, live.facts.len)?;
        if seen.insert(row) {
            last.push((position, row));
        }
    }
    Ok(last)
}

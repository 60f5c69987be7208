//! The reads that keep ahead of one loop. What the loop's own thread does for them is not hidden,
//! and finds the caches cold. So it only takes hold of the arrays, and a worker does the rest.

use std::sync::Arc;

use super::array::RawArray;
use super::fetch::fetch;
use super::read::{self, Answer, Checked, Destination, Field};
use super::ring::Ring;
use super::rows::{Rows, Runs, Stride};
use crate::Result;
use crate::counters::Kind;
use crate::engine::{Due, Job};

/// Reads one batch after another, into a ring of buffers.
pub struct Feed {
    /// Each array, and what is taken of its rows.
    arrays: Vec<(RawArray, Runs)>,
    ring: Arc<Ring>,
}

impl Feed {
    /// For a part of the rows of each of `arrays`, with up to `buffers` for each.
    pub fn new(arrays: Vec<(RawArray, Vec<Stride>)>, buffers: usize) -> Result<Self> {
        let field = |(array, part): &(RawArray, Vec<Stride>)| Field {
            array: array.clone(),
            part: part.clone(),
            destination: Destination::New(None),
        };
        let no_rows = Rows::Stride(Stride::run(0, 0));
        let checked = read::check(arrays.iter().map(field).collect(), &no_rows)?;
        Ok(Self {
            arrays: (arrays.into_iter().zip(checked))
                .map(|((array, _), field)| (array, field.runs))
                .collect(),
            ring: Arc::new(Ring::new(buffers)),
        })
    }

    /// Whether a start returns at once, and does not itself read.
    #[inline]
    pub fn has_workers(&self) -> bool {
        self.arrays[0].0.has_workers()
    }

    /// Starts a read of `rows` into host memory. A wrong index fails the job.
    #[inline]
    pub fn start(&self, rows: Rows<'static>) -> Result<Job<Vec<Answer>>> {
        let mut fields = Vec::with_capacity(self.arrays.len());
        for (array, runs) in &self.arrays {
            fields.push(Checked {
                live: array.live()?,
                runs: runs.clone(),
                destination: Destination::New(None),
            });
        }
        self.spawn(fields, rows)
    }

    /// Starts a read of `fields`, which stand in for its own.
    pub fn start_fields(
        &self,
        fields: Vec<Field>,
        rows: Rows<'static>,
    ) -> Result<Job<Vec<Answer>>> {
        self.spawn(read::check(fields, &rows)?, rows)
    }

    #[inline]
    fn spawn(&self, fields: Vec<Checked>, rows: Rows<'static>) -> Result<Job<Vec<Answer>>> {
        // A slow read must not keep the other buffers of a feed that has been dropped.
        let ring = Arc::downgrade(&self.ring);
        read::spawn(Due::Later, fields, move |fields| {
            for field in &*fields {
                rows.check(&field.live.facts.name, field.live.facts.len)?;
            }
            ring.upgrade().inspect(|ring| ring.offer(fields));
            let answers = fetch(Kind::Prefetch, fields, &rows)?;
            ring.upgrade().inspect(|ring| ring.keep(&answers));
            Ok(answers)
        })
    }
}

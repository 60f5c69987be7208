//! Carries out a plan: other nodes first, so that their round trips overlap the copies here.

use std::ptr::with_exposed_provenance_mut;

use super::Core;
use crate::transport::copy::{Run, copy_runs};
use crate::transport::{Direction, Plan, Route, Span, local, mpi, quarantine};
use crate::{Deadline, Error, Result};

/// A plan's spans, by route.
#[derive(Default)]
struct Sorted {
    mapped: Vec<Run>,
    cross_process: Vec<Span>,
    ask_near: Vec<Span>,
    ask_far: Vec<Span>,
    one_sided: Vec<Span>,
    window: Vec<Span>,
}

impl Sorted {
    #[inline]
    fn new(plan: &Plan<'_>) -> Result<Self> {
        let mut sorted = Self::default();
        let is_read = plan.direction == Direction::Read;
        let count = plan.spans().len();
        for span in plan.spans() {
            let entry = plan.leg(span).targets.entry(span.peer as usize);
            if !is_read && !entry.writable {
                let owner = plan.peers().describe(span.peer as usize);
                return Err(Error::Value(format!("the shard of {owner} is read-only")));
            }
            let spans = match entry.route {
                Route::Mapped => {
                    let there = with_exposed_provenance_mut((entry.address + span.remote) as usize);
                    let here = plan.local(span);
                    let (from, to) = if is_read {
                        (there, here)
                    } else {
                        (here, there)
                    };
                    let len = span.len;
                    push(&mut sorted.mapped, Run { from, to, len }, count);
                    continue;
                }
                Route::CrossProcess if is_read => &mut sorted.cross_process,
                // Only its owner knows that a private buffer is still there to be written.
                Route::CrossProcess | Route::AskNear => &mut sorted.ask_near,
                Route::AskFar => &mut sorted.ask_far,
                Route::OneSided => &mut sorted.one_sided,
                Route::Window => &mut sorted.window,
            };
            push(spans, *span, count);
        }
        Ok(sorted)
    }
}

/// Allocates once, and only for the routes that are used.
#[inline(always)]
fn push<T>(list: &mut Vec<T>, item: T, most: usize) {
    if list.len() == list.capacity() {
        list.reserve_exact(most);
    }
    list.push(item);
}

impl Core {
    /// Moves every span of `plan`, and returns when the bytes are visible.
    pub(crate) fn transfer(&self, plan: &Plan<'_>) -> Result<()> {
        if plan.spans().is_empty() {
            return Ok(());
        }
        if self.is_child() {
            return self.transfer_as_child(plan);
        }
        let mut legs = plan.legs().iter();
        if legs.any(|leg| leg.memory.device().is_some() || leg.targets.has_gpu()) {
            return self.transfer_with_gpu(plan);
        }
        self.transfer_on_host(plan)
    }

    /// For spans whose buffers are on the host, as are their regions if those are mapped.
    #[inline]
    pub(super) fn transfer_on_host(&self, plan: &Plan<'_>) -> Result<()> {
        quarantine::check(plan)?;
        let sorted = Sorted::new(plan)?;
        // SAFETY: spans lie inside their buffers and regions, which are host memory here. The
        // targets keep the mappings, and callers refuse a buffer that overlaps its own shard.
        let copy_mapped = || unsafe { copy_runs(&sorted.mapped) };
        if sorted.mapped.len() == plan.spans().len() {
            copy_mapped();
            return Ok(());
        }
        self.service.check_open()?;
        let deadline = Deadline::after(self.timeout());
        let is_far = !sorted.one_sided.is_empty() || !sorted.ask_far.is_empty();
        let fabric = self.fabric.as_ref().filter(|_| is_far);
        let mut flight = fabric.map(|fabric| fabric.launch(plan, sorted.one_sided, sorted.ask_far));
        let mut ask_near = sorted.ask_near;
        let mapped_bytes = || sorted.mapped.iter().map(|run| run.len).sum::<usize>();
        if let Some(flight) = &mut flight
            && (!ask_near.is_empty()
                || !sorted.cross_process.is_empty()
                || mapped_bytes() > LONG_COPY)
        {
            flight.look_away();
        }
        copy_mapped();
        let near = local::read_across(plan, sorted.cross_process, &deadline).and_then(|left| {
            ask_near.extend(left);
            local::ask(plan, ask_near, &deadline)?;
            mpi::transfer(plan, &sorted.window)
        });
        match flight {
            // Finished even after an error here, so that the buffer comes back free.
            Some(flight) if near != Err(Error::Interrupted) => near.and(flight.finish(&deadline)),
            _ => near,
        }
    }
}

/// Peers are not kept waiting while more than this is copied.
const LONG_COPY: usize = 1 << 20;

//! An owner that is asked for the offsets of ragged rows encloses their values, if all of those
//! fit in its reply. That spares the reader its second round trip.
//!
//! The payload of such a request is a list of [`Asked`]. The reply is that of a plain read,
//! followed by the values of every pair in turn, or by nothing.
#![forbid(unsafe_code)]

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::request::{Request, Wanted};
use super::{Plan, Span, Targets};
use crate::counters::NicCounters;
use crate::memory::Memory;

/// The first element of a ragged row, and the one after its last.
pub(crate) type Pair = [u64; 2];

/// What the pairs of a leg point into.
#[derive(Clone, Copy)]
pub(crate) struct Values<'a> {
    pub targets: &'a Targets,
    pub element_bytes: usize,
}

/// Values that came with their offsets.
pub(crate) struct Enclosure {
    /// The spans of those offsets, in the order of the values.
    pub pairs: Vec<Span>,
    pub values: Memory,
    /// The NIC that carried them.
    pub nic: Arc<NicCounters>,
}

/// What is wanted for the request's next `records`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Asked {
    records: u64,
    region: u64,
    /// 0 if they are no pairs, or no values are wanted.
    element_bytes: u64,
}

/// What to ask of the owner of `spans`, which is nothing unless values are wanted for some.
pub(super) fn asked(plan: &Plan<'_>, spans: &[Span]) -> Vec<Asked> {
    if plan.legs().iter().all(|leg| leg.values.is_none()) {
        return Vec::new();
    }
    let legs = spans.chunk_by(|span, next| span.leg == next.leg);
    let asked = legs.map(|spans| {
        let (values, peer) = (plan.leg(&spans[0]).values, spans[0].peer as usize);
        Asked {
            records: spans.len() as u64,
            region: values.map_or(0, |values| values.targets.entry(peer).region),
            element_bytes: values.map_or(0, |values| values.element_bytes as u64),
        }
    });
    let asked: Vec<_> = asked.collect();
    match asked.iter().any(|asked| asked.element_bytes > 0) {
        true => asked,
        false => Vec::new(),
    }
}

/// The values that `request` asks for, given what was `read` for its records. `None` if the
/// request or the offsets make no sense.
pub(crate) fn wanted(request: &Request<'_>, mut read: &[u8]) -> Option<Vec<Wanted>> {
    let (mut records, mut values) = (request.wanted(), Vec::with_capacity(request.wanted().len()));
    for asked in request.payload.chunks(size_of::<Asked>()) {
        let asked: Asked = bytemuck::try_pod_read_unaligned(asked).ok()?;
        for _ in 0..asked.records {
            let pairs;
            (pairs, read) = read.split_at_checked(records.next()?.len as usize)?;
            if asked.element_bytes == 0 {
                continue;
            }
            for pair in pairs.chunks(size_of::<Pair>()) {
                let [start, end]: Pair = bytemuck::try_pod_read_unaligned(pair).ok()?;
                values.push(Wanted {
                    region: asked.region,
                    offset: start.checked_mul(asked.element_bytes)?,
                    len: end.checked_sub(start)?.checked_mul(asked.element_bytes)?,
                });
            }
        }
    }
    Some(values)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::request::Kind;

    fn wanted_of(lens: &[u64], asked: &[[u64; 3]], read: &[u64]) -> Option<Vec<[u64; 3]>> {
        let records: Vec<_> = lens
            .iter()
            .map(|&len| bytemuck::cast([0, 0, len]))
            .collect();
        let request = Request::new(Kind::ReadRagged, 0, &records, bytemuck::cast_slice(asked));
        let values = wanted(&request, bytemuck::cast_slice(read))?;
        Some(values.into_iter().map(bytemuck::cast).collect())
    }

    #[test]
    fn each_pair_of_a_record_names_values_and_other_records_are_passed_over() {
        let values = wanted_of(
            &[32, 8, 16],
            &[[1, 7, 4], [1, 0, 0], [1, 9, 2]],
            &[1, 3, 5, 5, 99, 0, 6],
        );
        assert_eq!(values.unwrap(), [[7, 4, 8], [7, 20, 0], [9, 0, 12]]);
    }

    #[test]
    fn nothing_is_enclosed_for_offsets_or_requests_that_make_no_sense() {
        assert_eq!(wanted_of(&[16], &[[1, 7, 4]], &[3, 1]), None);
        assert_eq!(wanted_of(&[16], &[[1, 7, 4]], &[0, u64::MAX]), None);
        assert_eq!(wanted_of(&[8], &[[1, 7, 4]], &[0]), None);
        assert_eq!(wanted_of(&[16], &[[u64::MAX, 7, 0]], &[0, 1]), None);
    }
}

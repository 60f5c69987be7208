//! An owner that is asked for the offsets of ragged rows encloses their values, if all of those
//! fit in the room that the reader offers. That spares the second round trip.
//!
//! The payload of such a request is the most bytes to enclose, as a `u64`, and a list of [`Wish`].
//! The reply is that of a plain read, followed by the values of every pair in turn, or by nothing.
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
struct Wish {
    records: u64,
    region: u64,
    /// 0 if they are no pairs, or no values are wanted.
    element_bytes: u64,
}

/// Whether values are wanted for any of `spans`.
pub(super) fn is_welcome(plan: &Plan<'_>, spans: &[Span]) -> bool {
    // The legs first, since most plans have many spans and want no values.
    plan.legs().iter().any(|leg| leg.values.is_some())
        && spans.iter().any(|span| plan.leg(span).values.is_some())
}

/// The payload that asks the owner of `spans` for up to `room` bytes.
pub(super) fn payload(plan: &Plan<'_>, spans: &[Span], room: usize) -> Vec<u8> {
    let values = |spans: &[Span]| plan.leg(&spans[0]).values;
    let mut payload = (room as u64).to_ne_bytes().to_vec();
    for spans in spans.chunk_by(|span, next| span.leg == next.leg) {
        let peer = spans[0].peer as usize;
        payload.extend(bytemuck::bytes_of(&Wish {
            records: spans.len() as u64,
            region: values(spans).map_or(0, |values| values.targets.entry(peer).region),
            element_bytes: values(spans).map_or(0, |values| values.element_bytes as u64),
        }));
    }
    payload
}

/// The values that `request` asks for, given what was `read` for its records. `None` if they are
/// too many, or if the request or the offsets make no sense.
pub(crate) fn wanted(request: &Request<'_>, mut read: &[u8]) -> Option<Vec<Wanted>> {
    let (room, wishes) = request.payload.split_first_chunk()?;
    let (mut room, mut records) = (u64::from_ne_bytes(*room), request.wanted());
    let mut values = Vec::with_capacity(records.len());
    for wish in wishes.chunks(size_of::<Wish>()) {
        let wish: Wish = bytemuck::try_pod_read_unaligned(wish).ok()?;
        for _ in 0..wish.records {
            let pairs;
            (pairs, read) = read.split_at_checked(records.next()?.len as usize)?;
            if wish.element_bytes == 0 {
                continue;
            }
            for pair in pairs.chunks(size_of::<Pair>()) {
                let [start, end]: Pair = bytemuck::try_pod_read_unaligned(pair).ok()?;
                let len = end.checked_sub(start)?.checked_mul(wish.element_bytes)?;
                room = room.checked_sub(len)?;
                values.push(Wanted {
                    region: wish.region,
                    offset: start.checked_mul(wish.element_bytes)?,
                    len,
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

    const ROOM: u64 = 20;

    fn wanted_of(lens: &[u64], wishes: &[[u64; 3]], read: &[u64]) -> Option<Vec<[u64; 3]>> {
        let records: Vec<_> = lens
            .iter()
            .map(|&len| bytemuck::cast([0, 0, len]))
            .collect();
        let payload = [&[ROOM], wishes.as_flattened()].concat();
        let request = Request::new(
            Kind::ReadRagged,
            0,
            &records,
            bytemuck::cast_slice(&payload),
        );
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
    fn nothing_is_enclosed_beyond_the_readers_room() {
        assert!(wanted_of(&[32], &[[1, 7, 1]], &[0, ROOM, 4, 4]).is_some());
        assert_eq!(wanted_of(&[32], &[[1, 7, 1]], &[0, ROOM, 4, 5]), None);
    }

    #[test]
    fn nothing_is_enclosed_for_offsets_or_requests_that_make_no_sense() {
        assert_eq!(wanted_of(&[16], &[[1, 7, 4]], &[3, 1]), None);
        assert_eq!(wanted_of(&[16], &[[1, 7, 4]], &[0, u64::MAX]), None);
        assert_eq!(wanted_of(&[8], &[[1, 7, 4]], &[0]), None);
        assert_eq!(wanted_of(&[16], &[[u64::MAX, 7, 0]], &[0, 1]), None);
    }
}

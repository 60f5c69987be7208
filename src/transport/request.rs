//! Requests to an owner, the same on every transport: their format, and how spans are bundled.
//!
//! A request is a [`Header`], the sender's endpoint name, `count` [`Wanted`] records and a payload.
//! A read is answered with its bytes, anything else with one byte, and a refusal with none.
#![forbid(unsafe_code)]

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::{Direction, Plan, Span};
use crate::wire;

/// The most bytes of rows in a request, or in a reply that is gathered.
pub(crate) const CHUNK: usize = 512 << 10;
/// Keeps a request for reads below the size at which providers add a round trip.
const MOST_WANTED: usize = 640;
/// The longest request.
pub(crate) const MESSAGE_BYTES: usize = CHUNK + (16 << 10);
/// A span of this size travels alone, which spares it a copy at each end.
pub(crate) const LONE: usize = 48 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Read,
    Write,
    Notify,
    /// Asks for a shorter route to a region, within a node.
    Open,
    /// A piece of a control message. It is not answered.
    Letter,
    /// The last piece of one.
    LastLetter,
    /// Makes its connection a child's line, within a node.
    Relay,
    /// A read of offsets, to which the owner may add an [enclosure](super::enclosure).
    ReadRagged,
}

const KINDS: [Kind; 8] = [
    Kind::Read,
    Kind::Write,
    Kind::Notify,
    Kind::Open,
    Kind::Letter,
    Kind::LastLetter,
    Kind::Relay,
    Kind::ReadRagged,
];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    version: u8,
    kind: u8,
    name_len: u8,
    _unused: u8,
    count: u32,
    secret: u64,
    tag: u64,
}

/// Bytes of a region.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Wanted {
    pub region: u64,
    pub offset: u64,
    pub len: u64,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Request<'a> {
    pub kind: Kind,
    /// The recipient's.
    pub secret: u64,
    /// Marks the reply. In a letter, the sender's rank and the letter's number.
    pub tag: u64,
    /// Where the reply goes, on a fabric.
    pub sender: &'a [u8],
    wanted: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> Request<'a> {
    pub fn new(kind: Kind, secret: u64, wanted: &'a [Wanted], payload: &'a [u8]) -> Self {
        Self {
            kind,
            secret,
            tag: 0,
            sender: &[],
            wanted: bytemuck::cast_slice(wanted),
            payload,
        }
    }

    /// `None` unless the bytes, which may come from anybody, are a request of our version.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, rest) = bytes.split_at_checked(size_of::<Header>())?;
        let header: Header = bytemuck::pod_read_unaligned(header);
        let (sender, rest) = rest.split_at_checked(header.name_len.into())?;
        let (wanted, payload) =
            rest.split_at_checked(header.count as usize * size_of::<Wanted>())?;
        Some(Self {
            kind: *KINDS
                .get(usize::from(header.kind))
                .filter(|_| header.version == wire::VERSION)?,
            secret: header.secret,
            tag: header.tag,
            sender,
            wanted,
            payload,
        })
    }

    /// Hands the request's bytes to `append`, piece by piece.
    pub fn encode(&self, mut append: impl FnMut(&[u8])) {
        let header = Header {
            version: wire::VERSION,
            kind: self.kind as u8,
            name_len: u8::try_from(self.sender.len()).expect("endpoint names are short"),
            _unused: 0,
            count: self.wanted().len() as u32,
            secret: self.secret,
            tag: self.tag,
        };
        for piece in [
            bytemuck::bytes_of(&header),
            self.sender,
            self.wanted,
            self.payload,
        ] {
            append(piece);
        }
    }

    pub fn wanted(&self) -> impl ExactSizeIterator<Item = Wanted> + 'a {
        let records = self.wanted.chunks_exact(size_of::<Wanted>());
        records.map(bytemuck::pod_read_unaligned)
    }
}

/// The spans of one request.
#[derive(Debug, Clone)]
pub(crate) struct Bundle {
    pub peer: usize,
    spans: Range<usize>,
    pub bytes: usize,
    /// How many requests to this peer come before it.
    turn: usize,
}

/// Spans, grouped into requests that take turns among their peers.
#[derive(Debug, Default)]
pub(crate) struct Bundles {
    spans: Vec<Span>,
    pub list: Vec<Bundle>,
}

impl Bundles {
    /// A span that travels alone is cut at `longest(span)`, which is at least [`CHUNK`].
    pub fn new(mut spans: Vec<Span>, longest: impl Fn(&Span) -> usize) -> Self {
        if spans.iter().any(|span| span.len > CHUNK) {
            spans = spans
                .iter()
                .flat_map(|span| span.pieces(longest(span)))
                .collect();
        }
        if !spans.is_sorted_by_key(|span| span.peer) {
            spans.sort_by_key(|span| span.peer);
        }
        let mut list: Vec<Bundle> = Vec::new();
        let mut has_room = false;
        for (index, span) in spans.iter().enumerate() {
            let last = list
                .last_mut()
                .filter(|last| last.peer == span.peer as usize);
            match last {
                Some(last)
                    if has_room
                        && span.len < LONE
                        && last.bytes + span.len <= CHUNK
                        && last.spans.len() < MOST_WANTED =>
                {
                    last.spans.end += 1;
                    last.bytes += span.len;
                }
                _ => {
                    let turn = last.map_or(0, |last| last.turn + 1);
                    list.push(Bundle {
                        peer: span.peer as usize,
                        spans: index..index + 1,
                        bytes: span.len,
                        turn,
                    });
                }
            }
            has_room = span.len < LONE;
        }
        list.sort_by_key(|bundle| bundle.turn);
        Self { spans, list }
    }

    /// How many peers are asked.
    pub fn peers(&self) -> usize {
        self.list.partition_point(|bundle| bundle.turn == 0)
    }

    pub fn spans(&self, bundle: &Bundle) -> &[Span] {
        &self.spans[bundle.spans.clone()]
    }

    /// What `bundle` asks for, and with which kind of request.
    pub fn wanted(&self, plan: &Plan<'_>, bundle: &Bundle) -> (Kind, Vec<Wanted>) {
        let wanted = self.spans(bundle).iter().map(|span| Wanted {
            region: plan.leg(span).targets.entry(bundle.peer).region,
            offset: span.remote,
            len: span.len as u64,
        });
        let kind = match plan.direction {
            Direction::Read => Kind::Read,
            Direction::Write => Kind::Write,
        };
        (kind, wanted.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_survives_the_wire_and_no_prefix_of_its_head_parses() {
        let wanted = [Wanted {
            region: 7,
            offset: 8,
            len: 3,
        }];
        let mut request = Request::new(Kind::Write, 99, &wanted, b"abc");
        (request.tag, request.sender) = (5, b"name");
        let mut bytes = Vec::new();
        request.encode(|piece| bytes.extend(piece));
        let parsed = Request::parse(&bytes).unwrap();
        assert_eq!(
            (parsed.kind, parsed.secret, parsed.tag),
            (Kind::Write, 99, 5)
        );
        assert_eq!((parsed.sender, parsed.payload), (&b"name"[..], &b"abc"[..]));
        assert!(parsed.wanted().eq(wanted));
        assert!((0..bytes.len() - 3).all(|len| Request::parse(&bytes[..len]).is_none()));
    }

    #[test]
    fn bundles_keep_every_byte_and_fit_in_a_message() {
        let mut random = fastrand::Rng::with_seed(2);
        let spans: Vec<_> = (0..5000)
            .map(|index| Span {
                leg: 0,
                peer: random.u32(0..3),
                remote: 0,
                local: index << 22,
                len: if index % 900 == 0 {
                    3 * CHUNK + 1
                } else {
                    random.usize(1..600)
                },
            })
            .collect();
        let total: usize = spans.iter().map(|span| span.len).sum();
        let bundles = Bundles::new(spans, |_| CHUNK);
        assert_eq!(
            bundles
                .list
                .iter()
                .map(|bundle| bundle.bytes)
                .sum::<usize>(),
            total
        );
        for bundle in &bundles.list {
            let spans = bundles.spans(bundle);
            assert!(spans.iter().all(|span| span.peer as usize == bundle.peer));
            let head = size_of::<Header>() + 255 + spans.len() * size_of::<Wanted>();
            assert!(bundle.bytes <= CHUNK && head + bundle.bytes <= MESSAGE_BYTES);
        }
    }
}

//! Requests and letters to a service of our own, checked against a model of its memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Parser, join, parts, settings};
use crate::memory::Memory;
use crate::transport::letters::Mailbox;
use crate::transport::request::{Kind, Request, Wanted};
use crate::transport::{Service, enclosure};

pub(super) const REQUESTS: Parser = Parser { run, seeds };

/// A writable region and a read-only one, with bytes around them that no request may touch.
const REGIONS: [Range<usize>; 2] = [16..80, 96..160];
const ROOM: usize = 100;
/// The size of what a request asks to have enclosed.
const WISH: usize = size_of::<[u64; 3]>();

#[derive(Default)]
struct Delivered(AtomicUsize);

impl Mailbox for Delivered {
    fn deliver(&self, _: usize, message: &[u8]) {
        self.0.fetch_add(message.len(), Ordering::Relaxed);
    }

    fn link_lost(&self, _: usize, _: &str) {}
}

fn encode(request: &Request<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    request.encode(|piece| bytes.extend(piece));
    bytes
}

/// Secrets and regions are random, so an input names them by small numbers.
fn run(input: &[u8]) -> bool {
    let mut model: Vec<u8> = (0..176).collect();
    let (memory, room) = (Memory::from(model.clone()), Memory::from(vec![0u8; ROOM]));
    let service = Service::new(&settings()).unwrap();
    let regions = [0, 1].map(|n| service.expose(memory.slice(REGIONS[n].clone()), n == 0, None));
    let regions = regions.map(Result::unwrap);
    let (delivered, mut answered) = (Arc::new(Delivered::default()), false);
    service.letters.deliver_to(Arc::downgrade(&delivered) as _);
    for bytes in parts(input) {
        assert!(service.admit(bytes).is_none());
        let Some(given) = Request::parse(bytes) else {
            continue;
        };
        let identity = |n: u64| regions.get(n as usize).map_or(0, |it| it.exposed().region);
        let rename = |wanted: Wanted| Wanted {
            region: identity(wanted.region),
            ..wanted
        };
        let wanted: Vec<_> = given.wanted().map(rename).collect();
        let mut payload = given.payload.to_vec();
        if let (Kind::ReadRagged, Some(wishes)) = (given.kind, payload.get_mut(8..)) {
            for wish in wishes.as_chunks_mut::<WISH>().0 {
                let [records, region, element_bytes] = bytemuck::cast(*wish);
                *wish = bytemuck::cast([records, identity(region), element_bytes]);
            }
        }
        let secret = given.secret ^ service.secret;
        let mut request = Request::new(given.kind, secret, &wanted, &payload);
        (request.tag, request.sender) = (given.tag, given.sender);
        let bytes = encode(&request);
        let admitted = service.admit(&bytes);
        assert_eq!(admitted.is_some(), given.secret == 0);
        let Some(request) = admitted else { continue };
        let reply = service.answer(&request, &room);
        let reply = room.slice(0..reply.unwrap_or(0)).to_vec::<u8>().unwrap();
        if let Some(expected) = expect(&given, &mut model) {
            assert_eq!(reply, expected);
        }
        answered = true;
    }
    assert_eq!(memory.to_vec::<u8>().unwrap(), model);
    assert!(delivered.0.load(Ordering::Relaxed) <= input.len());
    answered
}

/// The reply that a read or a write is due.
fn expect(request: &Request<'_>, model: &mut [u8]) -> Option<Vec<u8>> {
    let (regions, room) = match request.kind {
        Kind::ReadRagged => return expect_ragged(request, model),
        Kind::Read => (&REGIONS[..], ROOM),
        Kind::Write => (&REGIONS[..1], request.payload.len()),
        _ => return None,
    };
    let places = request.wanted().map(|wanted| {
        let region = regions.get(wanted.region as usize)?;
        let start = region.start.checked_add(wanted.offset as usize)?;
        let end = start.checked_add(wanted.len as usize)?;
        (end <= region.end).then_some(start..end)
    });
    let places: Option<Vec<_>> = places.collect();
    let places = places.map(|places| places.into_iter().flatten().collect::<Vec<_>>());
    Some(match places.filter(|places| places.len() <= room) {
        None => Vec::new(),
        Some(places) if request.kind == Kind::Read => places.iter().map(|&at| model[at]).collect(),
        Some(places) => {
            (places.iter().zip(request.payload)).for_each(|(&at, &byte)| model[at] = byte);
            vec![1]
        }
    })
}

/// A plain read's reply, and then that to a read of the values, which is empty if it is refused.
fn expect_ragged(request: &Request<'_>, model: &mut [u8]) -> Option<Vec<u8>> {
    let mut read = |wanted: &[Wanted]| expect(&Request::new(Kind::Read, 0, wanted, &[]), model);
    let offsets = read(&request.wanted().collect::<Vec<_>>())?;
    let values = read(&enclosure::wanted(request, &offsets).unwrap_or_default())?;
    let fits = offsets.len() + values.len() <= ROOM;
    Some([offsets, if fits { values } else { Vec::new() }].concat())
}

fn seeds() -> Vec<Vec<u8>> {
    let wanted = [[0u64, 60, 4], [0, 3, 2], [1, 0, 64]].map(bytemuck::cast::<_, Wanted>);
    let request = |kind, wanted, tag| {
        let mut request = Request::new(kind, 0, wanted, b"abcdef");
        (request.tag, request.sender) = (tag, b"name");
        encode(&request)
    };
    let pairs = [[0u64, 0, 32]].map(bytemuck::cast::<_, Wanted>);
    let with_pairs =
        |kind, words: &[u64]| encode(&Request::new(kind, 0, &pairs, bytemuck::cast_slice(words)));
    vec![
        join(&[
            with_pairs(Kind::Write, &[3, 5, 0, 9]),
            with_pairs(Kind::ReadRagged, &[64, 1, 1, 4]),
        ]),
        join(&[
            request(Kind::Write, &wanted[..2], 9),
            request(Kind::Read, &wanted, 9),
        ]),
        join(&[
            request(Kind::LastLetter, &[], 1),
            request(Kind::Letter, &[], 0),
            request(Kind::Notify, &[], 0),
        ]),
    ]
}

//! All of Frontier, as one rank sees it: the real directory and planner, fed with made-up cards.

use std::sync::Arc;
use std::time::Instant;

use super::add::Announcement;
use super::array::{Live, Schema};
use super::batch::{Batch, Source};
use super::rows::Rows;
use crate::engine::Core;
use crate::heap_meter::held_bytes;
use crate::memory::Memory;
use crate::settings::{Options, Settings};
use crate::transport::{Card, Direction, Exposed, Peers, RailCard};
use crate::wire;

const RANKS: usize = 75_264;
const ROWS: u64 = 10_000_000_000;
const ROW_BYTES: usize = 3136;
const BATCH: usize = 128;

/// Four arrays with uneven shards, and the bytes of heap that they and their peers keep.
fn frontier() -> (Vec<Live>, usize) {
    let mut random = fastrand::Rng::with_seed(5);
    let core = Arc::new(Core::open(Settings::resolve(Options::new()).unwrap(), None).unwrap());
    let card = |rank: usize| {
        wire::encode(&Card {
            identity: random.u64(..),
            secret: random.u64(..),
            node: random.u64(..),
            user: 1 << 20,
            host: &format!("frontier{:05}", rank / 8),
            provider: "cxi",
            rails: vec![RailCard {
                name: &[0; 8],
                ip: None,
            }],
        })
    };
    let cards: Vec<_> = (0..RANKS).map(card).collect();
    let mut ends: Vec<u64> = (1..RANKS)
        .map(|_| random.u64(..ROWS))
        .chain([0, ROWS])
        .collect();
    ends.sort_unstable();

    let before = held_bytes();
    let cards = cards.iter().map(Vec::as_slice);
    let peers = Arc::new(Peers::new(cards, (true, Some(0)), 1, |_| Ok(false)).unwrap());
    let arrays = ["a", "b", "c", "d"].map(|name| {
        let shards = ends
            .windows(2)
            .map(|pair| Ok(announcement(pair[1] - pair[0], &mut random)));
        Live::new(name, &core, &peers, (RANKS, 0), shards).unwrap()
    });
    (arrays.into(), (held_bytes() - before) as usize)
}

fn announcement(rows: u64, random: &mut fastrand::Rng) -> Announcement {
    Announcement {
        schema: Schema {
            dtype: "|u1".into(),
            item_size: 1,
            row_shape: vec![ROW_BYTES],
            ragged: false,
        },
        note: String::new(),
        rows,
        values: Exposed {
            region: random.u64(..),
            len: rows * ROW_BYTES as u64,
            address: random.u64(..1 << 47),
            writable: true,
            on_device: false,
            unreachable: None,
            by_address: false,
            keys: vec![random.u32(100..).into()],
        },
        offsets: None,
        offsets_digest: 0,
    }
}

fn plan<'a>(live: &'a Live, indices: &[i64], out: &'a Memory) -> Batch<'a> {
    let rows = Rows::List(indices.into());
    let runs = live.check(&rows, &[]).unwrap();
    let mut batch = Batch::new(&live.core, Direction::Read);
    batch
        .add_rows(live, Source::Home, &rows, &runs, out)
        .unwrap();
    batch
}

fn random_rows(count: usize) -> Vec<i64> {
    let mut random = fastrand::Rng::with_seed(6);
    (0..count).map(|_| random.i64(0..ROWS as i64)).collect()
}

#[test]
fn every_row_of_ten_billion_is_planned_at_its_owner() {
    let (arrays, _) = frontier();
    let (live, count) = (&arrays[3], 2 * BATCH + 5);
    let out = Memory::allocate(count * ROW_BYTES, None).unwrap();
    let mut indices = random_rows(count);
    (indices[0], indices[1]) = (0, ROWS as i64 - 1);
    let batch = plan(live, &indices, &out);
    assert_eq!(batch.plan.all_spans().len(), count);
    for (at, (span, &index)) in batch.plan.all_spans().iter().zip(&indices).enumerate() {
        assert_eq!(span.local, at * ROW_BYTES);
        let rows = live.layout.rows_of(span.peer as usize);
        assert!(rows.contains(&(index as u64)));
        assert_eq!(span.remote, (index as u64 - rows.start) * ROW_BYTES as u64);
    }
}

#[test]
#[ignore = "a measurement, which the benchmark's scale suite runs on an optimised build"]
fn measure() {
    let (arrays, metadata_bytes) = frontier();
    let out = Memory::allocate(BATCH * ROW_BYTES, None).unwrap();
    let indices = random_rows(BATCH * 20_000);
    let start = Instant::now();
    for (indices, live) in indices.chunks(BATCH).zip(arrays.iter().cycle()) {
        std::hint::black_box(plan(live, indices, &out));
    }
    let planning_ns = start.elapsed().as_nanos() as f64 / indices.len() as f64;
    println!("\n{{\"metadata_bytes\": {metadata_bytes}, \"planning_ns\": {planning_ns}}}");
}

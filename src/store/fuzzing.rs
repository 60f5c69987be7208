//! Feeds any bytes to the records that ranks, readers and children exchange.

use std::sync::{Arc, LazyLock};

use super::add::Announcement;
use super::array::{Live, Schema};
use super::join::{Hello, Offered};
pub(crate) use super::readers::fuzzing::PUBLISHED;
use super::ticket::{ArrayRecord, RanksRecord, Ticket};
use crate::engine::fuzzing::{card, region};
use crate::engine::{Core, Errand};
use crate::fuzzing::{Parser, join, parts, settings};
use crate::transport::Peers;
use crate::{Result, Solo, wire};

pub(crate) const RECORDS: Parser = Parser {
    run: |bytes| {
        wire::decode::<Result<Hello>>(bytes, "").is_ok()
            | wire::decode::<Result<Offered>>(bytes, "").is_ok()
            | wire::decode::<Ticket<'_>>(bytes, "").is_ok()
            | wire::decode::<RanksRecord>(bytes, "").is_ok()
            | wire::decode::<ArrayRecord>(bytes, "").is_ok()
            | wire::decode::<Errand>(bytes, "").is_ok()
    },
    seeds: || {
        let shards = vec![(0u64, region(0), Some(region(8)))];
        vec![
            wire::encode(&Hello::new(&settings(), &Solo)),
            wire::encode(&Errand::Array(1)),
            wire::encode(&(2, vec![card()], [1u64].as_slice())),
            wire::encode(&(shard(0, true).schema, "note", 0, 7u64, shards)),
        ]
    },
};

pub(crate) const SHARDS: Parser = Parser {
    run: shards,
    seeds: || {
        let array = |width, ragged| {
            let shards = [3, 0, 1, 2].map(|rows| wire::encode(&shard(rows, ragged)));
            [vec![width, 0], join(&shards)].concat()
        };
        vec![array(4, false), array(2, true)]
    },
};

fn shard(rows: u64, ragged: bool) -> Announcement {
    Announcement {
        schema: Schema {
            dtype: "<f4".into(),
            item_size: 4,
            row_shape: vec![2],
            ragged,
        },
        note: "numpy".into(),
        rows,
        values: region(rows * 8),
        offsets: ragged.then(|| region(rows * 8 + 8)),
        offsets_digest: rows,
    }
}

/// The width, the copy to read, and the records of four ranks on other nodes.
fn shards(input: &[u8]) -> bool {
    static CORE: LazyLock<Arc<Core>> =
        LazyLock::new(|| Core::open(settings(), None).unwrap().into());
    let [width, home, records @ ..] = input else {
        return false;
    };
    let peers = Peers::new([&card()[..]; 4].into_iter(), (true, None), 1, |_| Ok(false));
    let records = parts(records).into_iter();
    let records = records.map(|bytes| wire::decode(bytes, ""));
    let copy = (usize::from(*width), usize::from(*home));
    let Ok(live) = Live::new("x", &CORE, &peers.unwrap().into(), copy, records) else {
        return false;
    };
    let (layout, row_bytes) = (&live.layout, live.facts.schema.row_bytes() as u64);
    let rows = [0, layout.len() / 3, layout.len().wrapping_sub(1)];
    for row in rows.into_iter().filter(|&row| row < layout.len()) {
        let elsewhere = layout.copies().map(|copy| layout.find_in(copy, row));
        for place in elsewhere.chain([layout.find(row)]) {
            assert_eq!(layout.rows_of(place.rank).start + place.row, row);
            let (column, end) = match &live.offsets {
                Some(offsets) => (offsets, (place.row + 2) * 8),
                None => (&live.values, (place.row + 1) * row_bytes),
            };
            assert!(end <= column.targets.len_of(place.rank));
        }
    }
    true
}

#[test]
fn an_array_needs_exactly_one_shard_for_each_rank() {
    for count in 3..=5 {
        let records = join(&vec![wire::encode(&shard(1, false)); count]);
        assert_eq!(shards(&[vec![4, 0], records].concat()), count == 4);
    }
}

//! The ways in which bytes move between processes, and what they share: plans, peers and requests.

pub(crate) mod copy;
pub(crate) mod doors;
pub(crate) mod enclosure;
pub(crate) mod fabric;
mod gpus;
pub(crate) mod letters;
pub(crate) mod local;
mod mirror;
pub(crate) mod mpi;
pub(crate) mod packing;
mod peers;
mod plan;
mod poller;
pub(crate) mod quarantine;
pub(crate) mod request;
mod service;
mod targets;

pub(crate) use mirror::Mirror;
pub(crate) use peers::{Card, Peers, RailCard};
pub(crate) use plan::{Direction, Leg, Piece, Plan, Span};
pub(crate) use service::{Exposed, Exposure, Served, Service};
pub(crate) use targets::{Entry, Near, Route, Targets};

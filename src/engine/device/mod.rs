//! Carries out plans that touch a GPU: copies on this node, NICs that reach it, and else staging.

mod late;
mod report;
mod ways;

use std::sync::Arc;

use late::Watched;
use nearwire_gpu::{Device, Place};
use nearwire_topology::{Machine, PciAddress, Vendor};
use ways::{Copies, Detour, Keepers, Ways};

use super::Core;
use crate::memory::Memory;
use crate::memory::gpu::{Order, Piece, Stretch};
use crate::settings::Settings;
use crate::transport::{Direction, Exposure, Mirror, Plan, Span, quarantine};
use crate::{Deadline, Result};

impl Core {
    /// Serves GPU memory, once the caller's work on it has ended.
    pub(super) fn expose_gpu(
        &self,
        memory: Memory,
        device: Device,
        writable: bool,
    ) -> Result<Exposure> {
        self.service.gpus.get(device)?;
        memory.wait_for_order(&Deadline::after(self.timeout()))?;
        let mut exposure = self.service.expose(memory.after(None), writable, None)?;
        if let Some(fabric) = self.fabric.as_ref()
            && !exposure.memory().is_empty()
            && let Err(why) = device.while_current(|| fabric.expose_gpu(&mut exposure, device))?
        {
            exposure.note_unreachable(why.to_string());
        }
        Ok(exposure)
    }

    /// Gives a shard on a GPU the host copy that an MPI window needs.
    pub(crate) fn mirrored(&self, mut exposure: Exposure) -> Result<Exposure> {
        let memory = exposure.memory();
        if self.communicator.is_some() && memory.device().is_some() {
            self.service.gpus.allow_staging(ways::WINDOWS)?;
            exposure.mirror = Some(Mirror::of(memory)?);
        }
        Ok(exposure)
    }

    /// Waits for reads that are still on their callers' streams.
    pub(crate) fn settle_gpus(&self) -> Result<()> {
        self.service.gpus.settle(&Deadline::after(self.timeout()))
    }

    /// Makes peers' finished writes visible to this process's kernels.
    pub(crate) fn see_writes_to_gpus(&self) -> Result<()> {
        match &self.fabric {
            Some(_) => self.service.gpus.flush_nic_writes(),
            None => Ok(()),
        }
    }

    /// Returns when the bytes are visible to the caller, or to later work on its stream.
    #[inline(never)]
    pub(super) fn transfer_with_gpu(&self, plan: &Plan<'_>) -> Result<()> {
        self.service.check_open()?;
        let device = plan.legs().iter().find_map(|leg| leg.memory.device());
        match device.filter(|_| self.fabric.is_some()) {
            // A provider asks the driver about our buffers, from this thread, with any operation.
            Some(device) => device.while_current(|| self.take_ways(plan))?,
            None => self.take_ways(plan),
        }
    }

    fn take_ways(&self, plan: &Plan<'_>) -> Result<()> {
        quarantine::check(plan)?;
        let deadline = Deadline::after(self.timeout());
        let mut ways = Ways::of(self, plan, &deadline)?;
        // Without the kernel our own streams do better: CUDA's default one takes no batched copy.
        if let Some(order) = ways.within_one_stream(plan)
            && (self
                .service
                .gpus
                .get(ways.copies[0].device)?
                .prepare_kernel())
            .is_ok()
        {
            return self.queue_on_callers_stream(plan, ways, order);
        }
        if plan.direction == Direction::Write {
            self.service.gpus.settle(&deadline)?;
        }
        // Before anything starts: a NIC obeys no stream, and a timeout here leaves nothing behind.
        for leg in plan.legs() {
            leg.memory.wait_for_order(&deadline)?;
        }
        let deadline = Deadline::after(self.timeout());
        let by_nic = std::mem::take(&mut ways.by_nic);
        let staged_bytes = ways.staged_bytes;
        let fabric = self.fabric.as_ref().filter(|_| !by_nic.is_empty());
        let mut flight = fabric.map(|fabric| fabric.launch(plan, by_nic, Vec::new()));
        if let Some(flight) = flight.as_mut().filter(|_| ways.keeps_caller_busy()) {
            flight.look_away();
        }
        let others = self.move_without_direct_nic(plan, ways);
        if others.is_ok() {
            self.counters.staged(staged_bytes);
        }
        let Some(flight) = flight.filter(|_| others != Err(crate::Error::Interrupted)) else {
            return others;
        };
        // Finished even after an error here, so that the buffer comes back free.
        others.and(flight.finish(&deadline))?;
        match plan.direction {
            Direction::Read => self.see_writes_to_gpus(),
            Direction::Write => Ok(()),
        }
    }

    fn queue_on_callers_stream(&self, plan: &Plan<'_>, ways: Ways, order: &Order) -> Result<()> {
        let (stream, _) = order.stream().expect("it was chosen for its stream");
        let gpu = self.service.gpus.get(stream.device())?;
        gpu.outwait_late_copies(self.timeout())?;
        let mut keepers = ways.keepers;
        for memory in plan.legs().iter().map(|leg| leg.memory) {
            let stream = memory.order().and_then(|order| order.stream());
            if !stream.is_some_and(|(_, allocator_follows)| allocator_follows) {
                keepers.push(Arc::new(memory.clone().after(None)));
            }
        }
        let Copies { places, runs, .. } = &ways.copies[0];
        // SAFETY: the runs lie in the shards and destinations, which are kept until the event, or
        // else for ever. A destination that is not kept is reused only in the stream's order.
        let (done, queued) = unsafe { gpu.queue(stream, *places, runs) };
        match done {
            Some(done) => self.service.gpus.keep_until(done, Box::new(keepers)),
            None => std::mem::forget(keepers),
        }
        queued
    }

    fn move_without_direct_nic(&self, plan: &Plan<'_>, ways: Ways) -> Result<()> {
        let mut keepers = ways.keepers;
        keepers.extend((plan.legs().iter()).map(|leg| Arc::new(leg.memory.clone()) as _));
        let (keepers, limit) = (Arc::new(keepers), self.timeout());
        let mut running = Vec::new();
        for copies in ways.copies.iter().filter(|copies| !copies.is_pageable) {
            let (gpu, held) = (self.service.gpus.get(copies.device)?, keepers.clone());
            // SAFETY: the runs lie in the plan's buffers and shards, which are held with their pins.
            let copying = unsafe { gpu.start(copies.places, &copies.runs, Box::new(held), limit) }?;
            running.push(Watched { copying, plan });
        }
        for copies in ways.copies.iter().filter(|copies| copies.is_pageable) {
            let gpu = self.service.gpus.get(copies.device)?;
            let inbound = copies.places.0 == Place::Host;
            // SAFETY: as above.
            unsafe { gpu.copy_pageable(inbound, &copies.runs, &keepers, limit) }?;
        }
        if !ways.on_host.is_empty() {
            self.transfer_on_host(&plan.with_spans(ways.on_host))?;
        }
        for detour in &ways.detours {
            self.take_detour(plan, detour, &keepers)?;
        }
        running.iter_mut().try_for_each(Watched::finish)
    }

    /// Moves spans whose own buffer no transport can reach, through blocks that one can.
    fn take_detour(&self, plan: &Plan<'_>, detour: &Detour, keepers: &Arc<Keepers>) -> Result<()> {
        let stretch = |span: &Span| Stretch {
            address: plan.local(span).expose_provenance(),
            len: span.len,
        };
        let stretches: Vec<_> = detour.spans.iter().map(stretch).collect();
        let is_read = plan.direction == Direction::Read;
        let travel = |block: &Memory, pieces: &[Piece]| {
            let mut part = Plan::new(plan.direction);
            let mut leg = None;
            for piece in pieces {
                let span = &detour.spans[piece.index];
                if leg.replace(span.leg) != Some(span.leg) {
                    part.begin(plan.leg(span).targets, block);
                }
                let remote = span.remote + piece.skip as u64;
                part.push(span.peer as usize, remote, piece.packed, piece.len);
            }
            let Some(fabric) = self.fabric.as_ref().filter(|_| detour.stays_on_gpu) else {
                return self.transfer_on_host(&part);
            };
            let flight = fabric.launch(&part, part.spans().to_vec(), Vec::new());
            flight.finish(&Deadline::after(self.timeout()))?;
            self.see_writes_to_gpus()
        };
        let (gpu, how) = (self.service.gpus.get(detour.device)?, detour.stays_on_gpu);
        // SAFETY: spans lie inside their buffers, which the keepers hold.
        unsafe { gpu.through_blocks((is_read, how), &stretches, keepers, self.timeout(), travel) }
    }
}

/// Where this process's GPU sits: the one that was named, or else the only one that the launcher
/// has left visible, which is found without starting its runtime.
pub(super) fn own_gpu(settings: &Settings) -> Result<Option<PciAddress>> {
    if let Some(device) = settings.gpu {
        return Ok(device.pci_address()?.parse().ok());
    }
    let Some(Ok(machine)) = settings.expects_gpus().then(Machine::discover) else {
        return Ok(None);
    };
    let visible = [Vendor::Nvidia, Vendor::Amd, Vendor::Intel]
        .map(|vendor| machine.visible_gpus(vendor, |name| std::env::var(name).ok()));
    let mut places = (visible.iter().flatten().flatten()).map(|device| device.gpu.location.pci);
    let first = places.next();
    Ok(first.filter(|&first| places.all(|other| other == first)))
}

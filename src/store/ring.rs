//! The buffers that the batches of one loop take turns in.

use parking_lot::Mutex;

use super::read::{Answer, Checked, Destination};
use crate::memory::Memory;
use crate::process::PerProcess;

/// A buffer is used again only once nothing else holds it: no result, view, tensor or transfer.
pub(super) struct Ring {
    size: usize,
    /// For each field, the buffer that was used longest ago comes first.
    buffers: PerProcess<Mutex<Vec<Vec<Memory>>>>,
}

impl Ring {
    /// Keeps up to `size` buffers for each field.
    pub fn new(size: usize) -> Self {
        Self {
            size,
            buffers: PerProcess::default(),
        }
    }

    /// Gives each field that would take new host memory the largest free buffer instead.
    pub fn offer(&self, fields: &mut [Checked]) {
        for (field, buffers) in fields.iter_mut().zip(self.buffers.get().lock().iter_mut()) {
            if let Destination::New(None) = field.destination
                && let Some((at, buffer)) = free(buffers).max_by_key(|(_, buffer)| buffer.len())
            {
                field.destination = Destination::Reused(buffer.clone());
                buffers[at..].rotate_left(1);
            }
        }
    }

    /// Takes in the memory that a read had to allocate.
    pub fn keep(&self, answers: &[Answer]) {
        let mut all = self.buffers.get().lock();
        all.resize_with(answers.len(), Vec::new);
        for (Answer { values, .. }, buffers) in answers.iter().zip(all.iter_mut()) {
            // GPU memory is used again by its allocator, which knows the streams that it was on.
            if values.is_empty()
                || values.device().is_some()
                || buffers.iter().any(|kept| kept.start() == values.start())
            {
                continue;
            }
            buffers.push(values.clone().self_anchored());
            if buffers.len() > self.size {
                // With none free, the consumer is keeping the oldest.
                let smallest = free(buffers).min_by_key(|(_, buffer)| buffer.len());
                buffers.remove(smallest.map_or(0, |(at, _)| at));
            }
        }
    }
}

fn free(buffers: &[Memory]) -> impl Iterator<Item = (usize, &Memory)> {
    let places = buffers.iter().enumerate();
    places.filter(|(_, buffer)| !buffer.is_shared())
}

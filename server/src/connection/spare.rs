//! Empty pipelines, which a core lends to whichever connections have requests. So an idle connection
//! holds none, and a busy one allocates none.

use std::collections::VecDeque;

use super::Connection;
use super::timings::Timings;
use crate::command::Step;

pub struct SparePipelines {
    pipelines: Vec<(VecDeque<Step>, Timings)>,
    held_bytes: usize,
    limit_bytes: usize,
}

impl SparePipelines {
    pub fn new(limit_bytes: usize) -> Self {
        Self { pipelines: Vec::new(), held_bytes: 0, limit_bytes }
    }
}

impl Connection {
    pub fn borrow_pipeline(&mut self, spare: &mut SparePipelines) {
        if self.pipeline_bytes() == 0
            && !self.input.bytes().is_empty()
            && let Some(pipeline) = spare.pipelines.pop()
        {
            (self.steps, self.timings) = pipeline;
            spare.held_bytes -= self.pipeline_bytes();
        }
    }

    pub(super) fn return_pipeline(&mut self, spare: &mut SparePipelines) {
        let bytes = self.pipeline_bytes();
        if bytes > 0 && self.steps.is_empty() && self.timings.is_empty() {
            // The next step then goes to the front, which is the likeliest to be in the CPU's cache.
            self.steps.clear();
            let pipeline = (std::mem::take(&mut self.steps), std::mem::take(&mut self.timings));
            if spare.held_bytes + bytes <= spare.limit_bytes {
                spare.held_bytes += bytes;
                spare.pipelines.push(pipeline);
            }
        }
    }

    pub(super) fn pipeline_bytes(&self) -> usize {
        self.steps.capacity() * size_of::<Step>() + self.timings.capacity()
    }
}

//! A wrapper that keeps devices from being written.
//!
//! Recovery writes back the few batches that only the journal has. Here such writes stay in RAM,
//! where reads find them. That holds for SPDK too, which cannot open a device read-only.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use crate::base::clock::Now;
use crate::base::device_spec::DeviceSpec;
use crate::base::error::{Error, Result};
use crate::device::host::Host;
use crate::device::{
    Access, Completion, Device, DeviceInfo, OpenOptions, Operation, Queue, QueueSetup, Region,
    Request,
};

/// A host or a device that lets only reads through.
pub(super) struct ReadOnly<T>(pub T);

impl Host for ReadOnly<&dyn Host> {
    fn open(&self, spec: &DeviceSpec, options: OpenOptions) -> Result<Arc<dyn Device>> {
        match self.0.open(spec, OpenOptions { access: Access::Read, ..options }) {
            Ok(device) => Ok(Arc::new(ReadOnly(device))),
            Err(Error::Io { cause, .. })
                if cause.kind() == ErrorKind::NotFound && spec.as_path().is_some() =>
            {
                Err(Error::Invalid(format!("{spec} does not exist; check its name")))
            }
            Err(error) => Err(error),
        }
    }

    fn random(&self) -> Result<u64> {
        self.0.random()
    }

    fn now(&self) -> Now {
        self.0.now()
    }

    fn sleep(&self, duration: Duration) {
        self.0.sleep(duration);
    }
}

impl Device for ReadOnly<Arc<dyn Device>> {
    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn allocate(&self, bytes: usize) -> Result<Region> {
        self.0.allocate(bytes)
    }

    fn queue(&self, setup: QueueSetup<'_>) -> Result<Box<dyn Queue>> {
        Ok(Box::new(ReadQueue {
            inner: self.0.queue(setup)?,
            withheld: Vec::new(),
            written: Vec::new(),
        }))
    }

    fn check(&self) -> std::io::Result<()> {
        self.0.check()
    }

    fn write_unit_bytes(&self) -> usize {
        self.0.write_unit_bytes()
    }
}

struct ReadQueue {
    inner: Box<dyn Queue>,
    withheld: Vec<Request>,
    /// The offset and the bytes of each write.
    written: Vec<(u64, Vec<u8>)>,
}

impl Queue for ReadQueue {
    fn submit(&mut self, request: Request) -> std::result::Result<(), Request> {
        if matches!(request.operation, Operation::Read { .. }) {
            return self.inner.submit(request);
        }
        if let Operation::Write { offset, buffer } = &request.operation {
            self.written.push((*offset, buffer.to_vec()));
        }
        self.withheld.push(request);
        Ok(())
    }

    fn poll(&mut self, done: &mut Vec<Completion>) {
        done.extend(self.withheld.drain(..).map(|request| Completion { request, result: Ok(()) }));
        let first = done.len();
        self.inner.poll(done);
        for completion in &mut done[first..] {
            let Operation::Read { offset, buffer } = &mut completion.request.operation else {
                continue;
            };
            for (start, bytes) in &self.written {
                let (into, from) = (start.saturating_sub(*offset), offset.saturating_sub(*start));
                let out = buffer.iter_mut().skip(into as usize);
                out.zip(bytes.iter().skip(from as usize)).for_each(|(out, byte)| *out = *byte);
            }
        }
    }

    fn arm(&mut self) -> bool {
        self.withheld.is_empty() && self.inner.arm()
    }

    fn abandon(&mut self) {
        self.inner.abandon();
    }
}

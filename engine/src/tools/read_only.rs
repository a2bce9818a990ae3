//! A wrapper that keeps devices from being written.
//!
//! Recovery writes the summaries that a crash left out, and never reads them back. Here such writes
//! succeed and go nowhere. That holds for SPDK too, which cannot open a device read-only.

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
        Ok(Box::new(ReadQueue { inner: self.0.queue(setup)?, withheld: Vec::new() }))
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
}

impl Queue for ReadQueue {
    fn submit(&mut self, request: Request) -> std::result::Result<(), Request> {
        if matches!(request.operation, Operation::Read { .. }) {
            return self.inner.submit(request);
        }
        self.withheld.push(request);
        Ok(())
    }

    fn poll(&mut self, done: &mut Vec<Completion>) {
        done.extend(self.withheld.drain(..).map(|request| Completion { request, result: Ok(()) }));
        self.inner.poll(done);
    }

    fn arm(&mut self) -> bool {
        self.withheld.is_empty() && self.inner.arm()
    }

    fn abandon(&mut self) {
        self.inner.abandon();
    }
}

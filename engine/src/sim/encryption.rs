//! Converts the store and replaces its master key, through power cuts.

use super::disk::Disk;
use super::scenario::Encryption;
use super::world::World;
use crate::base::config::Config;
use crate::base::key::EncryptionKey;
use crate::tools::encrypt_on;

/// Which keys the next start is given. A key is made of its number.
#[derive(Clone, Copy, Default)]
pub(super) struct Keys {
    pub current: Option<u8>,
    /// It is given until a start has finished.
    pub old: Option<u8>,
}

pub(super) fn key(number: u8) -> EncryptionKey {
    [number; EncryptionKey::BYTES].into()
}

impl World {
    pub fn change_keys(&mut self) {
        match (self.oracle.scenario.encryption, self.keys) {
            (Encryption::Never, _) => {}
            _ if self.counts.requests == 0 || self.random.u8(..12) != 0 => {}
            (_, Keys { current: Some(current), old: None }) => {
                self.keys = Keys { current: Some(current + 1), old: Some(current) };
                self.counts.rotations += 1;
            }
            (_, Keys { current: None, .. }) if !self.has_handover() && !self.start_empty => {
                self.convert()
            }
            _ => {}
        }
    }

    fn convert(&mut self) {
        let machine = self.oracle.machine.clone();
        self.keys.current = Some(0);
        loop {
            machine.state().instant = true;
            let requests = 1 << self.random.u32(3..12);
            machine.state().fuse = (self.random.u8(..4) != 0).then(|| self.random.u32(1..requests));
            let config = Config { evict: false, ..self.config() };
            // The conversion looks at its progress by the clock.
            let outcome = encrypt_on(&config, &machine, &mut |_| machine.state().now_us += 500);
            if machine.state().has_power() {
                outcome.unwrap();
                break machine.state().halt(self.random.bool());
            }
            self.counts.cuts_in_conversion += 1;
            self.halt(true);
        }
        self.counts.conversions += 1;
        // Names are padded with this letter.
        let has_name = |disk: &Disk| disk.bytes.as_chunks().0.contains(b"kkkkkkkk");
        assert!(!machine.state().disks.iter().any(has_name), "a key was left in the clear");
    }
}

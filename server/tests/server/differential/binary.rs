//! Random binary commands.

use super::{KEYS, Script};
use crate::support::packet;

impl Script<'_> {
    pub(super) fn binary(&mut self, first: bool) {
        let (key, arithmetic) = self.target(first);
        let exptime = match self.random.u8(..20) {
            // Unlike the text protocol, this one has Unix times past 2038.
            0 => 3_000_000_000,
            _ => self.exptime(),
        }
        .to_be_bytes();
        let cas = if self.random.u8(..3) == 0 { self.cas(key) } else { 0 };
        let (mut name, mut value) = (KEYS[key], Vec::new());
        let (opcodes, extras): (&[u8], Vec<u8>) = match self.random.u8(..100) {
            _ if arithmetic => {
                let (delta, initial) = (self.delta().to_be_bytes(), self.delta().to_be_bytes());
                (
                    &[0x05, 0x06, 0x15, 0x16],
                    [&delta[..], &initial, &self.pick(&[exptime, [0xff; 4]])].concat(),
                )
            }
            0 => {
                name = "";
                (&[0x08, 0x18], vec![0; self.pick(&[0, 4])])
            }
            1..5 => {
                name = "";
                (&[0x0a, 0x1b, 0x50], Vec::new())
            }
            5..35 => (&[0x00, 0x09, 0x0c, 0x0d], Vec::new()),
            35..45 => (&[0x1c, 0x1d, 0x1e, 0x23, 0x24], exptime.into()),
            45..55 => (&[0x04, 0x14], Vec::new()),
            55..65 => {
                value = self.value(key);
                (&[0x0e, 0x0f, 0x19, 0x1a], Vec::new())
            }
            _ => {
                value = self.value(key);
                (
                    &[0x01, 0x01, 0x02, 0x03, 0x11, 0x12, 0x13],
                    [self.random.u32(..).to_be_bytes(), exptime].concat(),
                )
            }
        };
        let (opcode, opaque) = (self.pick(opcodes), self.random.u32(1..));
        self.out.extend(packet(opcode, opaque, cas, [&extras, name.as_bytes(), &value]));
    }
}

//! An NVMe reservation, which makes a target refuse every other host's writes.
//!
//! It is of the type Write Exclusive, so others can still read the superblock, and see that its owner
//! lives. A reservation outlasts its holder. So a key says that it is windrow's, and one of those
//! is taken over, but never another program's.

use std::io::ErrorKind;

use super::loss::Loss;

// Opcodes, actions and the type, from the NVMe base specification.
const REGISTER: u8 = 0x0d;
const REPORT: u8 = 0x0e;
const ACQUIRE: u8 = 0x11;
const REGISTER_KEY: u32 = 0;
const UNREGISTER_KEY: u32 = 1;
const REPLACE_KEY: u32 = 2;
const TAKE: u32 = 0;
const PREEMPT_AND_ABORT: u32 = 2;
const WRITE_EXCLUSIVE: u32 = 1 << 8;
/// The form of a report that has the long host ids of a fabric.
const EXTENDED: u32 = 1;
/// The size of a report's header, and of each registrant in it.
const ROW_BYTES: usize = 64;

/// A key is this mark, then four bytes that name the process, then one that counts its connections.
const MARK: [u8; 3] = *b"wnd";

/// An opcode, and the command's dwords 10 and 11.
pub(crate) type Command = (u8, u32, u32);

/// A way to send a namespace one command at a time, and wait for it.
pub(crate) trait Commands {
    fn send(&mut self, command: Command, data: &[u8]) -> Result<(), Loss>;

    /// The page that a command gives.
    fn receive(&mut self, command: Command) -> Result<&[u8], Loss>;
}

/// Whose reservation may be taken over.
#[derive(Clone, Copy)]
pub(crate) enum Takeover {
    /// The caller has seen that no windrow is using the drive.
    AnyWindrow,
    /// Only that of this process's earlier connections.
    Own,
}

#[derive(Clone, Copy)]
pub(crate) struct Reservation {
    key: u64,
}

impl Reservation {
    pub fn new(process: u32) -> Self {
        let mark = u64::from_be_bytes([MARK[0], MARK[1], MARK[2], 0, 0, 0, 0, 0]);
        Self { key: mark | u64::from(process) << 8 }
    }

    /// Reserves the namespace for the host that sends the commands, and ends the commands that an earlier
    /// holder still has in flight.
    pub fn take(&mut self, target: &mut impl Commands, takeover: Takeover) -> Result<(), Loss> {
        let registrants = registrants(target)?;
        let is_windrows = |key: u64| key.to_be_bytes().starts_with(&MARK);
        for &(key, _) in registrants.iter().filter(|(_, is_holder)| *is_holder) {
            if !is_windrows(key) {
                let message = format!("another program has reserved it, with the key {key:#x}");
                return Err(Loss::lasting(ErrorKind::ResourceBusy, message));
            } else if matches!(takeover, Takeover::Own) && key >> 8 != self.key >> 8 {
                return Err(Loss::of_reservation());
            }
        }
        self.key = self.key & !0xff | u64::from((self.key as u8).wrapping_add(1));
        let mut earlier: Vec<_> =
            registrants.into_iter().map(|(key, _)| key).filter(|&key| is_windrows(key)).collect();
        let replaced = self.register(target, &earlier)?;
        earlier.retain(|&key| Some(key) != replaced);
        // A target has room for few registrants, so those that hold nothing go too.
        for key in earlier {
            let preempt = (ACQUIRE, PREEMPT_AND_ABORT | WRITE_EXCLUSIVE, 0);
            // The target may have removed the registrant and still be working on its commands. A
            // second attempt would find no one to wait for, and they could land after newer writes.
            target.send(preempt, &keys(self.key, key)).map_err(|loss| {
                let cause = loss.what_happened;
                Loss::lasting(
                    loss.kind,
                    format!("it cannot end an earlier connection's commands: {cause}"),
                )
            })?;
        }
        target.send((ACQUIRE, TAKE | WRITE_EXCLUSIVE, 0), &keys(self.key, 0))
    }

    pub fn is_held(self, target: &mut impl Commands) -> Result<bool, Loss> {
        Ok(registrants(target)?.contains(&(self.key, true)))
    }

    pub fn release(self, target: &mut impl Commands) -> Result<(), Loss> {
        target.send((REGISTER, UNREGISTER_KEY, 0), &keys(self.key, 0))
    }

    /// Returns the key that this host had before, if any.
    ///
    /// To the target, all processes that go through one kernel are one host, which has one key. The
    /// key of one that was killed must therefore be replaced, and only its own host can do that.
    fn register(self, target: &mut impl Commands, earlier: &[u64]) -> Result<Option<u64>, Loss> {
        for old in std::iter::once(None).chain(earlier.iter().copied().map(Some)) {
            let action = if old.is_some() { REPLACE_KEY } else { REGISTER_KEY };
            match target.send((REGISTER, action, 0), &keys(old.unwrap_or(0), self.key)) {
                Err(conflict) if conflict.kind == ErrorKind::ResourceBusy => {}
                outcome => return outcome.map(|()| old),
            }
        }
        let message = "another program on this host has registered a reservation key for it";
        Err(Loss::lasting(ErrorKind::ResourceBusy, message))
    }
}

fn keys(current: u64, other: u64) -> Vec<u8> {
    [current.to_le_bytes(), other.to_le_bytes()].concat()
}

/// The key of each of the first 63, and whether it holds the reservation.
fn registrants(target: &mut impl Commands) -> Result<Vec<(u64, bool)>, Loss> {
    let last_word = crate::device::PAGE_BYTES as u32 / 4 - 1;
    let report = target.receive((REPORT, last_word, EXTENDED))?;
    let count = u16::from_le_bytes([report[5], report[6]]);
    let rows = report.chunks_exact(ROW_BYTES).skip(1).take(count.into());
    let key = |row: &[u8]| u64::from_le_bytes(row[8..16].try_into().expect("8 bytes"));
    Ok(rows.map(|row| (key(row), row[2] & 1 == 1)).collect())
}

//! The faults that the simulator injects, other than crashes.

use super::disk::Mishap;
use super::machine::{HANG_US, Machine, Outage};
use super::scenario::Trouble;
use super::world::World;
use crate::base::config::Config;
use crate::format::journal::JournalRoot;
use crate::format::{BLOCK_BYTES, Stream};
use crate::tools::Resize;
use crate::tools::{Damage, check_on};

impl World {
    /// May inject a fault. Returns true if it may have caused damage that the device does not
    /// report.
    pub fn trouble_while_running(&mut self) -> bool {
        let trouble = self.oracle.scenario.trouble;
        if self.random.u8(..60) != 0 {
            return false;
        }
        if trouble == Trouble::Outages {
            self.start_outage(true);
        }
        let newest = self.oracle.store.as_ref().and_then(|store| {
            let guard = store.state().drives()[0].partitions()[0].lock();
            let newest = guard.log(Stream::New).members(..).next_back();
            newest.map(|(_, segment)| segment.id.0 as usize)
        });
        let (machine, random) = (self.oracle.machine.clone(), &mut self.random);
        let state = &mut *machine.state();
        let disks = state.disks.len();
        let disk = &mut state.disks[random.usize(..disks)];
        match trouble {
            Trouble::Stalls => state.stall_us = Some(random.u64(..3_000_000)),
            Trouble::Failures if random.u8(..8) == 0 => state.stall_us = Some(HANG_US),
            Trouble::Failures => {
                disk.mishap =
                    random.choice([Mishap::FailedWrite, Mishap::NoSpace, Mishap::FailedFlush]);
            }
            Trouble::Media => {
                // Damage matters most in the newest segment, and in any segment's first block and
                // its seal, so those are picked more often.
                let any = random.usize(1..disk.bytes.len() >> 18);
                let segment = newest.filter(|_| random.u8(..4) == 0).unwrap_or(any) << 18;
                let block = match random.u8(..10) {
                    // The superblock's copies, its label, and the journal.
                    0 if random.u8(..3) == 0 => random.usize(..2),
                    0 => JournalRoot::ANCHOR.0 as usize / BLOCK_BYTES + random.usize(..64),
                    1..4 => segment / BLOCK_BYTES,
                    4..7 => (segment + (1 << 18)) / BLOCK_BYTES - 1,
                    _ => segment / BLOCK_BYTES + (random.usize(..64) >> random.u32(..6)),
                };
                match random.u8(..10) {
                    0 => disk.mishap = Some(Mishap::LostWrite),
                    1 => disk.mishap = Some(Mishap::MisdirectedWrite),
                    2 => drop(disk.unreadable.insert(block)),
                    3 => state.read_error_permille = random.choice([0, 0, 2, 20]).unwrap_or(0),
                    _ => {
                        let within = 1 << random.u32(5..=12);
                        disk.bytes[block * BLOCK_BYTES + random.usize(..within)] ^=
                            1 << random.u8(..8);
                    }
                }
                self.oracle.harmed = true;
            }
            _ => {}
        }
        trouble == Trouble::Media
    }

    /// Starts an outage that ends before the engine would give up on the drive. A store that does
    /// not evict waits longer.
    pub fn start_outage(&mut self, may_disconnect: bool) {
        let state = &mut *self.oracle.machine.state();
        if state.outage.is_some_and(|last| state.now_us < last.until_us + 1_000_000) {
            return;
        }
        let disk = self.random.usize(..state.disks.len());
        let is_disconnected = may_disconnect && state.disks[disk].shared && self.random.bool();
        let longest_us =
            if self.oracle.scenario.evict && !is_disconnected { 4_000_000 } else { 25_000_000 };
        let until_us = state.now_us + (self.random.u64(..longest_us) >> self.random.u32(..4));
        state.outage = Some(Outage { disk, until_us, is_disconnected });
        if is_disconnected {
            // The writer resumes only after it has confirmed that it still owns the drive.
            state.stalled_until_us = until_us + 300_000;
        }
    }

    pub fn trouble_between_runs(&mut self) {
        if self.counts.requests == 0 {
            return;
        }
        match self.oracle.scenario.trouble {
            Trouble::Clock if self.random.u8(..3) == 0 => {
                let state = &mut *self.oracle.machine.state();
                state.wall_start_ms =
                    state.wall_start_ms + self.random.u64(..4000) - self.random.u64(..100_000);
            }
            Trouble::Absences => self.swap_drives(),
            Trouble::Resizes if self.random.u8(..6) == 0 => self.resize(),
            Trouble::None | Trouble::Migrations if self.random.u8(..50) == 0 => {
                self.check_finds_nothing()
            }
            // Format 1 keeps a tenant's delayed clearing in the logs that such a start drops.
            _ => {
                self.start_empty |=
                    self.random.u8(..100) == 0 && !(self.is_migrating && self.has_delayed)
            }
        }
        if self.start_empty || self.diverged {
            self.forfeit.fill(true);
        }
    }

    /// `windrow check` must not report a crash's torn writes as damage. The exception is a torn
    /// superblock copy, which the next start rewrites.
    fn check_finds_nothing(&mut self) {
        self.oracle.machine.state().instant = true;
        // The check's index must hold every key in the log, including those that a crowded index
        // has just evicted.
        let config = Config { index_buckets_max: 192, ..self.config() };
        let verdict = check_on(&config, &self.oracle.machine, &mut |_| {}).unwrap();
        assert!(
            verdict.findings.iter().all(|finding| finding.damage == Damage::SuperblockCopy),
            "{verdict:?}"
        );
    }

    /// Changes which drive, if any, is missing.
    fn swap_drives(&mut self) {
        let state = &mut *self.oracle.machine.state();
        let was_away = state.disks.iter().position(|disk| !disk.present);
        let away = match self.random.u8(..5) {
            0 => None,
            1 => Some(self.random.usize(..state.disks.len())),
            _ => was_away,
        };
        state
            .disks
            .iter_mut()
            .enumerate()
            .for_each(|(number, disk)| disk.present = Some(number) != away);
        for (key, forfeit) in self.forfeit.iter_mut().enumerate() {
            // A key that was moved off its home drive is lost when that drive comes back.
            let (disk, home) = (self.oracle.disk_of[key], self.oracle.home_of[key]);
            *forfeit |= Some(disk) == away || (disk != home && Some(home) != away);
        }
        if state.disks.len() == 2 && away.is_some() {
            (self.start_empty, self.diverged) = (true, true);
        }
    }

    /// Moves the store to another set of disks, and reruns the resize after each power cut.
    fn resize(&mut self) {
        let (machine, old) = (self.oracle.machine.clone(), std::mem::take(&mut self.members));
        let chosen = self.random.u8(1..8);
        self.members = (0..3).filter(|disk| chosen & 1 << disk != 0).collect();
        let leaving = old.iter().filter(|disk| !self.members.contains(disk));
        let resize =
            Resize { remove: leaving.copied().map(Machine::spec).collect(), forget_missing: false };
        if self.random.u8(..8) == 0 {
            let bytes = &mut machine.state().disks[self.members[0]].bytes;
            bytes.resize(bytes.len() + (1 << 20), 0);
        }
        // A start resizes a cache as one, and the tool never does.
        let evict = self.oracle.scenario.evict && self.random.bool();
        loop {
            machine.state().instant = true;
            let requests = 1 << self.random.u32(3..11);
            machine.state().fuse = self.random.bool().then(|| self.random.u32(1..requests));
            let outcome =
                resize.apply(&Config { evict, ..self.config().for_tool() }, &machine, &mut |_| {});
            let had_power = machine.state().has_power();
            match outcome {
                Ok(()) if had_power => return machine.state().halt(false),
                Err(error) if had_power => {
                    // A power cut can tear the first superblock of a joining drive, as it spans
                    // several sectors.
                    self.wipe_torn_format(&error, |disk, _| !old.contains(&disk));
                }
                _ => {
                    self.counts.cuts_in_resize += 1;
                    self.halt(true);
                }
            }
        }
    }
}

//! A shell in a guest, over a serial port.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use crate::qemu::{GuestRun, Qemu};

/// For a boot, or for one script.
const TIME_LIMIT: Duration = Duration::from_secs(600);
/// Starts the line that follows a script's output, and holds its status.
const END: &str = "the script ended with ";

/// A guest that has booted. Its power is cut when this is dropped.
pub struct Running<'a> {
    process: Child,
    lines: Receiver<String>,
    folder: &'a Path,
    shell: &'static str,
}

impl<'a> Running<'a> {
    /// Runs a QEMU whose standard input and output lead to a shell, once that has said "booted".
    pub(crate) fn start(mut qemu: Command, folder: &'a Path, shell: &'static str) -> Self {
        let mut process =
            qemu.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("QEMU runs");
        let port = BufReader::new(process.stdout.take().expect("a pipe"));
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            let mut lines = port.split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        let running = Self { process, lines, folder, shell };
        running.read_until("booted");
        running
    }

    /// Runs a script as root and in `/root`, up to the first command that fails.
    ///
    /// # Panics
    /// If it does not end in time, or the guest fails.
    pub fn run(&mut self, script: &str) -> GuestRun {
        let (shell, quoted) = (self.shell, script.replace('\'', r"'\''"));
        // Through a file, as the port is slow and a background job would write to it later.
        self.send(&format!(
            "cd /root; {shell} -eo pipefail -c '{quoted}' </dev/null >/run/output 2>&1; status=$?; \
             cat /run/output; rm /run/output; printf '\\n{END}%s\\n' $status"
        ));
        let (output, status) = self.read_until(END);
        GuestRun { status: status.parse().expect("a status"), output: output.trim_end().to_owned() }
    }

    /// Kills QEMU, which loses all that is in the guest's RAM.
    pub fn cut_power(self) {}

    /// Stops every service, and waits for the machine to turn itself off.
    pub fn shut_down(mut self) {
        self.send("systemctl poweroff");
        while self.lines.recv_timeout(TIME_LIMIT).is_ok() {}
        let deadline = Instant::now() + Duration::from_secs(10);
        while self.process.try_wait().expect("QEMU's status").is_none() {
            assert!(Instant::now() < deadline, "the guest runs on\n{}", Qemu::logs(self.folder));
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    fn send(&mut self, line: &str) {
        let port = self.process.stdin.as_mut().expect("a pipe");
        writeln!(port, "{line}").expect("QEMU runs");
    }

    /// The lines before the first that starts with `start`, and the rest of that one.
    fn read_until(&self, start: &str) -> (String, String) {
        let (deadline, mut before) = (Instant::now() + TIME_LIMIT, String::new());
        loop {
            let line = self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            let line = line.unwrap_or_else(|cause| {
                panic!("the guest failed ({cause})\n{}{before}", Qemu::logs(self.folder))
            });
            match line.strip_prefix(start) {
                Some(rest) => return (before, rest.to_owned()),
                None => before.extend([&line, "\n"]),
            }
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

//! The audit lines of the log: who did what to which tenant, and from where.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

const PERIOD: Duration = Duration::from_secs(1);
/// How much is kept of a text that a client has chosen.
const TEXT_BYTES_MAX: usize = 100;

/// Each kind has a limit of its own, so that a flood of one hides none of the others.
#[derive(Clone, Copy)]
pub enum Kind {
    Admin,
    Flush,
    FailedLogin,
    WrongToken,
}

/// By kind: its name, and its most lines in a period.
const LIMITS: [(&str, u64); 4] =
    [("admin", 2000), ("flush_all", 50), ("login_failed", 20), ("token_refused", 20)];

#[derive(Default)]
struct Window {
    began: Option<Instant>,
    events: u64,
}

#[derive(Default)]
pub struct Audit([Mutex<Window>; LIMITS.len()]);

impl Audit {
    /// `fields` gives an object. Any text in it that a client has chosen must be [`quoted`].
    pub fn log(&self, kind: Kind, fields: impl FnOnce() -> Value) {
        let (name, most) = LIMITS[kind as usize];
        self.end_period(kind as usize);
        let mut window = self.0[kind as usize].lock().expect("a panic aborts");
        window.began.get_or_insert_with(Instant::now);
        window.events += 1;
        if window.events <= most {
            drop(window);
            write(name, fields());
        }
    }

    /// Reports the events that were left out. Call it about once a second.
    pub fn tick(&self) {
        (0..LIMITS.len()).for_each(|kind| self.end_period(kind));
    }

    fn end_period(&self, kind: usize) {
        let ((name, most), mut window) =
            (LIMITS[kind], self.0[kind].lock().expect("a panic aborts"));
        if window.began.is_some_and(|began| began.elapsed() >= PERIOD)
            && let count @ 1.. = std::mem::take(&mut *window).events.saturating_sub(most)
        {
            write("left_out", json!({ "of": name, "count": count }));
        }
    }
}

/// A client's bytes as short, printable ASCII.
pub fn quoted(bytes: &[u8]) -> String {
    bytes[..bytes.len().min(TEXT_BYTES_MAX)].escape_ascii().to_string()
}

fn write(event: &str, mut fields: Value) {
    fields["event"] = event.into();
    tracing::info!("audit {fields}");
}

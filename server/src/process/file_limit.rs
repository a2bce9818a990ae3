//! The limit on open files (`ulimit -n`).

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the limit to `wanted`, or as far as this user may. A limit that stays too low is only
/// logged, because the server works until that many clients connect.
pub fn raise(wanted: u64) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if current.is_none_or(|current| current >= wanted) {
        return;
    }
    let raised = Rlimit { current: Some(wanted), maximum: maximum.map(|most| most.max(wanted)) };
    if setrlimit(Resource::Nofile, raised).is_err() {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        tracing::warn!(
            "too few files may be open for -c connections; raise `ulimit -n` to {wanted}"
        );
    }
}

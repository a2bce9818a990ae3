//! The thread that reads files again, changes the memory limit and saves the tenants' totals, so that
//! no core waits for that.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use crate::instance::{Instance, Reload};
use crate::net::tls_config::Tls;
use crate::process::log_file;

/// memcached reads the file of `-S` at each login, so nobody sends it a signal for that. The file
/// is checked this often instead.
const PERIOD: Duration = Duration::from_secs(1);

/// The thread ends with the instance. It is not joined, as a read may never return.
pub fn start(instance: &Arc<Instance>, requests: Receiver<Reload>) -> io::Result<()> {
    let (instance, mut saved) = (Arc::downgrade(instance), Instant::now());
    let body = move || {
        loop {
            let request = requests.recv_timeout(PERIOD);
            let Some(instance) = instance.upgrade() else { return };
            match request {
                Ok(Reload::Everything) => reload(&instance),
                // A client may have gone before its outcome is known.
                Ok(Reload::Certificates(reporter)) => {
                    let is_done = instance.tls.as_ref().is_some_and(Tls::refresh);
                    let _ = reporter.try_send(is_done.then_some(()).ok_or_else(String::new));
                }
                Ok(Reload::MemoryLimit(bytes, reporter)) => {
                    let outcome = instance.set_memory_limit(bytes);
                    let _ = reporter.try_send(outcome.map_err(|error| error.to_string()));
                }
                Err(_) if instance.access.users.is_outdated() => instance.access.users.reload(),
                Err(_) => {}
            }
            instance.access.audit.tick();
            if let Some(tenants) = &instance.access.tenants
                && saved.elapsed() >= tenants.totals_period()
            {
                tenants.save_totals();
                saved = Instant::now();
            }
        }
    };
    std::thread::Builder::new().name("reload".to_owned()).spawn(body).map(drop)
}

/// Each part that cannot be read stays as it was, and does not hold the others back.
fn reload(instance: &Instance) {
    log_file::reopen();
    instance.access.users.reload();
    instance.access.tokens.reload();
    if let Some(tls) = &instance.tls {
        tls.refresh();
    }
    if let Some(cluster) = &instance.cluster {
        cluster.reload();
        if let Some(catch_up) = &instance.catch_up {
            catch_up.secret.reload();
            catch_up.set_nodes(cluster.nodes());
        }
    }
}

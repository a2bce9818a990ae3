//! The thread that reads files again, so that no core waits for a file system.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use crate::instance::{Instance, Reload};
use crate::net::tls_config::Tls;
use crate::process::log_file;

/// memcached reads the file of `-S` at each login, so nobody sends it a signal for that. The file
/// is checked this often instead.
const SASL_PERIOD: Duration = Duration::from_secs(1);

/// The thread ends with the instance. It is not joined, as a read may never return.
pub fn start(instance: &Arc<Instance>, requests: Receiver<Reload>) -> io::Result<()> {
    let period = if instance.access.users.has_sasl_file() { SASL_PERIOD } else { Duration::MAX };
    let instance = Arc::downgrade(instance);
    let body = move || {
        loop {
            let request = requests.recv_timeout(period);
            let Some(instance) = instance.upgrade() else { return };
            match request {
                Ok(Reload::Everything) => reload(&instance),
                Ok(Reload::Certificates(outcome)) => {
                    // The client may have gone.
                    let _ = outcome.try_send(instance.tls.as_ref().is_some_and(Tls::refresh));
                }
                Err(_) if instance.access.users.is_outdated() => instance.access.users.reload(),
                Err(_) => {}
            }
        }
    };
    std::thread::Builder::new().name("reload".to_owned()).spawn(body).map(drop)
}

/// Each part that cannot be read stays as it was, and does not hold the others back.
fn reload(instance: &Instance) {
    log_file::reopen();
    instance.access.users.reload();
    if let Some(token) = &instance.access.admin_token {
        token.reload();
    }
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

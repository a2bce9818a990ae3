//! The server's modules import only downwards, as the diagram in `main.rs` shows.

use std::path::Path;

#[test]
fn no_module_imports_a_higher_one() {
    let layers = [
        "text_file",
        "process",
        "protocol",
        "storage",
        "metrics",
        "access",
        "net",
        "catch_up",
        "traffic",
        "history",
        "instance",
        "command",
        "connection",
        "core",
        "admin",
        "cli",
        "tools",
        "serve",
    ];
    windrow_testkit::check_layers(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &layers);
}

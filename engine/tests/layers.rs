//! The engine's folders import only downwards.

use std::path::Path;

/// Lowest first, as in the diagram of `docs/architecture.md`.
const LAYERS: [&str; 13] = [
    "base",
    "format",
    "device",
    "index",
    "log",
    "cache",
    "state",
    "ops",
    "background",
    "open",
    "api",
    "tools",
    "sim",
];

#[test]
fn no_layer_imports_a_higher_one() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    windrow_testkit::check_layers(&source, &LAYERS);
}

//! Compiles the shim against an installed SPDK, and links SPDK statically.

fn main() {
    println!("cargo::rerun-if-changed=shim");
    #[cfg(feature = "spdk")]
    spdk::build();
}

#[cfg(feature = "spdk")]
mod spdk {
    use std::collections::HashSet;
    use std::path::{Path, PathBuf};

    const LINT_ONLY: &str = "WINDROW_SPDK_LINT_ONLY";
    const PACKAGES: [&str; 4] = ["spdk_nvme", "spdk_sock_posix", "spdk_env_dpdk", "spdk_syslibs"];
    /// The parts of DPDK under SPDK's environment. The constructors of the rest, for Ethernet and
    /// power management, would only cost memory.
    const DPDK_CORE: [&str; 9] =
        ["eal", "argparse", "kvargs", "log", "telemetry", "mempool", "ring", "bus_pci", "pci"];

    pub fn build() {
        println!("cargo::rerun-if-env-changed={LINT_ONLY}");
        if std::env::var_os(LINT_ONLY).is_some_and(|value| value == "1") {
            return;
        }
        let probe = |name| pkg_config::Config::new().cargo_metadata(false).probe(name);
        let packages = match PACKAGES.into_iter().map(probe).collect::<Result<Vec<_>, _>>() {
            Ok(packages) => packages,
            Err(cause) => {
                eprintln!("{cause}");
                println!(
                    "cargo::error=the feature `spdk` needs SPDK 26.05, which pkg-config cannot \
                     find; install it (https://spdk.io/doc/getting_started.html) and add its \
                     lib/pkgconfig to PKG_CONFIG_PATH, or set {LINT_ONLY}=1 to lint without it"
                );
                return;
            }
        };

        cc::Build::new()
            .files(["shim/env.c", "shim/controller.c", "shim/admin.c", "shim/queue.c"])
            .includes(packages.iter().flat_map(|package| &package.include_paths))
            .define("_GNU_SOURCE", None)
            // SPDK's headers have such parameters.
            .flag("-Wno-unused-parameter")
            .compile("windrow_spdk_shim");

        // ISA-L is named by its archives' paths in SPDK's build tree, which may be gone. The
        // installed copies are therefore looked for first.
        let archives = || packages.iter().flat_map(|package| &package.link_files);
        let installed = packages.iter().flat_map(|package| &package.link_paths);
        for folder in installed.map(PathBuf::as_path).chain(archives().flat_map(|one| one.parent()))
        {
            println!("cargo::rustc-link-search=native={}", folder.display());
        }
        let names = packages.iter().flat_map(|package| &package.libs).map(String::as_str);
        let mut linked = HashSet::new();
        let (own, system): (Vec<_>, Vec<_>) = names
            .chain(archives().filter_map(|archive| library_name(archive)))
            .partition(|name| link_kind(name) != "dylib");
        // The linker looks in a library only for what those before it need.
        for name in own.into_iter().chain(system) {
            if linked.insert(name) {
                println!("cargo::rustc-link-lib={}={name}", link_kind(name));
            }
        }
    }

    fn library_name(archive: &Path) -> Option<&str> {
        archive.file_stem()?.to_str()?.strip_prefix("lib")
    }

    /// All that SPDK built is linked statically, also if it has shared libraries beside.
    ///
    /// Transports and drivers register themselves from constructors that nothing refers to, so
    /// their archives go in whole. Unlike a raw linker argument, a kind reaches dependants.
    fn link_kind(name: &str) -> &'static str {
        let dpdk = name.strip_prefix("rte_");
        if name.starts_with("spdk_") || dpdk.is_some_and(|part| DPDK_CORE.contains(&part)) {
            "static:+whole-archive,-bundle"
        } else if dpdk.is_some() || name.starts_with("isal") {
            "static:-bundle"
        } else {
            "dylib"
        }
    }
}

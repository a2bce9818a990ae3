//! Every scenario at a tiny scale, against the real windrow and its real peers.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use windrow_testkit::{skip, tool};

const BENCH: &str = env!("CARGO_BIN_EXE_windrow-bench");
const COMPARE: &str = "compare --data-size 32M --load-items 5000 --ext-threads 4";

/// A folder on a disk, or `None` if windrow or one of `tools` is missing.
fn folder(tools: &[&str]) -> Option<TempDir> {
    if !Path::new(BENCH).with_file_name("windrow").is_file() {
        skip("windrow is not built; test with --workspace");
        return None;
    }
    if let Some(name) = tools.iter().find(|name| tool(name).is_none()) {
        skip(&format!("{name} is not installed"));
        return None;
    }
    Some(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
}

fn try_run(folder: &TempDir, arguments: &str) -> Result<Vec<Value>, String> {
    let mut command = Command::new(BENCH);
    command.current_dir(folder).args(arguments.split_whitespace());
    let output =
        command.args("--seconds 0.1 --rounds 1 --folder . --json".split(' ')).output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    let results: Value = serde_json::from_slice(&output.stdout).unwrap();
    Ok(results["scenarios"].as_array().unwrap().clone())
}

/// Each scenario must have figures, and each of its sides must have done work.
fn run(folder: &TempDir, arguments: &str) -> Vec<Value> {
    let scenarios = try_run(folder, arguments).unwrap();
    for scenario in &scenarios {
        let (figures, sides) = (list(&scenario["figures"]), list(&scenario["sides"]));
        assert!(figures[0]["value"].is_f64(), "{scenario}");
        assert!(sides.iter().all(|side| number(&side["median"]["per_second"]) > 0.0), "{scenario}");
    }
    scenarios
}

fn compare(tools: &[&str], names: &str) -> Vec<Value> {
    folder(tools).map_or(Vec::new(), |folder| run(&folder, &format!("{COMPARE} --only {names}")))
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// One field of each side.
fn medians(scenario: &Value, field: &str) -> Vec<Option<f64>> {
    list(&scenario["sides"]).iter().map(|side| side["median"][field].as_f64()).collect()
}

#[test]
fn an_encrypted_store_is_compared_with_one_in_the_clear() {
    compare(&[], "encryption").iter().for_each(|one| assert_eq!(list(&one["figures"]).len(), 2));
}

#[test]
fn a_neighbour_is_held_to_its_limit() {
    for scenario in compare(&[], "neighbour") {
        assert!(number(&scenario["figures"][2]["value"]) < 5500.0, "{scenario}");
    }
}

#[test]
fn every_side_of_a_flash_scenario_reads_the_device() {
    let scenarios =
        compare(&["memcached", "fio"], "flash-1k,flash-1k-plain,flash-8k,flash-8k-plain");
    for (scenario, value_bytes) in scenarios.iter().zip([1024.0, 1024.0, 8192.0, 8192.0]) {
        assert!(medians(scenario, "read_bytes").iter().all(|&b| b > Some(0.75 * value_bytes)));
        assert_eq!(medians(scenario, "miss_share"), [Some(0.0), Some(0.0), None]);
        assert!(scenario["met"].is_boolean());
    }
}

#[test]
fn no_get_misses_in_ram() {
    for scenario in compare(&["memcached", "memcaslap"], "memaslap,ram,ram-small,ram-multiget") {
        assert!(
            medians(&scenario, "miss_share").iter().all(|&share| share == Some(0.0)),
            "{scenario}"
        );
    }
}

#[test]
fn the_mixes_are_compared_with_memcached_and_those_of_sets_with_fio() {
    let scenarios = compare(&["memcached", "fio"], "twitter-52,twitter-14,twitter-12,twitter-37");
    for (scenario, sides) in scenarios.iter().zip([2, 2, 3, 3]) {
        assert_eq!(
            (list(&scenario["sides"]).len(), list(&scenario["figures"]).len()),
            (sides, sides)
        );
        assert!(medians(scenario, "miss_share")[0] <= Some(0.0), "{scenario}");
    }
}

#[test]
fn gets_are_checked_in_the_protocol_of_redis_too() {
    for scenario in compare(&["memcached", "redis-server"], "ram-small --valkey redis-server") {
        assert_eq!(medians(&scenario, "miss_share"), [Some(0.0); 3]);
        assert_eq!(scenario["figures"][2]["unit"], "× Valkey");
    }
}

#[test]
fn sets_are_compared_with_extstore_and_redis() {
    let scenarios = compare(&["memcached", "redis-server"], "load,durable");
    for (scenario, unit) in scenarios.iter().zip(["× extstore", "× Redis"]) {
        let rates = medians(scenario, "per_second");
        let ratio = rates[0].unwrap() / rates[1].unwrap();
        assert_eq!(scenario["figures"][0]["unit"], unit);
        assert!((number(&scenario["figures"][0]["value"]) / ratio - 1.0).abs() < 1e-9);
    }
}

#[test]
fn overwrites_cost_windrow_no_item() {
    for scenario in compare(&["memcached"], "overwrite") {
        assert_eq!(medians(&scenario, "miss_share")[..2], [Some(0.0); 2]);
    }
}

#[test]
fn the_lru_has_the_hit_ratio_that_theory_gives() {
    for scenario in compare(&[], "hit-ratio") {
        // Che's approximation gives 71% for a fifth of 65,536 keys.
        assert!((66.0..76.0).contains(&number(&scenario["figures"][1]["value"])), "{scenario}");
    }
}

#[test]
fn each_network_path_is_measured_as_itself() {
    let Some(folder) = folder(&[]) else { return };
    assert_eq!(list(&run(&folder, &format!("{COMPARE} --only idle"))[0]["figures"]).len(), 2);
    match try_run(&folder, &format!("{COMPARE} --only net,net-plain")) {
        Err(errors) if errors.contains("did not start") && errors.contains("io_uring") => {
            skip("io_uring is denied");
        }
        scenarios => scenarios.unwrap().iter().for_each(|scenario| {
            let name = |side: usize| scenario["sides"][side]["name"].as_str().unwrap();
            assert!(name(0).contains("net uring") && name(1).contains("net epoll"));
        }),
    }
}

#[test]
fn curves_are_written_as_plots_beside_the_table() {
    let Some(folder) = folder(&["memcached"]) else { return };
    let scenarios = run(&folder, &format!("{COMPARE} --only curve-flash,curve-ram --output out"));
    let read = |name: &str| fs::read_to_string(folder.path().join("out").join(name)).unwrap();
    assert_eq!(list(&scenarios[0]["curves"][1]["points"]).len(), 6);
    assert!(
        read("results.md").contains("(curve-ram.svg)") && read("results.json").contains("p99_us")
    );
    assert!(
        read("curve-flash.svg").contains("extstore") && read("curve-ram.svg").contains("<polyline")
    );
}

fn figure(scenario: &Value, index: usize) -> f64 {
    number(&scenario["figures"][index]["value"])
}

/// Each scenario must be judged.
fn cache(tools: &[&str], arguments: &str) -> Vec<Value> {
    let Some(folder) = folder(tools) else { return Vec::new() };
    let scenarios = run(&folder, &format!("cache --device-size 32M --duration 1 {arguments}"));
    assert!(scenarios.iter().all(|scenario| scenario["met"].is_boolean()));
    scenarios
}

#[test]
fn a_store_that_cannot_evict_is_found_to_lose_nothing() {
    let Some(folder) = folder(&[]) else { return };
    let mut command = Command::new(BENCH);
    command.current_dir(&folder).args("cache --device-size 64M --duration 0.2".split(' '));
    command.args("--only full-locks,full-touches --folder . --json -- -M".split(' '));
    let results: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    assert_eq!(list(&results["scenarios"]).len(), 2);
    for scenario in list(&results["scenarios"]) {
        assert!(scenario["work"].as_str().unwrap().contains("take 78.0%"), "{scenario}");
        assert_eq!((figure(scenario, 0), &scenario["met"]), (0.0, &Value::Bool(true)));
    }
}

#[test]
fn what_is_kept_or_lost_is_a_share_of_the_items() {
    let names = "full-rewrites,hot-set-30,mixed-ttls,tenant-hot-set-40,tenant-expiry";
    for scenario in cache(&[], &format!("--only {names}")) {
        assert!((0.0..=100.0).contains(&figure(&scenario, 0)), "{scenario}");
    }
}

#[test]
fn every_new_item_is_seen_to_be_written() {
    let scenarios = cache(&[], "--value-size 1K --laps 1 --only sets-new,tenant-wear,trickle");
    // The trickle's keys and values alone are 0.93 GiB a day.
    assert!(scenarios.iter().all(|scenario| figure(scenario, 0) > 0.9), "{scenarios:?}");
}

#[test]
fn a_small_change_is_measured_alone_and_in_a_burst() {
    for scenario in cache(&[], "--only touch,append") {
        assert!(figure(&scenario, 0) > 0.0 && figure(&scenario, 1) > 0.0, "{scenario}");
    }
}

#[test]
fn changes_of_one_key_are_compared_with_memcached() {
    for scenario in cache(&["memcached"], "--only locks,counter,appenders") {
        let peer = list(&scenario["sides"]).last().unwrap();
        assert!(peer["name"].as_str().unwrap().starts_with("memcached 1."), "{scenario}");
    }
}

#[test]
fn crowds_are_served_by_both_servers_and_a_tenant_is_held_to_its_limit() {
    let Some(folder) = folder(&["memcached"]) else { return };
    let names = "tenant-rate,crowd,uploaders,late-readers,burst,stalled";
    let small = "--clients 5 --memory 36 --device-size 256M";
    let scenarios = run(&folder, &format!("fairness {small} --only {names}"));
    for scenario in &scenarios {
        assert!(scenario["met"].is_boolean() && figure(scenario, 0) == 0.0, "{scenario}");
    }
    assert!(figure(&scenarios[0], 2) < 110.0, "{}", scenarios[0]);
    assert!(scenarios[1..].iter().all(|scenario| list(&scenario["sides"]).len() == 2));
}

#[test]
fn a_trace_that_fits_misses_once_for_each_key() {
    let Some(folder) = folder(&["memcached"]) else { return };
    // Each key comes twice in a row, so its second get would overtake the set if it did not wait.
    let keys = || (0..1000u32).map(|request| request / 2 % 100);
    let text: String = keys().map(|key| format!("user:{key}\r\n")).collect();
    let binary = keys().flat_map(u32::to_be_bytes).collect();
    for (format, bytes) in [("text", format!("\u{feff}{text}").into_bytes()), ("be32", binary)] {
        fs::write(folder.path().join("trace"), bytes).unwrap();
        let mut command = Command::new(BENCH);
        command.current_dir(&folder).args(["replay", "trace", "--format", format]);
        let output = command.args("--rounds 1 --folder . --json".split(' ')).output().unwrap();
        let results: Value = serde_json::from_slice(&output.stdout).unwrap();
        for side in ["windrow", "memcached"] {
            assert_eq!(results[side]["median"]["miss_share"], 0.1, "{results}");
        }
    }
}

#[test]
fn the_index_is_measured_full_growing_at_two_sizes_and_through_an_upgrade() {
    let Some(folder) = folder(&[]) else { return };
    let other = Path::new(BENCH).with_file_name("windrow");
    let scenarios =
        run(&folder, &format!("index --keys 200000 --memory 21 --other {}", other.display()));
    // An entry alone is 8 bytes.
    assert!(
        (8.0..16.0).contains(&number(&scenarios[0]["figures"][0]["value"])),
        "{}",
        scenarios[0]
    );
    assert!(number(&scenarios[1]["figures"][0]["value"]) > 0.0, "{}", scenarios[1]);
    assert_eq!(medians(&scenarios[2], "miss_share"), [Some(0.0), Some(0.0), None, None]);
    assert!(number(&scenarios[3]["figures"][0]["value"]) > 0.0, "{}", scenarios[3]);
    assert_eq!(list(&scenarios[4]["sides"]).len(), 4);
}

#[test]
fn the_engine_reads_the_device_or_ram_as_asked() {
    let Some(folder) = folder(&["fio"]) else { return };
    let read_bytes = |name| {
        medians(&run(&folder, &format!("engine --data-size 16M --only {name}"))[0], "read_bytes")[0]
    };
    assert!(read_bytes("device") > Some(768.0));
    if std::thread::available_parallelism().unwrap().get() < 2 {
        return skip("there is one core");
    }
    for name in ["threads", "sets", "tenant-sets"] {
        assert!(read_bytes(name) < Some(50.0), "{name}");
    }
}

#[cfg(feature = "spdk")]
#[test]
fn the_engine_is_compared_with_spdks_own_benchmark() {
    let Some(folder) = folder(&[]) else { return };
    let Some(target) = windrow_testkit::NvmfTarget::start(32 << 20, 4096) else { return };
    let engine = "engine --only spdk --data-size 32M";
    let given = format!("{engine} --target {}", target.device());
    assert!(try_run(&folder, &given).unwrap_err().contains("allow it with --overwrite"));
    assert!(fs::read(target.path()).unwrap().iter().all(|&byte| byte == 0));
    if tool("spdk_nvme_perf").is_none() {
        return windrow_testkit::skip_spdk("spdk_nvme_perf is not on PATH");
    }
    for (arguments, bytes) in [(engine, 1536.0), (&format!("{given} --overwrite"), 4096.0)] {
        assert_eq!(medians(&run(&folder, arguments)[0], "read_bytes")[1], Some(bytes));
    }
}

#[test]
fn a_node_of_a_fleet_is_measured_and_returns_warm() {
    let Some(folder) = folder(&[]) else { return };
    let scenarios = run(&folder, "catch-up --changes 5000 --only durable,return");
    assert!(number(&scenarios[1]["figures"][1]["value"]) >= 99.0);
}

#[test]
fn devices_are_written_only_with_leave() {
    let Some(folder) = folder(&["memcached", "fio"]) else { return };
    let holds_its_data = |name| fs::read(folder.path().join(name)).unwrap() == b"precious";
    ["a", "b"].iter().for_each(|name| fs::write(folder.path().join(name), "precious").unwrap());
    for (devices, expected) in [
        ("a,b", "allow it with --overwrite"),
        ("a --overwrite", "takes two"),
        ("a,./a --overwrite", "the same device"),
        ("a,absent --overwrite", "cannot find absent"),
    ] {
        let errors = try_run(&folder, &format!("{COMPARE} --devices {devices}")).unwrap_err();
        assert!(errors.contains(expected), "{errors}");
        assert!(holds_its_data("a") && holds_its_data("b"));
    }
    run(&folder, &format!("{COMPARE} --only flash-8k --devices a,b --overwrite"));
    assert!(!holds_its_data("a") && !holds_its_data("b"));
}

#[test]
fn a_scenario_that_fails_does_not_stop_the_next() {
    let Some(folder) = folder(&[]) else { return };
    let arguments = format!("{COMPARE} --only durable,idle --redis ./absent --output .");
    assert!(try_run(&folder, &arguments).unwrap_err().contains("durable: cannot run ./absent"));
    assert!(
        fs::read_to_string(folder.path().join("results.md")).unwrap().contains("% for windrow")
    );
    let errors = try_run(&folder, "compare --server-cores 0-9999").unwrap_err();
    assert!(errors.contains("not among those allowed"), "{errors}");
}

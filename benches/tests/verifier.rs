//! The generator passes a sound server, and catches each way of being unsound.

mod support;

use std::collections::HashSet;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use support::{Fault, mock};
use windrow_bench::{Control, Dataset, Generator, Mix, Report, Until, Workload};

const KEYS: u32 = 40;

fn generator(value_bytes: usize) -> Generator {
    Generator::new(Dataset::new(KEYS, 8, value_bytes).unwrap(), 1)
}

/// Stores every key twice, and reads each once.
fn overwrite_and_read(fault: Fault, timeout: Duration) -> Result<Report> {
    let (server, mut generator) = (mock(fault), generator(100));
    generator.run(server, &Workload::fill(0..KEYS))?;
    generator.run(server, &Workload::fill(0..KEYS))?;
    generator.run(server, &Workload { timeout, ..Workload::read_back(0..KEYS).pipelined(2, 1) })
}

#[test]
fn a_replay_goes_on_after_a_refused_set() {
    let mut generator = Generator::new(Dataset::new(2, 16, 100).unwrap(), 1);
    let replay = Workload::replay(0..2, [0, 0, 1].into());
    let report = generator.run(mock(Fault::RefusesSets), &replay).unwrap();
    assert_eq!((report.misses, report.declined, report.sets), (3, 3, 0));
}

#[test]
fn every_get_is_counted_as_what_it_was() {
    let all = u64::from(KEYS);
    for (fault, expected) in [
        (Fault::None, [all, 0, 0, 0]),
        (Fault::Dribbles, [all, 0, 0, 0]),
        (Fault::Forgets, [0, all, 0, 0]),
        (Fault::FlipsABit, [0, 0, all, 0]),
        (Fault::ShortensValue, [0, 0, all, 0]),
        (Fault::GivesAnotherKeysValue, [0, 0, all, 0]),
        (Fault::NamesAnotherKey, [0, 0, all, 0]),
        (Fault::KeepsFirstValue, [0, 0, 0, all]),
    ] {
        let report = overwrite_and_read(fault, Duration::from_secs(30)).unwrap();
        assert_eq!([report.hits, report.misses, report.wrong, report.older], expected, "{fault:?}");
        assert_eq!(report.check().is_ok(), expected[2..] == [0, 0], "{fault:?}");
        assert_eq!(report.check_all_hit().is_ok(), expected[0] == all, "{fault:?}");
    }
}

#[test]
fn a_broken_server_is_an_error_that_says_how() {
    for (fault, timeout_ms, expected) in [
        (Fault::HangsUpMidReply, 30_000, "closed a connection in the middle of a reply"),
        (Fault::StallsMidReply, 200, "stalled"),
        (Fault::TalksNonsense, 30_000, "HTTP/1.1 400"),
        (Fault::AnswersGetWithStored, 30_000, "with STORED"),
        (Fault::RefusesSets, 30_000, "SERVER_ERROR out of memory"),
    ] {
        let error = overwrite_and_read(fault, Duration::from_millis(timeout_ms)).unwrap_err();
        assert!(format!("{error:#}").contains(expected), "{fault:?}: {error:#}");
    }
}

#[test]
fn racing_sets_of_few_keys_raise_no_false_alarm() {
    let workload = Workload::uniform(0..KEYS, 0.5, Until::Sets(5000));
    let report = generator(100).run(mock(Fault::None), &workload).unwrap();
    report.check().unwrap();
    assert_eq!(report.sets, 5000);
    assert!(report.hits > 4000);
}

#[test]
fn a_get_must_see_the_set_ahead_of_it_in_a_pipeline() {
    let (server, mut generator) = (mock(Fault::KeepsFirstValue), generator(100));
    generator.run(server, &Workload::fill(0..1)).unwrap();
    // All are sent before any is acknowledged.
    let workload = Workload::uniform(0..1, 0.5, Until::Requests(32)).pipelined(1, 32);
    assert!(generator.run(server, &workload).unwrap().older > 0);
}

#[test]
fn a_value_that_outlives_its_delete_is_older() {
    let (server, mut generator) = (mock(Fault::None), generator(100));
    generator.run(server, &Workload::fill(0..KEYS)).unwrap();
    let deletes = Workload { mix: Mix { delete: 1.0, ..Mix::sets(0.0) }, ..Workload::fill(0..10) };
    generator.run(server, &deletes).unwrap();
    let report = generator.run(server, &Workload::read_back(0..KEYS)).unwrap();
    assert_eq!((report.older, report.hits), (10, 30));
}

#[test]
fn the_keys_of_the_next_run_are_known_beforehand() {
    let mut generator = generator(100);
    for _ in 0..2 {
        let gets = Workload::uniform(0..KEYS, 0.0, Until::Requests(15)).pipelined(1, 1);
        let gets = Workload { look_aside: true, ..gets };
        let server = mock(Fault::None);
        let keys: HashSet<u32> = generator.next_keys(&gets).unwrap().take(15).collect();
        generator.run(server, &gets).unwrap();
        let stored = |&key: &u32| {
            generator.run(server, &Workload::read_back(key..key + 1)).unwrap().hits == 1
        };
        assert_eq!((0..KEYS).filter(stored).collect::<HashSet<_>>(), keys);
    }
}

#[test]
fn values_may_be_larger_than_every_buffer() {
    let (server, mut generator) = (mock(Fault::None), generator(3 << 20));
    generator.run(server, &Workload::fill(0..6).pipelined(1, 4)).unwrap();
    assert_eq!(generator.run(server, &Workload::read_back(0..6)).unwrap().hits, 6);
}

#[test]
fn a_server_that_hangs_up_on_stats_is_an_error() {
    let mut control = Control::connect(mock(Fault::None), Duration::from_secs(30)).unwrap();
    assert!(format!("{:#}", control.stats().unwrap_err()).contains("closed the connection"));
}

#[test]
fn the_load_command_prints_its_counts_and_fails_on_a_wrong_value() {
    for (fault, status, wrong) in [(Fault::None, 0, 0), (Fault::FlipsABit, 1, 200)] {
        let output = Command::new(env!("CARGO_BIN_EXE_windrow-bench"))
            .args(["load", "--server", &mock(fault).to_string()])
            .args("--keys 50 --set-percent 0 --requests 200 --json".split(' '))
            .output()
            .unwrap();
        let results: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(output.status.code(), Some(status));
        assert_eq!(results["load"]["wrong"], wrong);
        assert_eq!(results["load"]["hits"], 200 - wrong);
    }
}

//! The output path holds a whole result or nothing.

use std::fs;

use crate::sandbox::{Sandbox, Start, concat, orders};

const TWO: Start = Start::Threads(2);

#[test]
fn overwrite_replaces_a_result_only_with_a_whole_one() {
    let sandbox = Sandbox::with_orders();
    sandbox.succeed(TWO, "shuffle --partitions 5 --output out in");
    let mut damaged = fs::read(sandbox.path("in/a.parquet")).unwrap();
    damaged[4..60].fill(0xff);
    fs::write(sandbox.path("damaged"), damaged).unwrap();
    sandbox.refuse(TWO, "shuffle --overwrite --output out in damaged", 1, &["damaged"]);

    sandbox.succeed(TWO, "shuffle --partitions 1 --overwrite --output out in/b.parquet");
    assert_eq!(sandbox.parts("out"), [orders(500..600)]);
    assert_eq!(sandbox.names("."), ["damaged", "in", "out"]);
}

#[test]
fn an_empty_folder_a_new_path_or_a_link_can_be_the_output() {
    let sandbox = Sandbox::with_orders();
    fs::create_dir(sandbox.path("empty")).unwrap();
    std::os::unix::fs::symlink("elsewhere", sandbox.path("link")).unwrap();
    for (output, real) in [("empty/", "empty"), ("a/b/c", "a/b/c"), ("link/", "elsewhere")] {
        sandbox.succeed(TWO, &format!("shuffle --partitions 1 --output {output} in"));
        assert_eq!(concat(&sandbox.parts(real)), orders(0..600));
    }
}

#[test]
fn the_next_run_restores_a_result_that_a_killed_run_had_moved_aside() {
    let sandbox = Sandbox::with_orders();
    sandbox.succeed(TWO, "shuffle --partitions 1 --output out in");
    fs::write(sandbox.path(".out.rankwire/new-1/part-00000.parquet"), "half").unwrap();
    fs::rename(sandbox.path("out"), sandbox.path(".out.rankwire/previous")).unwrap();

    assert_eq!(sandbox.run(TWO, "shuffle --output out in/b.parquet").status.code(), Some(2));
    assert_eq!(sandbox.parts("out"), [orders(0..600)]);
    assert_eq!(sandbox.names("."), ["in", "out"]);
}

#[test]
fn a_running_job_keeps_its_files() {
    let sandbox = Sandbox::with_orders();
    fs::write(sandbox.path(".out.rankwire/new-1/part-00000.parquet"), "half").unwrap();
    let lock = fs::File::create(sandbox.path(".out.rankwire/lock")).unwrap();
    lock.lock().unwrap();
    sandbox.refuse(TWO, "shuffle --output out in", 1, &["another run"]);

    lock.unlock().unwrap();
    sandbox.succeed(TWO, "shuffle --output out in");
    assert_eq!(sandbox.names("."), ["in", "out"]);
}

#[test]
fn a_read_only_result_and_a_linked_staging_folder_are_left_alone() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let sandbox = Sandbox::with_orders();
    sandbox.succeed(TWO, "shuffle --output out in");
    fs::set_permissions(sandbox.path("out"), fs::Permissions::from_mode(0o555)).unwrap();
    sandbox.refuse(TWO, "shuffle --overwrite --output out in", 2, &["read-only"]);
    fs::set_permissions(sandbox.path("out"), fs::Permissions::from_mode(0o750)).unwrap();
    sandbox.succeed(TWO, "shuffle --overwrite --output out in");
    assert_eq!(sandbox.path("out").metadata().unwrap().permissions().mode() & 0o777, 0o750);

    symlink("in", sandbox.path(".other.rankwire")).unwrap();
    sandbox.refuse(TWO, "shuffle --output other in", 1, &["must not be a link"]);
}

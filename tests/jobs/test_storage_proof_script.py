"""The launcher's proof of its storage, and its own time limit."""

import pytest

from poolkeeper.jobs import launcher
from tests.support.launch import Launch, shells

WRITES = 'touch ran "$TASK_OUTPUT/result"'


@shells
def launch(request, tmp_path):
    return Launch(request.param, tmp_path)


@pytest.mark.parametrize("proof", [launcher.marker_path("gs://bucket"), launcher.ANY_FUSE_MOUNT])
def test_nothing_runs_or_is_written_in_an_ordinary_folder(launch, proof):
    assert launch.run(WRITES, env={"POOLKEEPER_PROOF": proof}) == launcher.STORAGE_MISSING_EXIT_CODE
    assert not (launch.folder / "ran").exists()
    assert not list(launch.storage.iterdir())


def test_a_fuse_mount_is_proof_where_there_is_no_marker(launch):
    launch.replace_tool("stat", '[ "$1" != -f ] || exec echo 65735546')
    assert launch.run(WRITES, env={"POOLKEEPER_PROOF": launcher.ANY_FUSE_MOUNT}) == 0


def test_a_mount_that_goes_while_the_command_runs_gets_no_results(launch):
    (launch.storage / "marker").touch()
    script = f'{WRITES}; mv "$TASK_STORAGE" away; mkdir "$TASK_STORAGE"'
    assert launch.run(script, env={"POOLKEEPER_PROOF": "marker"}) == launcher.STORAGE_MISSING_EXIT_CODE
    assert launch.stored == {}


def test_a_commands_own_exit_code_is_not_taken_for_a_missing_storage(launch):
    assert launch.run(f"exit {launcher.STORAGE_MISSING_EXIT_CODE}") == launcher.STAGING_EXIT_CODE


def test_at_its_limit_a_command_is_warned_and_publishes_nothing_even_if_it_then_succeeds(launch):
    script = """trap 'echo saved >"$TASK_OUTPUT/log"; exit 0' TERM; sleep 600"""
    assert launch.run(script, env={"POOLKEEPER_LIMIT": "1"}, taskTimeout="1s") == launcher.TIMEOUT_EXIT_CODE
    assert (launch.stored, launch.kept()) == ({}, {"log": "saved\n"})


def test_a_command_that_ends_in_time_waits_for_no_timer(launch):
    assert launch.run(WRITES, env={"POOLKEEPER_LIMIT": "600"}, taskTimeout="10m") == 0


def test_a_timer_that_misses_sigterm_is_ended_all_the_same(launch):
    launch.shell = ["sh", "-c", 'trap "" TERM; exec "$@"', "deaf", *launch.shell]
    assert launch.run(WRITES, env={"POOLKEEPER_LIMIT": "20"}, taskTimeout="20s") == 0

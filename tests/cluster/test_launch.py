"""What both launchers share, where a cluster's file system differs from a local one."""

import json
from types import SimpleNamespace

from tensorkiln.core.progress import forwarding_log
from tensorkiln.resources.lease import RunLease
from tensorkiln.resources.messages import MessageFile
from tests.platform.processes import wait_for


def line(method, **params):
    return json.dumps({"method": method, "params": params}) + "\n"


def test_messages_survive_half_lines_and_a_writer_that_starts_again(tmp_path):
    path, seen = tmp_path / "messages", []
    handler = SimpleNamespace(handle_message=lambda message: seen.append(message["method"]))
    with (
        forwarding_log(lambda _, text: seen.append(text)),
        MessageFile(path).read_messages(handler),
        path.open("a") as file,
    ):
        slow = line("log", level="INFO", message="slow")
        file.write(line("opened") + slow[:9])
        file.flush()
        wait_for(lambda: seen, "a message")
        file.write(slow[9:] + line("closed") + slow[:9] + line("opened"))
        file.write(line("log", level="INFO", message="100% again"))
    assert seen == ["opened", "slow", "100% again", "closed"]


def test_locks_that_do_not_reach_the_ranks_fail_the_run(project, train, tmp_path, monkeypatch):
    (tmp_path / "unlocked").touch()
    monkeypatch.setattr(RunLease, "lock", property(lambda _: tmp_path / "unlocked"))
    [error] = project.run("backfill", status=1).json["pipelines"]["train"]["errors"]
    assert "does not see the run's lock" in error
    assert "MATERIALIZED" not in project.partitions("train_shards", "train", "shards").values()

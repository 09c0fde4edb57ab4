"""Running Dagster's web server and daemon for a project."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from tensorkiln.core.background import child_process
from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files.locks import opened_lock, try_lock
from tensorkiln.core.files.records import Json
from tensorkiln.core.fingerprint import stamp
from tensorkiln.core.progress import log
from tensorkiln.project.client import HOST, ended_runs, failures, reload
from tensorkiln.project.file import ENVIRONMENT_VARIABLE, Project, load_project
from tensorkiln.project.home import dagster_home

_LOG = "ui.log"
_POLL_SECONDS = 1
_STOP_SECONDS = 30


def serve(project: Project, port: int, on_load: Callable[[Project], None]) -> None:
    """Until interrupted. An edit of the project file is loaded without a restart."""
    environment = os.environ | {
        ENVIRONMENT_VARIABLE: str(project.path),
        "DAGSTER_HOME": str(dagster_home(project)),
        # `dagster dev` points to `dg`, which tensorkiln does not need.
        "PYTHONWARNINGS": os.environ.get("PYTHONWARNINGS", "ignore:Function `dev_command`"),
    }
    with opened_lock(project.state / "ui.lock") as lock:
        if not try_lock(lock):
            address = os.pread(lock, 100, 0).decode()
            raise InputError(f"`tensorkiln ui` is already serving {project.path}, at {address}.")
        _require_free(port)
        os.ftruncate(lock, os.pwrite(lock, f"http://{HOST}:{port}".encode(), 0))
        on_load(project)
        workspace = project.state / "workspace.yaml"
        module = {"module_name": "tensorkiln.workspace", "location_name": "tensorkiln"}
        workspace.write_text(json.dumps({"load_from": [{"python_module": module}]}))
        command = [sys.executable, "-m", "dagster", "dev", "--workspace", str(workspace)]
        command += ["--host", HOST, "--port", str(port)]
        # A shell starts background jobs with SIGINT ignored, and Dagster stops on nothing else.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, signal.default_int_handler)
        log.info("Starting Dagster for %s. Its log is %s.", project.path, project.state / _LOG)
        dagster = child_process(
            command,
            project.state / _LOG,
            stop_signal=signal.SIGINT,
            stop_seconds=_STOP_SECONDS,
            env=environment,
            cwd=project.state,
            process_group=0,
        )
        with dagster as process, suppress(KeyboardInterrupt):
            _watch(process, project, port, on_load)


def _watch(
    process: subprocess.Popen[bytes],
    project: Project,
    port: int,
    on_load: Callable[[Project], None],
) -> None:
    loaded, told = stamp(project.path), None
    while process.poll() is None:
        time.sleep(_POLL_SECONDS)
        if (ended := ended_runs(port)) is None:
            continue
        if told is None:
            log.info("The UI is at http://%s:%s/asset-groups. Stop it with Ctrl-C.", HOST, port)
            told = set(ended)
        for run_id in ended.keys() - told:
            _tell(ended[run_id], port)
            told.add(run_id)
        if (now := stamp(project.path)) != loaded:
            loaded = now
            try:
                on_load(load_project(project.path))
            except InputError as error:
                log.warning("%s\nUntil it is corrected, the UI keeps what it has loaded.", error)
            else:
                log.info("Loading the edited %s", project.path.name)
                reload(port)
    raise KilnError(
        f"Dagster stopped with status {process.returncode}. See {project.state / _LOG}."
    )


def _tell(run: Json, port: int) -> None:
    if run["status"] == "FAILURE":
        news = f"{run['jobName']} failed: http://{HOST}:{port}/runs/{run['runId']}"
        log.warning("%s", "\n".join([news, *failures(port, run["runId"])]))
    else:
        ending = "succeeded" if run["status"] == "SUCCESS" else "was terminated"
        log.info("%s %s.", run["jobName"], ending)


def _require_free(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise InputError(f"Port {port} cannot be used. Choose another with --port.") from error

"""A real Slurm and a real PostgreSQL, each in a folder of its own."""

import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.platform.processes import wait_for

SLURM_CLIENTS = ["sbatch", "squeue", "scancel", "scontrol", "sinfo"]
_SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
MessageTimeout=60
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port=7001 CPUs=4 Gres=gpu:1
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port=7002 CPUs=4 Gres=gpu:1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF Default=YES
PartitionName=spare Nodes=ALL PriorityTier=1
"""


def program(name, *folders):
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin", *map(str, folders)])
    return shutil.which(name, path=path) or pytest.skip(f"system program missing: {name}")


def output_of(*command, **options):
    answer = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert answer.returncode == 0, answer.stderr
    return answer.stdout.strip()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, log, ready=lambda: True, stop=signal.SIGTERM, **options):
    with log.open("a") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        wait_for(lambda: process.poll() is not None or ready(), command)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        process.send_signal(stop)
        try:
            process.wait(60)
        finally:
            process.kill()


@contextmanager
def private_network(log):
    """Yields the words that run a command in a network that has only loopback."""
    ip, as_root = program("ip"), os.geteuid() == 0
    unshare = [program("unshare"), "--net", *([] if as_root else ["-c", "--keep-caps"])]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("system program missing: an unshare that may make a network namespace")
    # With 127.0.0.1 alone, name resolution takes the machine to have no IPv4.
    script = f"{ip} link set lo up && {ip} address add 127.0.0.2/8 dev lo && echo up && exec cat"
    command = [*unshare, "sh", "-c", script]
    with serving(command, log, lambda: "up\n" in log.read_text(), stdin=subprocess.PIPE) as holder:
        user = [] if as_root else ["--user", "--preserve-credentials"]
        yield [program("nsenter"), f"--target={holder.pid}", "--net", *user]


@contextmanager
def slurm_cluster(folder):
    """Two nodes with a pretended GPU each. Yields the variables that lead its clients to it."""
    names = ["munged", "slurmctld", "slurmd", *SLURM_CLIENTS]
    paths, log = {name: program(name) for name in names}, folder / "log"
    host = socket.gethostname().partition(".")[0]
    conf, key = folder / "slurm.conf", folder / "munge.key"
    conf.write_text(_SLURM_CONF.format(host=host, user=getpass.getuser(), folder=folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")
    key.touch(0o600)
    key.write_bytes(os.urandom(64))
    (folder / "bin").mkdir()
    variables = {"SLURM_CONF": str(conf), "PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
    environment = os.environ | variables

    def ask(*command):
        return output_of(*command, env=environment)

    with ExitStack() as servers:
        inside = servers.enter_context(private_network(log))

        def serve(name, *flags, ready=lambda: True):
            command = [*inside, paths[name], *flags]
            servers.enter_context(serving(command, log, ready, env=environment))

        for name in SLURM_CLIENTS:
            words = shlex.join([*inside, paths[name]])
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = folder / "munge.socket"
        serve("munged", "--foreground", "--force", f"--socket={munge}", *files, ready=munge.exists)
        serve("slurmctld", "-D", ready=(folder / "state/clustername").exists)
        serve("slurmd", "-D", "-N", "one")
        serve("slurmd", "-D", "-N", "two", ready=lambda: ask("sinfo", "-ho%t") == "idle")
        try:
            yield variables
        finally:
            ask("scancel", f"--user={getpass.getuser()}")
            wait_for(lambda: not ask("squeue", "--noheader"), "the jobs to end")


@contextmanager
def postgres_server():
    """Yields its URL. It refuses to run as root, and pytest's folders let nobody else in."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    initdb, postgres, is_ready = (program(n, *debian) for n in ("initdb", "postgres", "pg_isready"))
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), str(free_port())
        options = {"cwd": folder}
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")
            options["user"] = "nobody"
        flags = [
            "--username=dagster",
            "--auth=trust",
            "--encoding=UTF8",
            "--no-locale",
            "--no-sync",
        ]
        output_of(initdb, "data", *flags, **options)

        def ready():
            command = [is_ready, "--quiet", "--host=127.0.0.1", f"--port={port}"]
            return subprocess.run(command).returncode == 0

        command = [postgres, "-D", "data", "-F", "-h", "127.0.0.1", "-p", port, "-k", ""]
        # On SIGTERM it would wait for its clients.
        with serving(command, folder / "log", ready, signal.SIGINT, **options):
            yield f"postgresql+psycopg2://dagster@127.0.0.1:{port}/postgres"

"""Starts a one-node Slurm on loopback, and generates a dataset that takes longer than the walltime of one job.

It requires root and Debian's slurm-wlm and munge. It changes no system configuration, and stops its processes.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
from peers import EMSIM

import emsim

SAMPLE_COUNT = 10_000  # over two minutes on one core; Slurm enforces time limits only every 30 s
CLUSTER_CONFIG = 'kind = "slurm"\njobs = 1\nwalltime = "00:01:00"\ninterface = "lo"\n'
SLURM_CONF = """
ClusterName=check
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
JobCompType=jobcomp/filetxt
JobCompLoc={directory}/jobs.txt
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
KillWait=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4096
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_command(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_until(condition, failure_message):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"FAILED: {failure_message}")
        time.sleep(0.5)


def start_process(stack, command, **options):
    process = stack.enter_context(psutil.Popen(command, **options))
    stack.callback(lambda: process.poll() is None and process.terminate())
    return process


def start_slurm(stack, directory):
    host = socket.gethostname().split(".")[0]
    (directory / "slurm.conf").write_text(
        SLURM_CONF.format(host=host, directory=directory, ports=[find_free_port(), find_free_port()])
    )
    os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
    subprocess.run(["mungekey", "--create", f"--keyfile={directory}/munge.key"], check=True)
    log_file = stack.enter_context((directory / "daemons.log").open("w"))
    munge_options = [
        f"--socket={directory}/munge.socket",
        *(f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")),
    ]
    start_process(stack, ["munged", "--foreground", *munge_options], stderr=log_file)
    wait_until((directory / "munge.socket").exists, "munged did not start")
    for daemon in ("slurmctld", "slurmd"):
        start_process(stack, [daemon, "-D"], stdout=log_file, stderr=log_file)
    wait_until(lambda: run_command("sinfo", "--noheader", "--format=%T") == "idle", "the node did not come up")
    stack.callback(wait_until, lambda: not run_command("squeue", "--noheader"), "a job would not end")
    stack.callback(run_command, "scancel", "--partition=main")


def list_listening_addresses(directory):
    """Return the listening addresses of the processes with this SLURM_CONF: Slurm, the client and the workers."""
    addresses = set()
    for process in psutil.process_iter(["environ", "net_connections"]):
        if (process.info["environ"] or {}).get("SLURM_CONF") == str(directory / "slurm.conf"):
            addresses |= {
                connection.laddr.ip
                for connection in process.info["net_connections"] or ()
                if connection.status == "LISTEN"
            }
    return addresses


def check_generation(stack, directory):
    (directory / "cluster.toml").write_text(CLUSTER_CONFIG)
    options = ["--count", str(SAMPLE_COUNT), "--cluster", "cluster.toml", "-o", "my data"]
    client, addresses = start_process(stack, [*EMSIM, "generate", "tumour-maps", *options], cwd=directory), set()
    while client.poll() is None:
        addresses |= list_listening_addresses(directory)
        time.sleep(2)
    wait_until(lambda: not run_command("squeue", "--noheader"), "the run left jobs in the queue")
    states = re.findall(r"JobState=(\w+)", (directory / "jobs.txt").read_text())
    print(f"Exit status {client.returncode}. Jobs ended as: {', '.join(states)}. Listeners: {', '.join(addresses)}.")
    summary = emsim.verify(directory / "my data", samples=100)
    print(
        f"{summary['samples_matching_hashes']:,} samples; 100 solved again, bit-identical: {summary['bit_identical']}."
    )
    is_complete = (
        client.returncode == 0 and summary["samples_matching_hashes"] == SAMPLE_COUNT and summary["bit_identical"]
    )
    return is_complete and "TIMEOUT" in states and addresses == {"127.0.0.1"}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory_name, ExitStack() as stack:
        Path(directory_name).chmod(0o711)  # munged requires that every user can reach its socket
        start_slurm(stack, Path(directory_name))
        has_passed = check_generation(stack, Path(directory_name))
    print("PASSED" if has_passed else "FAILED")
    sys.exit(not has_passed)

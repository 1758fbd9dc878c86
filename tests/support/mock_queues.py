"""Mock PBS and Slurm commands that run jobs on this machine. A job's ID is its process group ID."""

import sys

_COMMON_SOURCE = """
import os, pathlib, re, subprocess, sys
job_log = pathlib.Path(sys.argv[0]).with_name("jobs")

def submit_job(cluster):
    script = pathlib.Path(sys.argv[-1]).read_text()
    if job_log.with_name("break-first-job").exists() and not job_log.exists():
        script = "exit 1"
    null = subprocess.DEVNULL
    job = subprocess.Popen(["bash", "-c", script], stdout=null, stderr=null, process_group=0)
    print(job.pid, cluster, file=job_log.open("a"))
    return job.pid

def list_jobs():
    cluster = next((word.partition("=")[2] for word in sys.argv if word.startswith("--clusters=")), "local")
    jobs = [job for job, owner in map(str.split, job_log.read_text().splitlines()) if owner == cluster]
    return [job for job in jobs if (path := pathlib.Path(f"/proc/{job}/cmdline")).exists() and path.read_bytes()]
"""
_CANCEL_SOURCE = "for job in set(sys.argv) & set(list_jobs()):\n    os.killpg(int(job), 9)"
_COMMAND_SOURCES = {
    "qsub": "print(f'{submit_job(\"local\")}.server')",
    "qstat": "for job in list_jobs():\n    print(f'{job}.server  emsim  R')",
    "qdel": _CANCEL_SOURCE,
    "sbatch": """
header = " ".join(re.findall(r"^#SBATCH (.*)", pathlib.Path(sys.argv[-1]).read_text(), re.MULTILINE))
if len(set(re.findall(r"--mem(|-per-cpu|-per-gpu)[= ]", header))) > 1:
    sys.exit("sbatch: fatal: --mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.")
clusters = re.search(r"--clusters=(\\S+)", header)
cluster = clusters[1].split(",")[-1] if clusters else "local"
print(f"Submitted batch job {submit_job(cluster)}" + f" on cluster {cluster}" * bool(clusters))
""",
    "squeue": "print(*([] if 'SQUEUE_PARTITION' in os.environ else list_jobs()), sep='\\n')",
    "scancel": _CANCEL_SOURCE,
}


def install_mock_queues(directory):
    for name, source in _COMMAND_SOURCES.items():
        (directory / name).write_text(f"#!{sys.executable} -S\n{_COMMON_SOURCE}\n{source}")
        (directory / name).chmod(0o755)


def list_submitted_jobs(directory):
    return [int(line.split()[0]) for line in (directory / "jobs").read_text().splitlines()]

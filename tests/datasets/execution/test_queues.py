"""Job scripts, and runs through mock PBS and Slurm commands. benchmarks/slurm_check.py uses a real Slurm."""

import os
import shlex

import psutil
import pytest

import emsim
from emsim.core import extras
from emsim.datasets.execution import queues
from emsim.datasets.execution.sizing import ResourceRequirements
from tests.support.mock_queues import install_mock_queues, list_submitted_jobs
from tests.support.runs import RODS_RECIPE, have_processes_exited, wait_until

NAME_WITH_METACHARACTERS = "a b'$(touch ran)"
GPU_REQUIREMENTS = ResourceRequirements(2e9, 4, gpu_memory_bytes=1e9)


@pytest.fixture(name="mock_queues")
def set_up_mock_queues(tmp_path, monkeypatch):
    install_mock_queues(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(queues, "_LISTING_INTERVAL_S", 0.2)
    (tmp_path / "rods.toml").write_text(RODS_RECIPE)


def build_header(tmp_path, directives, requirements, **keys):
    """Return the options in a Slurm job's script, and the job's size."""
    queue = queues.load_queue({"kind": "slurm", "directives": directives, **keys}).add_gpu_request(requirements)
    job_size = queue.compute_job_size(requirements, 1000)
    script = queues.make_job(queue, job_size, "tls://127.0.0.1:1", "one", tmp_path, tmp_path / "key").job_script()
    return [
        line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith(("#SBATCH", "exec"))
    ], job_size


@pytest.mark.slow
def test_queue_run_replaces_failed_job(tmp_path, mock_queues, cli):
    (tmp_path / "break-first-job").touch()
    (tmp_path / "cluster.toml").write_text('Kind = "PBS"\ninterface = "lo"\nwalltime = 00:10:00')
    assert "Solved 12" in cli("generate", "rods.toml", "-o", NAME_WITH_METACHARACTERS, "--cluster", "cluster.toml")
    jobs = list_submitted_jobs(tmp_path)
    assert len(jobs) == 2 and not (tmp_path / "ran").exists() and not list(tmp_path.glob("*/logs/.key*"))
    wait_until(lambda: have_processes_exited(psutil.Process(job) for job in jobs if psutil.pid_exists(job)), 10)
    assert emsim.verify(NAME_WITH_METACHARACTERS, samples=12)["bit_identical"]


def test_job_on_remote_slurm_cluster_is_tracked_and_cancelled(tmp_path, mock_queues, monkeypatch, cli):
    monkeypatch.setenv("SQUEUE_PARTITION", "unrelated")
    directives = '["--clusters=first,other", "--mem-per-cpu=4G"]'
    (tmp_path / "cluster.toml").write_text(f'kind = "slurm"\ninterface = "lo"\ndirectives = {directives}')
    assert "Solved 12" in cli("generate", "rods.toml", "--cluster", "cluster.toml")
    (job,) = list_submitted_jobs(tmp_path)
    wait_until(lambda: not psutil.pid_exists(job) or have_processes_exited([psutil.Process(job)]), 5)


@pytest.mark.parametrize(
    ("directive", "requests_gpu"),
    [
        *((text, False) for text in ("--partition=gpu", "-p gpu", "-Cgpu", "--qos=gpu-long", "--gres=scratch:1")),
        *((text, False) for text in ("--gpu-bind=closest", "--mem-per-gpu=8G", '--comment="needs --gpus=1"')),
        *((text, True) for text in ("--gres=gpu", "--gres=tmp:2,gpu:a100:1", "--gres gpu:2", "--gres=gpu:1g.5gb:1")),
        *((text, True) for text in ("-G1", "-G 1", "-p gpu --gpus=a100:1", "--gpus-per-n=1", "--gpus-per-task=1")),
        ("--tres-per-task=gres/gpu=1", True),
    ],
)
def test_default_gpu_request_is_added_without_gpu_directive(tmp_path, directive, requests_gpu):
    assert ("--gpus=1" in build_header(tmp_path, [directive], GPU_REQUIREMENTS)[0]) != requests_gpu


def test_pbs_queue_named_gpu_is_not_a_gpu_request():
    with pytest.raises(emsim.EmsimError, match="ask for no GPU"):
        queues.Queue(kind="pbs", directives=["-q gpu"]).add_gpu_request(GPU_REQUIREMENTS)
    assert queues.Queue(kind="pbs", directives=["-l ngpus=1"]).add_gpu_request(GPU_REQUIREMENTS).directives == (
        "-l ngpus=1",
    )


@pytest.mark.parametrize(
    ("directives", "expected_size"),
    [
        (["--mem-per-cpu=1G"], (8, 3, 8 * 2**30)),
        (["--mem-per-cpu 700", "-c4"], (4, 1, 2800 * 2**20)),
        (["--mem=1G", "--mem=6g"], (8, 2, 6 * 2**30)),
        (["--mem=0"], (8, 8, 20e9)),
        (["--gres=gpu:2 --mem-per-gpu=3G --cpus-per-gpu=3"], (6, 2, 6 * 2**30)),
    ],
)
def test_directives_set_job_size_and_replace_conflicting_defaults(tmp_path, directives, expected_size):
    header, actual_size = build_header(tmp_path, directives, ResourceRequirements(2e9, 1), cores=8)
    assert actual_size == expected_size and [line for line in header if "--mem" in line] == [
        directive for directive in directives if "mem" in directive
    ]
    assert (f"--cpus-per-task={expected_size[0]}" in header) != ("per-gpu" in directives[0])


def test_sbatch_environment_and_output_directive_override_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "3G")
    header, job_size = build_header(tmp_path, ["--output=job-%j.log"], ResourceRequirements(2e9, 1))
    assert job_size == (1, 1, 3 * 2**30) and header[-1] == "--output=job-%j.log" and "--mem" not in str(header)


@pytest.mark.parametrize(
    ("kind", "expected_lines"),
    [
        (
            "slurm",
            ["#SBATCH -p long", "#SBATCH -A lab", "#SBATCH --cpus-per-task=16", "#SBATCH --mem=10G", "-t 26:00:00"],
        ),
        ("pbs", ["#PBS -q long", "#PBS -A lab", "select=1:ncpus=16:mem=", "walltime=26:00:00", "#PBS -V"]),
        ("sge", ["#$ -q long", "#$ -P lab", "#$ -pe smp 16", "#$ -l h_rss=597M", "h_rt=26:00:00", "#$ -V"]),
    ],
)
def test_job_size_follows_resource_requirements(tmp_path, kind, expected_lines):
    queue = queues.load_queue({"kind": kind, "cores": 16, "queue": "long", "account": "lab", "walltime": "1-02:00:00"})
    job_size = queue.compute_job_size(ResourceRequirements(2e9, 4), 100)
    script = queues.make_job(
        queue, job_size, "tls://127.0.0.1:1", "one", tmp_path / NAME_WITH_METACHARACTERS, tmp_path / "key"
    ).job_script()
    assert all(line in script for line in [*expected_lines, "--nworkers 4", "--tls-key"]), script
    assert f">{tmp_path / NAME_WITH_METACHARACTERS}/one.log" in shlex.split(script, comments=True)
    assert queue.replace(memory_gb=6).compute_job_size(ResourceRequirements(2e9, 4), 100) == (16, 2, 6e9)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('kind = "slrum"', "'slurm'"),
        ('kind = "slurm"\ncore = 4', "'cores'"),
        ('kind = "slurm"\nwalltime = "2 hours"', "walltime"),
        ('kind = "slurm"\nqueue = "a\\ntouch ran"', "queue"),
        ('kind = "slurm"\ndirectives = ["--qos=a\\n"]', "directives"),
        ('kind = "slurm"\ndirectives = ["--array=1-4"]', "Set jobs"),
        ('kind = "slurm"\ndirectives = ["-vW"]', "--wait cannot"),
        ('kind = "slurm"\ndirectives = ["--mem-per-cpu=100"]', "--mem-per-cpu: gives a job 0.105 GB"),
        ('kind = "slurm"\ndirectives = ["--mem=lots"]', "such as 4G"),
        ('kind = "slurm"\nmemory_gb = 0.1', "one worker needs"),
        ('kind = "slurm"\ninterface = "nowhere0"', "nowhere0"),
        ('kind = "sge"\ninterface = "lo"', "qsub: rejected the job"),
    ],
)
def test_invalid_cluster_file_is_rejected(tmp_path, monkeypatch, cli, text, expected_message):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "rods.toml").write_text(RODS_RECIPE)
    (tmp_path / "cluster.toml").write_text(text)
    assert expected_message in cli("generate", "rods.toml", "--cluster", "cluster.toml", status=1)


def test_invalid_execution_options_and_missing_extra_raise_errors(tmp_path, monkeypatch, cli):
    for shard in ("3/2", "1/0", "one", "-1/4"):
        assert "Write i/n" in cli("generate", "tumour-maps", f"--shard={shard}", status=1)
    assert "only one" in cli("generate", "tumour-maps", "--workers=2", "--cluster=c.toml", status=1)
    monkeypatch.setattr(extras, "find_spec", lambda module: None)
    with pytest.raises(emsim.EmsimError, match=r"pip install 'emsim\[cluster\]'"):
        emsim.generate("tumour-maps", "out", cluster={"kind": "slurm"})

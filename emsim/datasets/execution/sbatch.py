"""Parses a user's Slurm directives as sbatch(1) does."""

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from emsim.core.errors import InputError

_SHORT_OPTIONS = {
    "a": "array", "c": "cpus-per-task", "e": "error", "G": "gpus", "h": "help", "M": "clusters", "o": "output",
    "Q": "quiet", "V": "version", "W": "wait",
}  # fmt: skip
_SHORT_FLAGS = "hHkOQsvVW"  # these take no value, so another option may follow in the same word
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
_RESOURCE_LIST_OPTIONS = ("gres", "tres-per-task")
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_UNSUPPORTED_OPTIONS = {
    "array": "Set jobs in the cluster file instead.",
    **dict.fromkeys(
        ("help", "quiet", "test-only", "usage", "version", "wait", "wrap"),
        "Remove it: sbatch must queue emsim's script, print the job's ID and return.",
    ),
}
_LONG_OPTIONS = {
    *_SHORT_OPTIONS.values(), *_GPU_OPTIONS, *_RESOURCE_LIST_OPTIONS, *_MEMORY_OPTIONS, *_UNSUPPORTED_OPTIONS,
    "cpus-per-gpu",
}  # fmt: skip
_ENVIRONMENT_OPTIONS = {
    "SLURM_CLUSTERS": "clusters",
    "SBATCH_MEM_PER_NODE": "mem",
    **{
        f"SBATCH_{name.upper().replace('-', '_')}": name
        for name in ("clusters", "gpus", "gpus-per-node", "gpus-per-task", "gres", "mem-per-cpu", "mem-per-gpu")
    },
}


def _parse_options(directives: Iterable[str]) -> dict[str, str]:
    """Return the options that emsim uses, by long name. The last value applies, and a long name may be abbreviated."""
    options = {}
    for directive in directives:
        try:
            words = shlex.split(directive)
        except ValueError as error:
            raise InputError("directives", f"{directive} has an unclosed quote", "Add the closing quote.") from error
        for word, next_word in zip(words, [*words[1:], ""], strict=True):
            if match := re.fullmatch(r"--([^=]+)(?:=(.*))?", word):
                names = {match[1]} & _LONG_OPTIONS or {name for name in _LONG_OPTIONS if name.startswith(match[1])}
                if len(names) == 1:
                    options[names.pop()] = next_word if match[2] is None else match[2]
            elif match := re.fullmatch(rf"-([{_SHORT_FLAGS}]*)(\w?)(.*)", word):
                values = dict.fromkeys(match[1], "") | {match[2]: match[3] or next_word}
                options |= {_SHORT_OPTIONS[key]: value for key, value in values.items() if key in _SHORT_OPTIONS}
    return options


@dataclass(frozen=True)
class SbatchOptions:
    values: dict[str, str]

    def count_gpus(self) -> int:
        """Return the number of requested GPUs. A partition or constraint whose name contains "gpu" requests none."""
        for name in _GPU_OPTIONS:
            if name in self.values:
                return sum(self._parse_count(name, item.rpartition(":")[2]) for item in self.values[name].split(","))
        resources = [item for name in _RESOURCE_LIST_OPTIONS for item in self.values.get(name, "").split(",")]
        matches = (
            re.fullmatch(r"(?:gres[/:])?(?:gpu|mps|shard)(?::\d*[^\d:=][^:=]*)?(?:[:=](\d+))?", item)
            for item in resources
        )
        return sum(int(match[1] or 1) for match in matches if match)

    def count_cores(self) -> int | None:
        if "cpus-per-gpu" in self.values:
            return self._parse_count("cpus-per-gpu", self.values["cpus-per-gpu"]) * max(1, self.count_gpus()) or None
        return self._parse_count("cpus-per-task", self.values.get("cpus-per-task", "0")) or None

    @property
    def memory_option(self) -> str | None:
        """The name of the memory option that is set, if any. The three options are mutually exclusive."""
        return next((name for name in _MEMORY_OPTIONS if name in self.values), None)

    def get_memory_bytes(self, core_count: int) -> float | None:
        """Return the memory of the whole job, or None if it is unset or 0, which requests all of a node's memory."""
        if not (name := self.memory_option):
            return None
        if not (match := re.fullmatch(r"(\d+)(?:([KMGT])B?)?", self.values[name].upper())):
            raise InputError(f"directives: --{name}", f"cannot be '{self.values[name]}'", "Write a size such as 4G.")
        multiplier = {"mem": 1, "mem-per-cpu": core_count, "mem-per-gpu": max(1, self.count_gpus())}[name]
        return float(multiplier * int(match[1]) * 1024 ** " KMGT".index(match[2] or "M")) or None

    def list_replaced_defaults(self) -> list[str]:
        """Return the options in emsim's default header that conflict with the user's directives."""
        return ["--mem="] * bool(self.memory_option) + ["--cpus-per-task="] * ("cpus-per-gpu" in self.values)

    def parse_cluster(self, output: str) -> str | None:
        """Return the cluster that accepted a job, from the output of sbatch with or without --parsable."""
        match = re.search(r"^(?:Submitted batch job \d+ on cluster |\d+;)(\S+)", output, re.MULTILINE)
        return match[1] if match else self.values.get("clusters")

    @staticmethod
    def _parse_count(name: str, text: str) -> int:
        if not text.isdecimal():
            raise InputError(f"directives: --{name}", f"cannot be '{text}'", "Give a non-negative integer.")
        return int(text)


def parse_sbatch_options(directives: Iterable[str]) -> SbatchOptions:
    """Parse `directives` and sbatch's environment variables, which take precedence."""
    values = _parse_options(directives)
    for name in values.keys() & _UNSUPPORTED_OPTIONS.keys():
        raise InputError("directives", f"--{name} cannot be used for workers", _UNSUPPORTED_OPTIONS[name])
    environment = {
        name: value for variable, name in _ENVIRONMENT_OPTIONS.items() if (value := os.environ.get(variable))
    }
    return SbatchOptions(values | environment)

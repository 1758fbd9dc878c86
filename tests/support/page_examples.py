"""Parses and runs the fenced code blocks of a page of the manual.

The blocks of one page run in order in the working directory, and its Python blocks share a namespace. The words after
the opening fence select what is done with a block:

| Words | Action |
|---|---|
| `python` | Runs in this process |
| `sh` | Runs, and every command must exit with 0. With `status=N`, the last command must exit with N |
| `sh parse` | Does not run. Its `emsim` commands must be accepted by the command-line parser |
| `toml` | Must be a valid scene or recipe. A large one is only meshed |
| `LANGUAGE file=NAME` | Is written to the file NAME. A `sh` block is also parsed |
| `text` | Is ignored |
| `text output` | Must be an excerpt of the output of the last block that ran, apart from the values of numbers |
"""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import click
from click.testing import CliRunner

import emsim
from emsim.cli import main
from tests.support.scenes import is_cheap_to_discretise

FENCED_BLOCK = re.compile(r"^( *)(`{3,})([^`\n]*)\n(.*?)^\1\2$", re.MULTILINE | re.DOTALL)
SHELL_SYNTAX = re.compile(r"[$`|&;<>*~]|^\s*(cd|export|\w+=\S*)(\s|$)", re.MULTILINE)
EXTERNAL_COMMAND = re.compile(r"^\s*(pip|uv|make|git|curl|wget|sbatch|qsub|emsim fetch)\b", re.MULTILINE)
NUMBER = re.compile(r"[-+]?\d[\d,]*(\.\d*)?(e[-+]?\d+)?")
OPTION_NAMES = {"file", "status", "parse", "output"}


@dataclass(frozen=True)
class Block:
    location: str
    language: str
    options: dict[str, str]
    code: str

    @property
    def is_executed(self):
        return self.language in ("python", "sh") and not self.options.keys() & {"file", "parse"}


def parse_blocks(page_path):
    markdown, blocks = page_path.read_text(), []
    for match in FENCED_BLOCK.finditer(markdown):
        language, *option_words = match[3].split() or [""]
        line_number = markdown.count("\n", 0, match.start()) + 1
        options = dict(word.partition("=")[::2] for word in option_words)
        blocks.append(Block(f"{page_path.name}:{line_number}", language, options, textwrap.dedent(match[4])))
    return blocks


def run_page(page_path):
    """Run the page's blocks in the working directory, and return their output and the Python namespace."""
    namespace, outputs = {"__name__": "__main__"}, [""]
    for block in parse_blocks(page_path):
        try:
            output = run_block(block, namespace, outputs[-1])
        except Exception as error:
            error.add_note(f"in the block at {block.location}")
            raise
        if block.is_executed:
            outputs.append(output)
    return "".join(outputs), namespace


def run_block(block, namespace, previous_output):
    assert block.options.keys() <= OPTION_NAMES, f"unknown block options {block.options.keys() - OPTION_NAMES}"
    if "file" in block.options:
        path = Path(block.options["file"])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(block.code)
    match block.language:
        case "sh" if block.is_executed:
            return run_shell_block(block.code, int(block.options.get("status", 0)))
        case "sh":
            check_command_syntax(block.code)
        case "python" if block.is_executed:
            with contextlib.redirect_stdout(io.StringIO()) as stdout:
                exec(compile(block.code, block.location, "exec"), namespace)
            return stdout.getvalue()
        case _ if "file" in block.options:
            pass
        case "toml":
            check_scene(block.code)
        case "text" if "output" in block.options:
            check_output_excerpt(block.code, previous_output)
        case "text":
            pass
        case _:
            raise AssertionError(f"a '{block.language}' block is not tested: use `text`, or add `file=NAME`")
    return None


def split_commands(script):
    commands = [shlex.split(line, comments=True) for line in script.replace("\\\n", " ").splitlines()]
    return [words for words in commands if words]


def run_shell_block(script, expected_status):
    """Run `emsim` commands in this process, which saves their imports, unless the script needs a shell."""
    assert not EXTERNAL_COMMAND.search(script), "the block installs, downloads or submits: mark it `sh parse`"
    unquoted_script = re.sub(r"'[^'\n]*'|(^|\s)#.*", "", script)
    commands = [["sh", "-ec", script]] if SHELL_SYNTAX.search(unquoted_script) else split_commands(script)
    outputs = []
    for index, words in enumerate(commands):
        status, output = run_command(words)
        is_last = index == len(commands) - 1
        assert status == (expected_status if is_last else 0), f"{shlex.join(words)} exited with {status}:\n{output}"
        outputs.append(output)
    return "".join(outputs)


def run_command(words):
    if words[0] == "emsim":
        result = CliRunner().invoke(main, words[1:], prog_name="emsim", catch_exceptions=False)
        return result.exit_code, result.output
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return process.returncode, process.stdout


def check_command_syntax(script):
    """Raise click.UsageError if an `emsim` command has an unknown name or option, or lacks an argument."""
    for line in script.replace("\\\n", " ").splitlines():
        if match := re.match(r"\s*(?:\w+=\S+ |nohup |srun )*(?:\S*/)?emsim (.*?)(?: (?:[|&>]|2>).*)?$", line):
            arguments = shlex.split(match[1], comments=True)
            name = next((word for word in arguments if not word.startswith("-")), None)
            if name is not None and name not in main.commands:
                raise click.UsageError(f"No such command '{name}'.")
            if name is not None:
                arguments.remove(name)
            with contextlib.suppress(click.exceptions.Exit), contextlib.redirect_stdout(io.StringIO()):  # --help
                main.commands.get(name, main).make_context(name, arguments).close()


def check_scene(toml_text):
    """The file is in the working directory, so that its relative paths find the files of earlier blocks."""
    with tempfile.NamedTemporaryFile("w", suffix=".toml", dir=Path.cwd(), encoding="utf-8") as scene_file:
        scene_file.write(toml_text)
        scene_file.flush()
        if is_cheap_to_discretise(scene_file.name):
            emsim.info(scene_file.name, settings={"accuracy": "draft"})


def check_output_excerpt(excerpt, output):
    """Numbers are masked, since times and rounding depend on the machine. `...` stands for omitted text."""

    def normalise_text(text):
        return " ".join(NUMBER.sub("#", text).split())

    for fragment in re.split(r"\n|\.\.\.", excerpt):
        assert normalise_text(fragment) in normalise_text(output), f"'{fragment}' is not in the output:\n{output}"

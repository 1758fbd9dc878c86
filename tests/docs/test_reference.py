"""The committed reference is current, and describes every key, option, public name and parameter.

The tests of completeness read the committed Markdown, and enumerate the code without the generator's traversal.
"""

import inspect
import re
from functools import cache
from importlib import import_module

import click
import pytest

import emsim
from docs.generate_reference import REFERENCE_DIRECTORY, render_reference
from docs.reference_generator.python_page import DOCUMENTED_MEMBERS
from emsim.cli import main
from emsim.datasets.execution.queues import Queue
from emsim.datasets.recipes.distributions import Distribution
from emsim.datasets.recipes.recipe import RECIPE_KEYS
from emsim.exposure.conditions import Conditions

REMEDY = "Write the docstring or help text in emsim/, and run `make docs`."


@cache
def read_sections(file_pattern):
    """Return (heading, text) for each section of the matching reference pages."""
    markdown = "\n".join(path.read_text(encoding="utf-8") for path in sorted(REFERENCE_DIRECTORY.glob(file_pattern)))
    return re.findall(r"^#+ `?([^\n]*?)`?\n(.*?)(?=^#|\Z)", markdown, re.MULTILINE | re.DOTALL)


def list_described_names(text):
    """Return the first cell of each table row whose last cell is not empty."""
    return set(re.findall(r"^\| `(.+?)` \|(?:.*\|)? (?:[^|\n]|\\\|)*\w(?:[^|\n]|\\\|)* \|$", text, re.MULTILINE))


def has_prose(text):
    return bool(re.search(r"^\w", re.sub(r"```.*?```|In Python, .*?\n", "", text, flags=re.DOTALL), re.MULTILINE))


def collect_spec_classes(core_schema):
    """Return every spec class in Pydantic's own schema of a model."""
    if isinstance(core_schema, dict):
        own_classes = {core_schema["cls"]} if core_schema.get("type") == "model" else set()
        return own_classes | collect_spec_classes(list(core_schema.values()))
    return set().union(*map(collect_spec_classes, core_schema)) if isinstance(core_schema, list | tuple) else set()


def list_undescribed_parameters(function, text):
    return [
        name for name in inspect.signature(function).parameters if name not in {"self", *list_described_names(text)}
    ]


def test_committed_files_equal_generator_output():
    committed_files = {
        path.relative_to(REFERENCE_DIRECTORY).as_posix(): path.read_text(encoding="utf-8")
        for path in REFERENCE_DIRECTORY.rglob("[!.]*.*")
    }
    stale_paths = {path for path, _ in committed_files.items() ^ render_reference().items()}
    assert not stale_paths, "The reference is out of date: run `make docs`, and delete any file that it does not write."


def test_every_key_is_described():
    spec_classes = set()
    for root_class in (emsim.Scene, emsim.Recipe, emsim.Measurement, Distribution, Queue):
        root_class.model_rebuild()
        spec_classes |= collect_spec_classes(root_class.__pydantic_core_schema__)
    assert {emsim.Pole, emsim.Sector, emsim.Layer, emsim.Xets, emsim.Split} <= spec_classes
    for spec_class in spec_classes:
        summary = " ".join((spec_class.__doc__ or "").split("\n\n")[0].split())
        assert summary, f"{spec_class.__name__} has no docstring. {REMEDY}"
        section_text = "".join(text for _, text in read_sections("keys/*.md") if summary in " ".join(text.split()))
        field_names = set(RECIPE_KEYS if spec_class is emsim.Recipe else spec_class.model_fields)
        assert not field_names - list_described_names(section_text), f"{spec_class.__name__} lacks keys. {REMEDY}"


@pytest.mark.parametrize("command_name", main.commands)
def test_every_option_is_described(command_name):
    sections, command = dict(read_sections("commands.md")), main.commands[command_name]
    section_text = sections.get(f"emsim {command_name}", "")
    assert has_prose(section_text), REMEDY
    described_words = re.split(r"[\s,]+", " ".join(list_described_names(section_text + sections["Common options"])))
    for parameter in (*command.params, *main.params):
        if isinstance(parameter, click.Argument):
            expected_words = [parameter.make_metavar(click.Context(command)).replace("|", "\\|")]
        else:
            expected_words = parameter.opts + parameter.secondary_opts
        assert set(expected_words) <= set(described_words), REMEDY


@pytest.mark.parametrize("module_name", ["emsim", "emsim.learn", "emsim.exposure"])
def test_every_public_name_and_parameter_is_described(module_name):
    module, sections = import_module(module_name), dict(read_sections("python.md"))
    public_objects = {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}
    for submodule in list(filter(inspect.ismodule, public_objects.values())):
        del public_objects[submodule.__name__]
        public_objects |= {
            f"{submodule.__name__}.{name}": value
            for name, value in vars(submodule).items()
            if not name.startswith("_") and getattr(value, "__module__", None) == submodule.__name__
        }
    tabulated_names = list_described_names("".join(sections.values()))
    for name, value in public_objects.items():
        assert name in tabulated_names or has_prose(sections.get(name, "")), f"{name} is not described. {REMEDY}"
        if inspect.isfunction(value):
            assert not list_undescribed_parameters(value, sections[name]), f"{name} lacks parameters. {REMEDY}"


def test_keyword_arguments_of_sar_are_described():
    section_text = dict(read_sections("python.md"))["emsim.sar"]
    assert not Conditions.model_fields.keys() - list_described_names(section_text), REMEDY


def test_every_documented_member_exists_and_is_described():
    sections = {
        heading.removeprefix("emsim.exposure.").removeprefix("emsim."): text
        for heading, text in read_sections("python.md")
    }
    for owner_class, member_names in DOCUMENTED_MEMBERS.items():
        for name in member_names.split():
            qualified_name = f"{owner_class.__name__}.{name}"
            if inspect.isfunction(method := getattr(owner_class, name, None)):
                assert has_prose(sections[qualified_name]), f"{qualified_name} is not described. {REMEDY}"
                assert not list_undescribed_parameters(method, sections[qualified_name]), REMEDY
            else:
                assert name in list_described_names(sections[owner_class.__name__]), f"{qualified_name}: {REMEDY}"


def test_row_without_meaning_does_not_count_as_described():
    table = "| `a` | number | `1` |  |\n| `b` | number |  | The \\|S\\| |\n| `c` |  |\n| `d` | Text. |"
    assert list_described_names(table) == {"b", "d"}

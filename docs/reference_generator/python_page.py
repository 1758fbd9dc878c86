"""Renders python.md from the public names, their signatures and their docstrings."""

import inspect
import re
import textwrap
from enum import Enum

from annotationlib import Format

import emsim
from docs.reference_generator.docstrings import get_attribute_docstring, parse_docstring
from docs.reference_generator.key_pages import format_key_table
from docs.reference_generator.markdown import format_code_block, format_page, format_prose, format_table
from docs.reference_generator.tables import list_keys
from emsim.core.spec import Spec
from emsim.datasets.storage.reader import Column
from emsim.exposure.assessment import Assessment
from emsim.exposure.conditions import Conditions
from emsim.learn.model import Model
from emsim.studies.results import StudyResults
from emsim.workflows.tune import TuningResult

DOCUMENTED_MEMBERS = {
    Spec: "replace",
    emsim.Scene: "dimensions port_count view_count list_input_files",
    emsim.Recipe: "sample_count draw to_tables replace",
    emsim.Material: "compute_permittivity compute_wavenumber",
    emsim.Antenna: "board",
    emsim.Result: "s frequency_hz quantity quality labels label_axes_m geometry fields field_axes references scene "
    "currents solver_seconds summarise view input_impedance_ohm matched_bands_ghz network",
    emsim.Dataset: "s s_clean s_twin s_empty frequency labels parameters quality geometry fields sample split group "
    "names attributes recipe failures mesh_error file __getitem__ get_column indices find_row usable to_numpy "
    "to_torch to_xarray close",
    Column: "",
    Assessment: "verdict peak_1g_w_kg peak_10g_w_kg absorbed_w peak_temperature_rise_c inconclusive_reasons "
    "largest_power facts",
    TuningResult: "values worst_db scene runs",
    StudyResults: "headline_scores tables notes",
    Model: "name targets scores classes positive_class missing_target_counts predict",
    emsim.exposure.AveragedSar: "values status peak peak_index",
}
"""The attributes and methods that are public. The other members of these classes serve emsim's own modules."""
_CONSTANT_DESCRIPTIONS = {"MATERIALS": "The [built-in materials](../materials.md#built-in-materials), by name."}
_TYPE_ALIASES = {
    "Source": "Scene | Recipe | str | Path",
    "Subject": "Scene | Recipe | Dataset | str | Path",
    "DatasetSource": "Dataset | str | Path",
    "ProgressCallback": "Callable",
    "ClassValue": "str | int | float | bool",
    **dict.fromkeys(("Array", "Floats", "Complexes", "Integers"), "ndarray"),
}
_INTRODUCTION = """\
This page lists every public name of `emsim`, `emsim.learn` and `emsim.exposure`.
[Commands and Python](../interfaces.md#from-python) introduces the API with examples. In a signature, `...` stands for a
default callback that does nothing."""


def _list_public_names(module):
    """Yield each (qualified name, object) of `module.__all__`. A submodule yields its public functions."""
    for name in sorted(module.__all__, key=str.lower):
        if inspect.ismodule(value := getattr(module, name)):
            for function_name, function in inspect.getmembers(value, inspect.isfunction):
                is_defined = function.__module__ == value.__name__ and not function_name.startswith("_")
                if is_defined or function_name in getattr(value, "__all__", ()):
                    yield f"{value.__name__}.{function_name}", function
        else:
            yield f"{module.__name__}.{name}", value


def _format_annotation(annotation):
    return re.sub(r"\w+", lambda word: _TYPE_ALIASES.get(word[0], word[0]), annotation.strip("'\""))


def _format_signature(name, signature):
    parameters = [
        parameter.replace(annotation=parameter.empty, default=... if is_callback else parameter.default)
        for parameter in signature.parameters.values()
        for is_callback in [inspect.isfunction(parameter.default)]
        if parameter.name != "self"
    ]
    text = f"{name}{inspect.Signature(parameters)}".replace("=Ellipsis", "=...").replace("'", '"')
    text += f" -> {_format_annotation(signature.return_annotation)}".replace(" ", "\0")
    return textwrap.fill(text, 88, subsequent_indent="    ", break_on_hyphens=False).replace("\0", " ")


def _render_function(name, function, heading_level):
    signature = inspect.signature(function, annotation_format=Format.STRING)
    description, parameter_descriptions = parse_docstring(function)
    rows = [
        (f"`{key}`", f"`{_format_annotation(parameter.annotation)}`", parameter_descriptions.get(key, ""))
        for key, parameter in signature.parameters.items()
        if key != "self"
    ]
    blocks = [
        f"{'#' * heading_level} `{name}`",
        format_code_block(_format_signature(name, signature)),
        format_prose(description),
        format_table(("Parameter", "Type", "Meaning"), rows),
    ]
    if function is emsim.sar:
        blocks.append(format_key_table(list_keys(Conditions), {}, "Keyword argument"))
    return blocks


def _render_class(name, documented_class):
    attribute_rows, method_blocks = [], []
    for member_name in DOCUMENTED_MEMBERS.get(documented_class, "").split():
        member = inspect.getattr_static(documented_class, member_name, None)
        if inspect.isfunction(member):
            method_blocks += _render_function(f"{documented_class.__name__}.{member_name}", member, 4)
        elif isinstance(member, property):
            attribute_rows.append((f"`{member_name}`", " ".join(parse_docstring(member)[0].split())))
        else:
            attribute_rows.append((f"`{member_name}`", get_attribute_docstring(documented_class, member_name)))
    members = documented_class if issubclass(documented_class, Enum) else ()
    return [
        f"### `{name}`",
        format_prose(parse_docstring(documented_class)[0]),
        format_table(("Attribute", "Meaning"), attribute_rows),
        format_table(("Member", "Value"), [(f"`{member.name}`", str(member.value)) for member in members]),
        *method_blocks,
    ]


def _get_summary(documented_object):
    return " ".join(parse_docstring(documented_object)[0].split("\n\n")[0].split())


def render_python_page(tables):
    function_blocks, spec_rows, error_rows, constant_rows = [], [], [], []
    class_names = {documented_class: documented_class.__name__ for documented_class in DOCUMENTED_MEMBERS}
    for name, value in (item for module in (emsim, emsim.learn, emsim.exposure) for item in _list_public_names(module)):
        if inspect.isfunction(value):
            function_blocks += _render_function(name, value, 3)
        elif not inspect.isclass(value):
            constant_rows.append((f"`{name}`", _CONSTANT_DESCRIPTIONS[name.rpartition(".")[2]]))
        elif issubclass(value, Exception):
            error_rows.append((f"`{name}`", f"`{value.__base__.__name__}`", _get_summary(value)))
        else:
            if table := tables.get(value):
                spec_rows.append((f"`{name}`", f"[{table.heading}](keys/{table.url})", _get_summary(value)))
            if not table or value in class_names:
                class_names[value] = name
    return format_page(
        "Python API",
        format_prose(_INTRODUCTION),
        "## Functions",
        *function_blocks,
        "## Specs",
        format_prose(
            "A *spec* is an immutable, validated class for one table of a scene or recipe. Its keyword arguments and "
            "its attributes are the keys of that table, and it has the methods of [`Spec`](#spec)."
        ),
        format_table(("Class", "Keys", "Meaning"), spec_rows),
        "## Attributes and methods",
        *(block for documented_class, name in class_names.items() for block in _render_class(name, documented_class)),
        "## Errors",
        format_table(("Class", "Base class", "Meaning"), error_rows),
        "## Constants",
        format_table(("Name", "Meaning"), constant_rows),
    )

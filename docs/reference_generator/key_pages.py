"""Renders keys.md and the pages in keys/."""

import emsim
from docs.reference_generator.docstrings import parse_docstring
from docs.reference_generator.markdown import format_page, format_prose, format_table
from docs.reference_generator.value_types import describe_type

_PAGES = {
    "scene": ("Scene keys", "[Scenes](../../scenes.md) introduces these keys with examples."),
    "objects": ("Object keys", "Each entry of `[[objects]]` is one of these [shapes](../../scenes.md#objects)."),
    "sources": ("Port, load and probe keys", "[Scenes](../../scenes.md) explains the sources of both solvers."),
    "materials": ("Material keys", "[Materials](../../materials.md) gives the model, and the built-in names."),
    "phantoms": (
        "Phantom and lesion keys",
        "The guides are [Phantoms](../../phantoms.md), [MRI models](../../mri-models.md) and "
        "[Tumours and lymph nodes](../../lesions.md).",
    ),
    "antennas": (
        "Antenna and array keys",
        "The guides are [Antennas](../../antennas.md) and [Placing antennas and arrays](../../arrays.md). "
        "`array.antenna` takes the same tables as `antennas.design`.",
    ),
    "recipes": ("Recipe keys", "[Recipes and datasets](../../datasets.md) introduces these keys with examples."),
    "cluster": ("Cluster file keys", "`emsim generate --cluster FILE` reads this [file](../../cluster.md#queues)."),
}
_INTRODUCTION = """\
These pages list every key of a scene, a recipe and a cluster file, with its type, limits, default and meaning. An
[editor](../interfaces.md#editor-support) can show the same descriptions as you type.

A key's name ends in its unit, as in `radius_mm`, `start_ghz` and `angle_deg`. A point is a list of its x, y and z
coordinates, or of x and y in 2D. Lengths and coordinates are limited to 10 km. A relative `path` starts from the
directory of the TOML file.

Apart from the `kind` or `shape` that selects a table, a key with an empty default is optional. Its meaning, or its
table's description, says what applies without it and which keys are alternatives.
In a recipe, a [distribution](keys/recipes.md#distributions) can replace a value."""


def format_key_table(keys, tables, column_name="Key"):
    def format_link(spec_class):
        if spec_class not in tables:  # a keyword argument's table, which has no page
            return "{" + ", ".join(f"`{name}`" for name in spec_class.model_fields) + "}"
        table = tables[spec_class]
        label = table.kind or next(segment for segment in reversed(table.key_path) if segment != "NAME")
        return f"[{label}]({table.url})"

    rows = [
        (f"`{key.name}`", describe_type(key.schema, format_link), key.format_default(), key.description) for key in keys
    ]
    return format_table((column_name, "Type and limits", "Default", "Meaning"), rows)


def _render_section(table, tables):
    class_name = table.spec_class.__name__
    python_note = f"In Python, this table is `emsim.{class_name}`." if class_name in emsim.__all__ else ""
    description = format_prose(f"{parse_docstring(table.spec_class)[0]}\n\n{python_note}".strip())
    return "\n\n".join([f"## {table.heading}", description, format_key_table(table.keys, tables)])


def render_key_pages(tables):
    files, index_rows = {}, []
    for page, (title, introduction) in _PAGES.items():
        page_tables = [table for table in tables.values() if table.page == page]
        top_level_keys = list(dict.fromkeys(table.key_path[:1] for table in page_tables))
        page_tables.sort(key=lambda table: top_level_keys.index(table.key_path[:1]))
        sections = [_render_section(table, tables) for table in page_tables]
        files[f"keys/{page}.md"] = format_page(title, format_prose(introduction), *sections)
        links = [f"[{table.heading}](keys/{table.url})" for table in page_tables]
        index_rows.append((f"[{title}](keys/{page}.md)", ", ".join(links)))
    index = format_page("TOML keys", format_prose(_INTRODUCTION), format_table(("Page", "Tables"), index_rows))
    return files | {"keys.md": index}

"""Writes docs/reference/ from the code. `make docs` runs it, as `python -m docs.generate_reference`."""

from pathlib import Path

from docs.reference_generator.command_page import render_command_page
from docs.reference_generator.key_pages import render_key_pages
from docs.reference_generator.python_page import render_python_page
from docs.reference_generator.schema import render_schema
from docs.reference_generator.tables import collect_tables

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"


def render_reference():
    """Return the text of each file, by its path relative to `REFERENCE_DIRECTORY`."""
    tables = collect_tables()
    return render_key_pages(tables) | {
        "commands.md": render_command_page(),
        "python.md": render_python_page(tables),
        "scene.schema.json": render_schema(tables),
    }


def write_reference():
    for relative_path, text in render_reference().items():
        path = REFERENCE_DIRECTORY / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    write_reference()

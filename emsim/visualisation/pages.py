"""Self-contained HTML pages with embedded images. Every value is escaped."""

import base64
import io
from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from emsim.core.outputs import Writer


def render_page(template_name: str, figures: Mapping[str, Figure | None], dpi: int = 90, **context: Any) -> Writer:
    """Return a writer of the Jinja template `template_name`, with `figures` embedded as PNG images.

    `context` holds only plain data (dicts, lists, strings and numbers), so that no template depends on attribute names.
    """
    images = {name: _encode_png(figure, dpi) for name, figure in figures.items() if figure}
    template = Environment(loader=PackageLoader("emsim.visualisation"), autoescape=True).get_template(template_name)
    return lambda path: path.write_text(template.render(images=images, **context), encoding="utf-8")


def _encode_png(figure: Figure, dpi: int) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return base64.b64encode(buffer.getvalue()).decode()

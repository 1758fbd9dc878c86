"""The Sphinx configuration. The site's sources are the repository's Markdown files, with the README as its home page.

The pages contain no Sphinx directives, so that they also render in the repository. The navigation is built from the
README's tables of pages, and a page X.md is the parent of the pages in the directory X.
"""

import re
import shutil
from importlib.metadata import version as get_version
from pathlib import Path

from docutils import nodes
from latex2mathml.converter import convert
from pygments.lexers.special import TextLexer

project = "emsim"
release = get_version("emsim")
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "benchmarks/README.md", "docs/**.md"]
exclude_patterns = [".*", "build", "runs", "emsim", "tests"]

extensions = ["myst_parser"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
smartquotes = False  # it would turn the -- of an option into a dash
highlight_language = "none"

html_theme = "furo"
html_title = f"emsim {release}"
html_math_renderer = "mathml"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = html_use_index = False


def format_toctree(entries, *options):
    return "\n".join(["\n\n```{toctree}", ":hidden:", *options, "", *entries, "```\n"])


def append_navigation(app, document_name, source):
    if document_name == root_doc:
        for caption, table in re.findall(r"^### (.+)\n+((?:\|.*\n)+)", source[0], re.MULTILINE):
            pages = re.findall(r"^\| \[(.+?)\]\((.+?)\.md\)", table, re.MULTILINE)
            source[0] += format_toctree([f"{title} <{path}>" for title, path in pages], f":caption: {caption}")
    elif any(Path(app.srcdir, document_name).glob("*.md")):
        source[0] += format_toctree([f"/{document_name}/*"], ":glob:")


def create_math_visitor(display):
    """Equations become MathML at build time, so that the site needs no script and no network."""

    def visit_math(translator, node):
        translator.body.append(convert(node.astext(), display=display))
        raise nodes.SkipNode

    return visit_math, None


def copy_home_page(app, exception):
    if exception is None:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.add_lexer("csv", TextLexer)
    app.add_html_math_renderer("mathml", create_math_visitor("inline"), create_math_visitor("block"))
    app.connect("source-read", append_navigation)
    app.connect("build-finished", copy_home_page)

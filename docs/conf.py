"""Sphinx builds the manual, and the Python reference from docstrings: make docs"""

import inspect
import re
from pathlib import Path

project = html_title = "cpi-jax"
root_doc = "docs/index"
include_patterns = ["CHANGELOG.md", "docs/*.*", "experiments/*.md", "experiments/*/*.md"]
html_theme = "furo"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints = "none"
autodoc_default_options = {"members": True, "inherited-members": "BaseException,int,Enum"}
napoleon_custom_sections = [("Attributes", "params_style")]

SURFACE = Path(__file__).parents[1] / "tests" / "public_names.txt"
PUBLIC = set(re.findall(r"^(?:\w+\.)+(\w+)", SURFACE.read_text(encoding="utf-8"), re.MULTILINE))


def add_inherited_options(app, kind, name, thing, settings, lines):
    """A private base class has no entry of its own, so its options go with each of its heirs."""
    for base in thing.__mro__[1:] if kind == "class" else ():
        options = re.findall(r"^ {8}(\w+).*:", base.__doc__ or "", re.MULTILINE)
        if base.__name__ not in PUBLIC and any(each not in thing.__doc__ for each in options):
            lines += ["", *inspect.getdoc(base).splitlines()[2:]]


def setup(app):
    app.connect(
        "autodoc-process-docstring", add_inherited_options, priority=400
    )  # Before napoleon.
    app.connect("autodoc-skip-member", lambda _, kind, name, *rest: name not in PUBLIC or None)

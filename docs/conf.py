"""Sphinx settings. `scripts/manual` builds the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

project = "tilelang"
release = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
extensions = ["myst_parser", "autoapi.extension"]
exclude_patterns = ["_build"]
default_role = "code"
myst_heading_anchors = 3

html_theme = "furo"
html_title = "tilelang"
html_show_copyright = False

autoapi_dirs = [ROOT / "tilelang"]
autoapi_root = "api"
autoapi_add_toctree_entry = False
autoapi_options = ["members", "undoc-members", "show-inheritance", "show-module-summary", "imported-members"]
autoapi_python_class_content = "both"
autoapi_ignore = ["*/__main__.py", "*.pyi"]
# The launcher is compiled, so its names have no source to resolve to.
suppress_warnings = ["autoapi.python_import_resolution"]

_INTERNAL = re.compile(r"tilelang\.(ir|cuda|transform|runtime|ascend\.(passes|printer))(\.|$)")


def _skip_internals(app, what, name, obj, skip, options):
    return True if _INTERNAL.match(name) and what in ("package", "module") else None


def _link_to_repository_files(app, page, source):
    """Pages link to files outside docs/, as a repository's viewer wants. Here those become downloads."""
    source[0] = re.sub(r"\]\((\.\./[^)#]+\.md)(#[^)]*)?\)", r"](path:\1)", source[0])


def setup(app):
    app.connect("autoapi-skip-member", _skip_internals)
    app.connect("source-read", _link_to_repository_files)

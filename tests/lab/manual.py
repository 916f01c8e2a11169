"""The examples in the manual, so that the tests run exactly what it shows."""

import re
import textwrap

from .daemons import REPO

PAGES = [REPO / "README.rst", REPO / "CONTRIBUTING.rst", *sorted(REPO.glob("docs/*.rst"))]
_BLOCK = re.compile(
    r"^\.\. code-block:: (?:yaml|jinja)\n(?: +:name: (\S+)\n)?\n((?: .*\n|\n)+)", re.M
)


def examples():
    """Return each YAML or Jinja block as its name, or None, and its text."""
    blocks = (match.groups() for page in PAGES for match in _BLOCK.finditer(page.read_text()))
    return [(name, textwrap.dedent(text)) for name, text in blocks]


def example(name, paths=()):
    """Return one block, with the absolute paths in it moved to where a test wants them."""
    text = dict(examples())[name]
    for shown, real in dict(paths).items():
        assert shown in text
        text = text.replace(shown, str(real))
    return text

"""Write the names and the digest of the helpers into ``saltutil.py``: ``python tests/stamp.py``."""

import pathlib
import re
import runpy
import textwrap

FOLDER = pathlib.Path(__file__).parent.parent / "_modules"
MAIN = FOLDER / "saltutil.py"


def stamped():
    """Return ``saltutil.py`` as it has to be for the helpers beside it."""
    own = runpy.run_path(str(FOLDER / "_saltutil_sync/own.py"))
    paths = [*sorted(FOLDER.glob("_saltutil_*.py")), *sorted(FOLDER.glob("_saltutil_*/*.py"))]
    helpers = {path.relative_to(FOLDER).as_posix(): path.read_bytes() for path in paths}
    names = " ".join(name.removeprefix("_saltutil_").removesuffix(".py") for name in helpers)
    listed = textwrap.fill(names, 100, initial_indent="    ", subsequent_indent="    ")
    lines = f'_HELPERS = """\n{listed}\n"""\n_HELPERS_DIGEST = "{own["helpers_digest"](helpers)}"'
    return re.sub(r'(?ms)^_HELPERS = .*?^_HELPERS_DIGEST = "\w*"', lines, MAIN.read_text())


if __name__ == "__main__":
    MAIN.write_text(stamped())

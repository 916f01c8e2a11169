"""Shows Salt's loader where pip has put ``_modules`` and the other folders of code.

Python 3.6 must be able to run this file, to get as far as the error in ``__main__.py``.
"""

import importlib


def loader_dirs() -> "dict[str, list[str]]":
    """The ``salt.loader`` entry point. An editable install keeps the folders apart, so ask."""
    return {
        kind: list(importlib.import_module(f"{__name__}.{kind}").__path__)
        for kind in ("modules", "states", "runners", "fileserver")
    }

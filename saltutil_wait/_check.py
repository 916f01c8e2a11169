"""Say what would stop working on the Salt that this Python has.

It starts no daemon and reads no configuration.
"""

from __future__ import annotations

import importlib

import salt.version

from ._files import package, shipped


def check() -> int:
    """Print the problems, and return 1 if there are any."""
    problems = _problems()
    verdict = "these would stop working" if problems else "everything is supported"
    print(f"Salt {salt.version.__version__}: {verdict}")
    for problem in problems:
        print(f"  {problem}")
    return int(bool(problems))


def _problems() -> list[str]:
    for kind, cost in (("modules", "every waiting call"), ("runners", "the rollout")):
        for path in shipped(kind):
            name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            try:
                importlib.import_module(f"{package(kind)}.{name}")
            except Exception as exc:
                return [f"{path} raises {exc!r}, so {cost} fails"]
    compat = importlib.import_module(f"{package('modules')}._saltutil_compat")
    return list(compat.problems(*compat.ON_A_MINION, *compat.ON_A_MASTER))

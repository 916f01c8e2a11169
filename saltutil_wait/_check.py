"""Say what would stop working on the Salt that this Python has.

It starts no daemon and reads no configuration.
"""

from __future__ import annotations

import importlib
import sys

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
    problems = []
    for kind, cost in (("modules", "every waiting call"), ("runners", "the rollout")):
        for name in shipped(kind):
            try:
                importlib.import_module(f"{package(kind)}.{name.removesuffix('.py')}")
            except Exception as exc:
                problems.append(f"{name} raises {exc!r}, so {cost} fails")
                break
    # Without its helpers, the contract cannot be asked either.
    contract = sys.modules.get(f"{package('modules')}._saltutil_salt_contract")
    if contract is not None:
        problems += contract.problems(*contract.ON_A_MINION, *contract.ON_A_MASTER)
    return problems

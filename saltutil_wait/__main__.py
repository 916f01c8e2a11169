"""Say what would stop working on the Salt that this Python has: ``python -m saltutil_wait``.

It starts no daemon and reads no configuration. It exits with 1 if anything would stop.
"""

from __future__ import annotations

import importlib
import pathlib
import sys

_HERE = pathlib.Path(__file__).parent


def main() -> int:
    try:
        version = importlib.import_module("salt.version").__version__
    except ImportError as exc:
        print(f"{sys.executable} has no Salt ({exc}). Use the Python of the Salt to be checked")
        return 2
    problems = _problems()
    print(f"Salt {version}: {'these would stop working' if problems else 'everything fits'}")
    for problem in problems:
        print(f"  {problem}")
    return int(bool(problems))


def _problems() -> list[str]:
    problems = []
    for kind, cost in (("modules", "every waiting call"), ("runners", "the rollout")):
        package = importlib.import_module(_package(kind))
        for path in sorted(pathlib.Path(next(iter(package.__path__))).glob("*.py")):
            try:
                importlib.import_module(f"{package.__name__}.{path.stem}")
            except Exception as exc:
                problems.append(f"{path.name} raises {exc!r}, so {cost} fails")
                break
    # Without its helpers, the contract cannot be asked either.
    contract = sys.modules.get(f"{_package('modules')}._saltutil_salt_contract")
    if contract is not None:
        problems += contract.problems(*contract.ON_A_MINION, *contract.ON_A_MASTER)
    return problems


def _package(kind: str) -> str:
    """Name the package of ``_modules`` or ``_runners``, in a checkout or as pip installs it."""
    if (_HERE.parent / f"_{kind}").is_dir():
        return f"_{kind}"
    return f"{__package__}.{kind}"


if __name__ == "__main__":
    sys.exit(main())

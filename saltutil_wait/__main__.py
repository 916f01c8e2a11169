"""The command line: ``python -m saltutil_wait [install | uninstall]``.

Python 3.6 must be able to run this file, to say that it is too old. So the commands, which need
a later Python and Salt, are imported only once both are known to be there.
"""

import argparse
import importlib
import platform
import sys

_OLDEST_PYTHON = (3, 10)
_COMMANDS = {
    "install": "install or upgrade saltutil-wait on this master",
    "uninstall": "remove saltutil-wait from this master",
}


def main() -> int:
    arguments = _parser().parse_args()
    if sys.version_info < _OLDEST_PYTHON:
        found = f"{sys.executable} is {platform.python_version()}"
        return _fail(f"saltutil-wait needs Python 3.10 or later, and {found}", 2)
    try:
        importlib.import_module("salt.version")
    except ImportError as exc:
        return _fail(f"{sys.executable} has no Salt ({exc}). Use the Python that runs Salt", 2)
    if arguments.command is None:
        from ._check import check

        return check()

    from salt.exceptions import SaltException

    from ._commands import install, uninstall

    command = install if arguments.command == "install" else uninstall
    try:
        command(arguments.config_dir)
    except (SaltException, OSError) as exc:
        return _fail(str(exc), 1)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m saltutil_wait",
        description="With no command, say what would stop working on the Salt of this Python.",
    )
    commands = parser.add_subparsers(dest="command")
    for name, purpose in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("-c", "--config-dir", help="as for salt-run; usually /etc/salt")
    return parser


def _fail(cause: str, exit_code: int) -> int:
    print(f"Error: {cause}", file=sys.stderr)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())

"""Why a call fails, in words that give no pillar value away.

Text that may hold a value is left out, and never searched: code can encode a value in any way.
The one exception is an SLS's render error, which the master's ``pillar_safe_render_error`` has let
through. That goes to the caller, over the minion's own bus, and into no log or event on the master.
"""

from __future__ import annotations

import ast
import logging
import os
import pathlib
import re
import traceback
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from salt.exceptions import CommandExecutionError

from ._saltutil_data import Opts

log = logging.getLogger(__name__)

_RENDER_FAILED = "the pillar failed to render: "
_MAX_ERRORS = 10
_MAX_TEXT_LENGTH = 400
# The daemon reads its own events, so an answer that overfills the socket would block it.
_MAX_RENDER_ERROR_LENGTH = 4000

# The only entries of a pillar's _errors that the master's pillar_safe_render_error covers.
_LET_THROUGH = "Rendering SLS "
# How Salt's other entries begin. These parts hold names only. What follows them is often an
# exception's own text, and that of a YAML error quotes the line, password and all.
_SAFE_BEGINNINGS = (
    r"Failed to load ext_pillar [\w.-]+(?=:)",
    r"Failed to decrypt pillar key '[\w.:-]+'",
    r"Rendering (Primary Top file|Top file \S+) failed",
    r"Error encountered while rendering pillar top file",
    r"Specified SLS '\S+' in environment '\S+' (is not available|was not found)",
    r"SLS '\S+' does not render to a dictionary",
    r"Include Declaration in SLS '\S+' is not formed as a list",
    r"No matching pillar environment",
    r'(The "ext_pillar"|decrypt_pillar config) option is malformed',
)
_SEE_THE_LOG = "(details in the master's log)"


# A "file" is one that is synced. "unsupported" is for a Salt that is not as we assume.
FaultKind = Literal["file", "pillar", "unsupported", "other"]


class Fault(NamedTuple):
    """One reason to fail."""

    text: str
    kind: FaultKind = "other"
    detail: str | None = None  # The text with the master's own render errors.


class Failure(CommandExecutionError):  # type: ignore[misc]
    """A call fails for its *faults*. The sentences of the *sequel* say what has come of that."""

    def __init__(self, faults: Iterable[Fault], sequel: Iterable[str] = ()) -> None:
        self.faults = list(dict.fromkeys(faults))
        self.sequel = list(sequel)
        # For logs and events. The exception's own text is for the caller.
        self.public = self._joined(fault.text for fault in self.faults)
        super().__init__(self._joined(fault.detail or fault.text for fault in self.faults))

    @classmethod
    def of(cls, error: Exception) -> Failure:
        if isinstance(error, Failure):
            return error
        return cls([Fault(str(error))])

    @property
    def is_unsupported(self) -> bool:
        return any(fault.kind == "unsupported" for fault in self.faults)

    def _joined(self, texts: Iterable[str]) -> str:
        cause = "; ".join(texts)
        if self.sequel:
            cause = cause.removesuffix(".")
        return ". ".join([cause, *self.sequel])


def source_name(opts: Opts) -> str:
    if opts["file_client"] == "local":
        return "the local file server"
    return f"master {opts['master']}"


# Errors in the pillar.


def render_fault(pillar: Mapping[str, object]) -> Fault | None:
    """Return the errors that came with *pillar*, if any, without what may be a value."""
    errors = [_safe_part(error) for error in _errors_of(pillar)[:_MAX_ERRORS]]
    if not errors:
        return None
    short = "; ".join(map(_first_clause, errors))
    return Fault(_RENDER_FAILED + short, "pillar", _RENDER_FAILED + "; ".join(errors))


def pillar_fault(
    pillar: Mapping[str, object], held: Mapping[str, object], allows_old_pillar_errors: bool
) -> Fault | None:
    """Judge a new pillar. The old errors are the very ones that the *held* pillar has."""
    fault = render_fault(pillar)
    if fault and allows_old_pillar_errors and _errors_of(pillar) == _errors_of(held):
        log.error("Going on, although as before %s", fault.text)
        return None
    return fault


def _errors_of(pillar: Mapping[str, object]) -> list[str]:
    errors = pillar.get("_errors") or []
    if not isinstance(errors, list):
        errors = [errors]
    return [str(error) for error in errors]


def _safe_part(error: str) -> str:
    if error.startswith(_LET_THROUGH):
        return error[:_MAX_RENDER_ERROR_LENGTH]
    for pattern in _SAFE_BEGINNINGS:
        if beginning := re.match(pattern, error):
            return f"{beginning[0][:_MAX_TEXT_LENGTH]} {_SEE_THE_LOG}"
    return f"an error that may quote a value {_SEE_THE_LOG}"


def keep_render_errors_out_of_logs() -> None:
    """From now on, cut the master's render-error text out of all that this process logs.

    Salt logs a function's error and a state's comment, and the text is in those.
    """
    for handler in logging.root.handlers:
        handler.addFilter(_shorten)


def _shorten(record: logging.LogRecord) -> bool:
    try:
        message = record.getMessage()
    except (TypeError, ValueError):  # The handler reports a malformed record by itself.
        return True
    before, marker, errors = message.partition(_RENDER_FAILED)
    if marker:
        record.msg = before + marker + _first_clause(errors)
        record.args = ()
    # Salt has a second attribute, for tracebacks that only some log levels show.
    for name in ("exc_info", "exc_info_on_loglevel_instance"):
        exception = getattr(record, name, None)
        if exception and _RENDER_FAILED in str(exception[1]):
            record.__dict__[name] = None
            record.exc_text = None
    return True


def _first_clause(error: str) -> str:
    head, *rest = re.split(r":\s|\n", error, maxsplit=1)
    if rest:
        return f"{head} {_SEE_THE_LOG}"
    return head


# Errors in users' code. Where that has read the pillar, only its own source is safe to quote.


def describe(error: BaseException, path: str, read_pillar: bool) -> str:
    """Say what is wrong with the module at *path*, in words that follow its name."""
    if isinstance(error, ImportError):
        return f"fails to import: {missing_import(error, path, read_pillar)}"
    # A SyntaxError without a file is about some text that the module has parsed.
    if isinstance(error, SyntaxError) and (not read_pillar or os.path.isfile(error.filename or "")):
        return f"has a syntax error{_place(path, error.filename, error.lineno)}: {error.msg}"
    if read_pillar:
        return f"raises {type(error).__name__}{raised_at(error, path)}; see the minion log"
    return f"raises {type(error).__name__}: {error}"[:_MAX_TEXT_LENGTH]


def syntax_error(name: str, source: bytes) -> str | None:
    """Say why *source*, which users know by *name*, does not compile."""
    try:
        compile(source, name, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as exc:
        return f"{name} {describe(exc, name, read_pillar=False)}"
    return None


def missing_import(error: ImportError, path: str, read_pillar: bool) -> str:
    if not read_pillar:
        return str(error)[:_MAX_TEXT_LENGTH]
    # Python's own import machinery has no source lines, so the last line is the user's.
    lines = [frame.line for frame in traceback.extract_tb(error.__traceback__) if frame.line]
    is_spelled_out = error.name and any(error.name in line for line in lines[-1:])
    if isinstance(error, ModuleNotFoundError) and is_spelled_out:
        return f"No module named {error.name!r}"
    return f"an import fails{raised_at(error, path)}; see the minion log"


def reason_to_decline(reason: object, path: str, read_pillar: bool) -> str:
    if not reason:
        return "its __virtual__ declines"
    if read_pillar and str(reason) not in _literals(path):
        return "its __virtual__ declines, for a reason that may quote the pillar"
    return str(reason)[:_MAX_TEXT_LENGTH]


def _literals(path: str) -> set[object]:
    if os.path.isdir(path):
        path = os.path.join(path, "__init__.py")
    if not path.endswith(".py") or not os.path.isfile(path):
        return set()
    nodes = ast.walk(ast.parse(pathlib.Path(path).read_bytes()))
    return {node.value for node in nodes if isinstance(node, ast.Constant)}


def raised_at(error: BaseException, path: str) -> str:
    """Name the last line of the module at *path* that ran. The user can fix that one."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename.startswith(path):
            return _place(path, frame.filename, frame.lineno)
    return ""


def _place(path: str, file: str | None, line: int | None) -> str:
    if not file or not line:
        return ""
    if file == path:
        return f" on line {line}"
    return f" on line {line} of {os.path.basename(file)}"

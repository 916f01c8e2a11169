"""Who may roll out, and who may pass ``then``.

Under salt-run, jobs go out with the key of whoever started it, so Salt applies that user's own
permissions. Anywhere else they go out with the master's key, whoever asked. Such a caller could
sync every minion, guess pillar values with ``expect``, and run anything with ``then``.

A name never shows that a call is the master's own: an eauth user can be called "Reactor", and
Salt runs a minion's ``peer_run`` as the master's user. The process that the call runs in does.
"""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Mapping
from typing import Any

import salt.utils.reactor
from salt.exceptions import SaltInvocationError

from .arguments import master_option, names_in


def authorize_rollout(opts: Mapping[str, Any], caller: str) -> None:
    """Raise SaltInvocationError unless *caller* may roll out."""
    if _is_salt_run(opts) or _is_the_reactor():
        return
    if _is_listed(opts, "rollout_callers", caller) or _is_listed(opts, "then_callers", caller):
        return
    raise SaltInvocationError(
        f"'{caller}' may not roll out, because that reaches every minion with the master's key. "
        + _advice(caller, "rollout_callers")
    )


def authorize_then(opts: Mapping[str, Any], caller: str) -> None:
    """Raise SaltInvocationError unless *caller* may pass ``then``."""
    if _is_salt_run(opts) or _is_listed(opts, "then_callers", caller):
        return
    raise SaltInvocationError(
        f"then would let '{caller}' run any function on any minion with the master's key. "
        + _advice(caller, "then_callers")
    )


def sudo_user(opts: Mapping[str, Any]) -> str | None:
    """Name whoever has started this salt-run with sudo."""
    # A daemon has this variable too if it was started with sudo, but that user is not its caller.
    return os.environ.get("SUDO_USER") if _is_salt_run(opts) else None


def _advice(caller: str, option: str) -> str:
    if caller == "UNKNOWN":
        return (
            "Salt has lost the caller's name, as it does under salt.parallel_runners. Use salt-run "
            "on the master, or a salt.runner state"
        )
    return (
        f"Use salt-run on the master, or list '{caller}' in the master option saltutil.{option}. "
        "If that is the master's own user, it admits every caller whose name Salt has lost"
    )


def _is_salt_run(opts: Mapping[str, Any]) -> bool:
    # With --eauth, salt-run only sends a request, and the runner runs in the master.
    return opts.get("__cli") == "salt-run"


def _is_the_reactor() -> bool:
    """Tell whether this is the reactor's process, or one that its orchestration has forked."""
    # Only the reactor makes a ReactWrap, and the first one sets this attribute of the class.
    return getattr(salt.utils.reactor.ReactWrap, "client_cache", None) is not None


def _is_listed(opts: Mapping[str, Any], key: str, caller: str) -> bool:
    patterns = names_in(f"saltutil.{key}", master_option(opts, key) or [], at_least=0)
    if not _is_the_reactor():
        # Whoever lists this name means the reactor, and not an eauth user who has taken it.
        patterns = [pattern for pattern in patterns if pattern != "Reactor"]
    return any(fnmatch.fnmatchcase(caller, pattern) for pattern in patterns)

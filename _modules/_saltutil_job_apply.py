"""Render and run states anew from within a state run, with that run's own settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import salt.utils.url
from salt.exceptions import CommandExecutionError

from ._saltutil_core_types import Opts
from ._saltutil_salt_stack import read_caller

# These arguments of the outer run limit what it may do, so they bind the inner run too.
_INHERITED = ("exclude", "whitelist", "localconfig", "state_events")


def apply(
    opts: Opts,
    functions: Mapping[str, Callable[..., object]],
    mods: object,
    sync_all: Callable[[object], object],
) -> dict[str, object] | None:
    """Call *sync_all* with the run's saltenv, then apply *mods* or the highstate."""
    caller = read_caller(opts)
    caller.confirm()
    calls = [call.name for scope in (*caller.runs, caller.outside) for call in scope.calls]
    if calls.count("saltutil.rerun") > 1:
        return None
    run = caller.runs[0] if caller.runs else None
    if run is None or run.started_by is None or run.started_by.name == "state.pkg":
        raise CommandExecutionError(
            "saltutil.apply runs only as a state, and neither under salt-ssh nor in a spawned "
            "parallel state: there the run cannot be rendered anew"
        )
    given = run.started_by.kwargs
    # Not the run's options: state.sls sets "base" there, which would hide the other environments.
    saltenv = opts["saltenv"] = given.get("saltenv") or caller.outside.opts["saltenv"]
    refreshed = sync_all(saltenv)
    function, subject = "state.apply", mods
    if run.started_by.name == "state.top" and not mods:  # This run's highstate has its own top.
        function, subject = "state.top", salt.utils.url.parse(run.opts["state_top"])[0]
    states = functions[function](
        subject,
        **{name: given[name] for name in _INHERITED if name in given},
        saltenv=saltenv,
        pillarenv=run.opts.get("pillarenv"),
        pillar=run.override,
        test=opts["test"],
        concurrent=True,
        queue=False,
    )
    return {"refresh": refreshed, "states": states}

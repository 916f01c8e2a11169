"""Render and run the states anew, inside the run that has called ``saltutil.apply``."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import salt.utils
import salt.utils.url
from salt.exceptions import CommandExecutionError
from salt.state import State

from .. import _saltutil_compat as compat
from .. import _saltutil_expect as expect
from .._saltutil_data import Opts
from .._saltutil_errors import keep_render_errors_out_of_logs, render_fault
from .._saltutil_job import Job

_BROKEN_PILLAR = "Pillar failed to render"
_ENDED = "saltutil_wait_ended"
# These arguments of a state run limit what it may do, so they bind a run inside it too.
_INHERITED = ("exclude", "whitelist", "localconfig", "state_events", "__pub_jid")


def rerun(
    opts: Opts,
    functions: Mapping[str, Callable[..., object]],
    mods: object,
    conditions: object,
    sync_all: Callable[[object], object],
) -> dict[str, object] | None:
    """Call *sync_all* with the run's saltenv, then apply *mods* or the highstate inside that run.

    Do nothing, and return None, in a run that was itself started in this way.
    """
    compat.require(compat.APPLY, compat.JOB)
    job = Job(opts)
    job.confirm()
    if [call.name for call in job.calls].count("saltutil.rerun") > 1:
        return None
    run = next(iter(job.runs), None)
    if run is None or run.started_by is None or run.started_by.name == "state.pkg":
        raise CommandExecutionError(
            "saltutil.apply runs only as a state, and neither under salt-ssh nor in a spawned "
            "parallel state: there the run cannot be rendered anew"
        )
    given = run.started_by.kwargs
    # Not the run's options: state.sls sets "base" there, which would hide the other environments.
    opts["saltenv"] = given.get("saltenv") or job.outside.opts["saltenv"]
    refreshed = sync_all(opts["saltenv"])

    function = "state.apply"
    if run.started_by.name == "state.top" and not mods:  # This run's highstate has its own top.
        function = "state.top"
        mods = salt.utils.url.parse(run.opts["state_top"])[0]
    # A dry run only names what is unmet.
    guards = []
    if conditions is not None and not opts["test"]:
        guards = expect.about_data(expect.matches(expect.parse(conditions)))
    with _as_inner_run(run.state, given.get("__pub_jid"), guards):
        states = functions[function](
            mods,
            **{name: given[name] for name in _INHERITED if name in given},
            saltenv=opts["saltenv"],
            pillarenv=run.opts.get("pillarenv"),
            pillar=run.override,
            test=opts["test"],
            concurrent=True,
            queue=False,
        )
    # The inner run compiles a pillar of its own, and Salt returns that one's errors as they are.
    if isinstance(states, list) and states and str(states[0]).startswith(_BROKEN_PILLAR):
        fault = render_fault({"_errors": states[1:]})
        if fault:
            keep_render_errors_out_of_logs()
            states = [fault.detail]
    return {"refresh": refreshed, "states": states}


@contextlib.contextmanager
def _as_inner_run(outer: Any, jid: object, guards: list[str]) -> Iterator[None]:
    """Step in before the first state of a run inside *outer*.

    That run has compiled a pillar of its own, which a flaky source may have left without what the
    *guards* ask for. And ``state.pause`` and ``soft_kill`` are to treat the two runs as one.
    """
    stock = State.call_high

    def call_high(inner: Any, *args: object, **kwargs: object) -> object:
        def check_pause(low: object) -> object:
            action = State.check_pause(inner, low)
            if action == "kill":
                outer.check_pause = lambda low: "kill"
            return action

        def call_listen(*args: object, **kwargs: object) -> object:
            results = State.call_listen(inner, *args, **kwargs)
            # Next, Salt deletes the job's pause file, which the outer run still needs.
            inner.jid = None
            return results

        if jid is not None and inner.jid == jid and _ENDED not in vars(call_high):
            if unmet := expect.unmet_matches(inner.opts, guards):
                raise CommandExecutionError(
                    f"the new render has a pillar in which expect is unmet: {'; '.join(unmet)}. "
                    "So none of its states ran"
                )
            vars(inner).update(check_pause=check_pause, call_listen=call_listen)
        return stock(inner, *args, **kwargs)

    vars(call_high)["__wrapped__"] = stock
    State.call_high = call_high
    try:
        yield
    finally:
        # A job in another thread may have wrapped it in turn. The last to end takes both off.
        vars(call_high)[_ENDED] = True
        while _ENDED in vars(State.call_high):
            State.call_high = State.call_high.__wrapped__

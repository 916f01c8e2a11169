"""Find the calling job, and give it new pillar, grains and code.

Salt hands a function no reference to the job that called it, so the job is read off the stack.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from salt.loader.lazy import LazyLoader
from salt.state import BaseHighState, State

from . import _saltutil_salt_contract as contract
from ._saltutil_core_types import Grains, Opts, Pillar
from ._saltutil_salt_loader import linked_loaders, rebind, unload

# Where stock saltutil remembers, for the rest of a job, which environments the top file chose.
TOP_ENVS_KEY = "saltutil._top_file_envs"

_MINIONS = ("salt.minion", "metaproxy.proxy", "metaproxy.deltaproxy")


class LoaderCall(NamedTuple):
    """A function that a loader is running."""

    loader: LazyLoader
    function: Callable[..., object]
    kwargs: Mapping[str, object]

    @property
    def module(self) -> str:
        return (getattr(self.function, "__module__", None) or "").rpartition(".")[2]

    @property
    def name(self) -> str:
        return f"{self.module}.{getattr(self.function, '__name__', '')}"


class Choice(NamedTuple):
    """The environments that a running highstate has chosen."""

    highstate: BaseHighState
    environments: Collection[str]
    whitelist: object


class Scope:
    """A part of the job with a pillar of its own: a state run, or all that is outside one."""

    def __init__(self, opts: Opts) -> None:
        self.opts = opts
        self.calls: list[LoaderCall] = []  # Innermost first.
        self.templates: list[Mapping[str, object]] = []  # The variables of Jinja that is running.
        self.state: State | None = None
        self.low: object = None  # The state that is running, if one is.
        self.started_by: LoaderCall | None = None  # Such as state.apply.

    @property
    def override(self) -> Pillar | None:
        """Return what the run was given as ``pillar=``."""
        return getattr(self.state, "_pillar_override", None) or None

    def roster_grains(self) -> Grains:
        """Return the grains that salt-ssh shipped with this run, which no reread would find."""
        if self.started_by is None or self.started_by.name != "state.pkg":
            return {}
        local = self.started_by.loader.pack["__grains__"]
        shipped = {k: v for k, v in self.opts["grains"].items() if local.get(k) != v}
        # Once per run: after a refresh, the reread grains differ from the local ones too.
        grains: Grains = vars(self.state).setdefault("_saltutil_roster_grains", shipped)
        return grains

    def switch(self, fresh: Mapping[str, Mapping[str, object]], own_process: bool) -> None:
        """Give this scope *fresh* ``pillar`` or ``grains``, and the code that is now on disk."""
        holders = [self.opts]
        for loader in linked_loaders(call.loader for call in self.calls):
            rebind(loader, fresh)
            unload(loader)
            for key in ("matchers", TOP_ENVS_KEY):
                loader.pack["__context__"].pop(key, None)
            # A job in a thread shares the daemon's opts, and those are the hook's to change.
            if own_process:
                holders.append(loader.pack["__opts__"])
        # The functions that are running now keep the __opts__ that their modules were given.
        for call in self.calls:
            opts = getattr(inspect.unwrap(call.function), "__globals__", {}).get("__opts__")
            if isinstance(opts, dict):
                holders.append(opts)
        for holder in holders:
            holder.update(fresh)
        # A template looks its variables up once, as it starts, so these have to change in place.
        for variables in self.templates:
            for key, new in fresh.items():
                _refill(variables.get(key), new)
        if self.state is not None:
            _reload(self.state, self.low)


class Caller(NamedTuple):
    """The job on this thread's stack."""

    runs: list[Scope]  # The state runs, innermost first.
    outside: Scope
    continues_after_call: bool  # Code outside the state runs will go on to read pillar.
    in_daemon: bool
    daemon_opts: Opts | None  # For a published job, those of the connection that it came through.
    choice: Choice | None  # Only during a highstate's own sync.

    def confirm(self) -> None:
        """Raise unless the stack was understood. A job that was not found would stay stale."""
        calls = [call for scope in (*self.runs, self.outside) for call in scope.calls]
        contract.confirm(contract.CALLED_BY_A_LOADER, calls)
        strays = [call for call in self.outside.calls if call.loader.tag == "states"]
        contract.confirm(contract.STATES_RUN_IN_A_STATE, not strays)


def read_caller(opts: Opts) -> Caller:
    """Read the job off the stack. *opts* are those of the loader that called us."""
    runs: list[Scope] = []
    scope = Scope(opts)
    in_daemon = single = False
    daemon_opts = choice = None
    frame = inspect.currentframe()
    while frame is not None and not in_daemon and not single:
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name.lstrip("_")
        if (module, name) == ("salt.loader.lazy", "run_as"):
            call = LoaderCall(*(frame.f_locals[k] for k in ("self", "_func_or_method", "kwargs")))
            if call.loader.tag != "executor":
                scope.calls.append(call)
                scope.opts = call.loader.opts
            if call.module == "state" and runs and runs[-1].started_by is None:
                runs[-1].started_by = call
        elif (module, name) == ("salt.utils.templates", "render_jinja_tmpl"):
            scope.templates.append(frame.f_locals["decoded_context"])
        elif module == "salt.state" and (state := _state_of(frame.f_locals)):
            if all(run.state is not state for run in runs):
                scope.state, scope.opts = state, state.opts
                runs.append(scope)
                scope = Scope(opts)
            if name == "call":
                runs[-1].low = runs[-1].low or frame.f_locals.get("low")
            elif name == "load_dynamic":
                whitelist = frame.f_back and frame.f_back.f_locals.get("whitelist")
                choice = Choice(frame.f_locals["self"], frame.f_locals["matches"], whitelist)
        elif name in ("thread_return", "thread_multi_return") and module.endswith(_MINIONS):
            in_daemon, single = True, name == "thread_return"
            daemon_opts = frame.f_locals["opts"]
        elif (module, name) == ("salt.utils.schedule", "handle_func"):
            in_daemon, single = opts.get("__role") == "minion", True
        elif (module, name) == ("salt.cli.caller", "call"):
            single = True
        frame = frame.f_back
    # A lone call to us, or to state.apply, reads nothing afterwards, so it is spared the compile.
    lone = single and all(call.module in ("saltutil", "state") for call in scope.calls)
    return Caller(runs, scope, bool(scope.calls) and not lone, in_daemon, daemon_opts, choice)


def _state_of(names: Mapping[str, Any]) -> State | None:
    owner = names.get("self", names.get("instance"))
    if isinstance(owner, BaseHighState):
        owner = getattr(owner, "state", None)
    return owner if isinstance(owner, State) and hasattr(owner, "states") else None


def _refill(old: object, new: Mapping[str, object]) -> None:
    if isinstance(old, dict) and old is not new:
        # Not by "clear", which goes past the copy-on-write of 3008's options.
        for key in [key for key in old if key not in new]:
            del old[key]
        old.update(new)


def _reload(state: State, low: object) -> None:
    """Rebuild a state run's loaders."""
    old = state.states
    # From a slot or onlyif, the state that is about to run still needs its provider, its __env__
    # and __low__, and the test flag that makes a prereq a dry run.
    state.load_modules(low)
    state.states.inject_globals = old.inject_globals
    state.states.opts["test"] = old.opts["test"]
    # A spawned parallel state builds a State of its own from these.
    arguments = getattr(state, "_init_kwargs", {})
    if arguments.get("initial_pillar"):
        arguments["initial_pillar"] = state.opts["pillar"]

"""Find the calling job, and give it new pillar, grains and code.

A job has its own copy of all three, and so has each state run in it. Refreshing the daemon changes
none of them. Salt hands a function no reference to the job that called it, so the job is read off
the stack.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import salt.loader
from salt.loader.lazy import LazyLoader
from salt.state import BaseHighState, State

from . import _saltutil_compat as compat
from ._saltutil_data import Changes, Grains, Opts, Pillar, changed_keys, snapshot
from ._saltutil_overlay import linked_loaders, rebind
from ._saltutil_preview import Compiled, View, as_secret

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
        full_name = getattr(self.function, "__module__", None) or ""
        return full_name.rpartition(".")[2]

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
        self.chunks: Sequence[Mapping[str, Any]] = ()  # All of the run's states, while one runs.
        self.results: Collection[str] = ()  # The tags of those that have ended.
        self.call_data: dict[str, Any] = {}  # Salt adds the "warnings" in it to that one's result.
        self.started_by: LoaderCall | None = None  # Such as state.apply.

    @property
    def override(self) -> Pillar | None:
        """Return what the run was given as ``pillar=``."""
        return getattr(self.state, "_pillar_override", None) or None

    def view(self) -> View:
        return View(
            saltenv=self.opts["saltenv"],
            pillarenv=self.opts.get("pillarenv"),
            override=self.override,
            held=self.opts["pillar"] if self.override else None,
            roster_grains=self.roster_grains(),
        )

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
            _unload(loader)
            context = loader.pack["__context__"]
            for key, value in list(context.items()):
                # Salt keeps its matchers there, with the data that they were built from.
                if key == TOP_ENVS_KEY or (
                    isinstance(value, LazyLoader) and value.tag == "matchers"
                ):
                    del context[key]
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


class Job:
    """The job on this thread's stack. *opts* are those of the loader that called us."""

    def __init__(self, opts: Opts) -> None:
        self.runs: list[Scope] = []  # The state runs, innermost first.
        self.outside = Scope(opts)
        self.in_daemon = False
        self.is_parallel = False  # It is a state that Salt runs apart from the rest of its run.
        self.daemon_opts: Opts | None = None  # Of the connection that a published job came through.
        self.choice: Choice | None = None  # Only during a highstate's own sync.
        self.compound: list[str] = []  # The functions of a compound job.
        self._opts = opts
        self._run_to_come: list[Scope] = []
        self._one_function = False  # The job ends when its outermost function returns.
        frame = inspect.currentframe()
        while frame is not None and not self.in_daemon and not self._one_function:
            self._read(frame)
            frame = frame.f_back
        self._scopes = self._continuing()

    @property
    def calls(self) -> list[LoaderCall]:
        return [call for scope in (*self.runs, self.outside) for call in scope.calls]

    def _continuing(self) -> list[Scope]:
        """Return the scopes that go on after this call, and may then read pillar or grains."""
        calls = self.outside.calls
        if self._run_to_come:
            return [*self._run_to_come, *self.runs, self.outside]
        # If we or state.apply are the whole job, nothing reads data afterwards: spare a compile.
        is_whole_job = self._one_function and all(
            call.module in ("saltutil", "state") for call in calls
        )
        if is_whole_job or not calls:
            return self.runs
        return [*self.runs, self.outside]

    @property
    def continues(self) -> bool:
        """Tell whether anything runs after this call that could read pillar or grains."""
        return bool(self._scopes)

    @property
    def origin(self) -> str | None:
        """Name the master that sent this job, if one did."""
        if self.daemon_opts is None:
            return None
        return str(self.daemon_opts["master"])

    @property
    def has_own_pillarenv(self) -> bool:
        usual = self.outside.opts.get("pillarenv")
        return any(scope.opts.get("pillarenv") != usual for scope in self._scopes)

    @property
    def has_own_pillar(self) -> bool:
        """Tell whether this job has a pillar that the daemon never gets."""
        return self.has_own_pillarenv or any(scope.override for scope in self._scopes)

    def views(self) -> list[View]:
        """Return the view of each scope that continues, innermost first."""
        return [scope.view() for scope in self._scopes]

    @property
    def is_highstates_sync(self) -> bool:
        """Tell whether this is the sync that a highstate makes before it renders its states."""
        return self.choice is not None

    @property
    def running_state(self) -> str | None:
        """Name the state function that is running, such as ``module.run``, if one is."""
        low = self.runs[0].low if self.runs else None
        if not isinstance(low, Mapping):
            return None
        return f"{low['state']}.{low['fun']}"

    def switch(self, data: Compiled | None, names_changes: bool) -> list[Changes]:
        """Give the job *data* and the code on disk. Name each scope's changes, if anybody asks."""
        own_process = not self.in_daemon or self._opts.get("multiprocessing", True)
        changes = []
        for index, scope in enumerate(self._scopes):
            fresh = self._share(data, index, scope.roster_grains())
            # A running state says so if its run was rendered with other data.
            if names_changes or (index == 0 and self.running_state):
                held = {kind: scope.opts.get(kind) for kind in fresh}
                changes.append(changed_keys(snapshot(held), snapshot(fresh)))
            scope.switch(fresh, own_process)
        # The rest of this call goes by the innermost scope.
        roster_grains = self._scopes[0].roster_grains() if self.continues else {}
        self._opts.update(self._share(data, 0, roster_grains))
        return changes

    def _share(
        self, data: Compiled | None, index: int, roster_grains: Grains
    ) -> dict[str, Mapping[str, object]]:
        """Return the ``grains`` and the ``pillar`` of one scope, as far as they were fetched."""
        if data is None:
            return {}
        share: dict[str, Mapping[str, object]] = {"grains": {**data.grains, **roster_grains}}
        if data.pillars:
            share["pillar"] = as_secret(self._opts, data.pillars[index])
        return share

    def warn(self, text: str) -> None:
        """Add a warning to the result of the state that is running."""
        self.runs[0].call_data.setdefault("warnings", []).append(text)

    def confirm(self) -> None:
        """Raise unless the stack was understood. A job that was not found would stay stale."""
        compat.confirm(compat.CALLED_BY_A_LOADER, self.calls)
        strays = [call for call in self.outside.calls if call.loader.tag == "states"]
        compat.confirm(compat.STATES_RUN_IN_A_STATE, not strays)

    def _read(self, frame: Any) -> None:
        module = frame.f_globals.get("__name__", "")
        function = frame.f_code.co_name.lstrip("_")
        if (module, function) == ("salt.loader.lazy", "run_as"):
            names = frame.f_locals
            self._add_call(LoaderCall(names["self"], names["_func_or_method"], names["kwargs"]))
        elif (module, function) == ("salt.utils.templates", "render_jinja_tmpl"):
            self.outside.templates.append(frame.f_locals.get("decoded_context", {}))
        elif module == "salt.state":
            self._read_state_frame(frame, function)
        elif module.endswith(".module.state") and function == "sls" and "st_" not in frame.f_locals:
            # This is the sync for sync_mods. The run has not begun, but it has copied its options.
            self._run_to_come = [Scope(frame.f_locals["opts"])]
        elif function in ("thread_return", "thread_multi_return") and module.endswith(_MINIONS):
            self.in_daemon = True
            self.daemon_opts = frame.f_locals["opts"]
            self._one_function = function == "thread_return"
            if not self._one_function:
                self.compound = frame.f_locals["data"]["fun"]
        elif (module, function) == ("salt.utils.schedule", "handle_func"):
            self.in_daemon = self._opts.get("__role") == "minion"
            self._one_function = True
        elif (module, function) == ("salt.cli.caller", "call"):
            self._one_function = True

    def _add_call(self, call: LoaderCall) -> None:
        if call.loader.tag != "executor":
            self.outside.calls.append(call)
            self.outside.opts = call.loader.opts
        if call.module == "state" and self.runs and self.runs[-1].started_by is None:
            self.runs[-1].started_by = call

    def _read_state_frame(self, frame: Any, function: str) -> None:
        self.is_parallel |= function == "call_parallel_target"
        state = _state_of(frame.f_locals)
        if state is None:
            return
        if all(run.state is not state for run in self.runs):
            # All that was taken to be outside a run so far is inside this one.
            self.outside.state = state
            self.outside.opts = state.opts
            self.runs.append(self.outside)
            self.outside = Scope(self._opts)
        if function == "call" and self.runs[-1].low is None:
            self.runs[-1].low = frame.f_locals.get("low")
            self.runs[-1].call_data = frame.f_locals.get("cdata", {})
            self.runs[-1].chunks = frame.f_locals.get("chunks") or ()
            self.runs[-1].results = frame.f_locals.get("running") or ()
        elif function == "load_dynamic":
            whitelist = frame.f_back.f_locals.get("whitelist")
            self.choice = Choice(frame.f_locals["self"], frame.f_locals["matches"], whitelist)


def _state_of(names: Mapping[str, Any]) -> State | None:
    owner = names.get("self", names.get("instance"))
    if isinstance(owner, BaseHighState):
        owner = getattr(owner, "state", None)
    if isinstance(owner, State) and hasattr(owner, "states"):
        return owner
    return None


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


def _unload(loader: LazyLoader) -> None:
    """Make a loader read its modules from disk again, the next time each one is used."""

    class Functions(dict[str, Any]):
        # A caller may hold on to __salt__["x.y"], which reads this dict without loading.
        def __missing__(self, name: str) -> object:
            loader._load(name)
            if name not in self:
                raise KeyError(name)
            return self[name]

    with loader._lock:
        # Salt puts this one and the providers in by hand, so no file would bring them back.
        kept = {name: func for name, func in loader._dict.items() if name == "sys.reload_modules"}
        # After a "clear", Salt would also run the parts of each package twice.
        initial_load = loader.initial_load
        loader.clear()
        loader.initial_load = initial_load
        loader._dict = Functions(kept)
    providers = loader.opts.get("providers")
    if loader.tag == "module" and isinstance(providers, Mapping):
        for alias, module in providers.items():
            for name, function in salt.loader.raw_mod(loader.opts, str(module), loader).items():
                loader._dict[f"{alias}.{name.rpartition('.')[2]}"] = function

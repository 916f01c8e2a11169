"""Bring the calling job up to date: it has its own pillar, grains and loaders.

Salt hands a function no reference to the job that called it, so the job is read off the stack.
"""

from __future__ import annotations

import inspect
from typing import Any

import salt.loader
import salt.pillar
import salt.state
import salt.utils.asynchronous
import salt.utils.dictupdate
from salt.exceptions import CommandExecutionError

from . import _saltutil_protocol as protocol
from ._saltutil_grains import grain_errors, raising_grains
from ._saltutil_imports import forget_imports
from ._saltutil_report import changed_keys, render_errors, snapshot
from ._saltutil_salt import TOP_ENVS_KEY, copy_opts, is_loader, linked_loaders, rebind, unload
from ._saltutil_top import Choice

_MINIONS = ("salt.minion", "metaproxy.proxy", "metaproxy.deltaproxy")
_PASS_THROUGH = ("saltutil", "state")
_STALE_CONTEXT = ("matchers", TOP_ENVS_KEY)


class _Scope:
    """A part of the job with a pillar of its own: a state run, or all that is outside one."""

    def __init__(self, opts: Any, calls: list[tuple[Any, Any]], state: Any = None) -> None:
        self.opts, self.calls, self.state = opts, calls, state
        self.low: Any = None  # the state that is running, if one is
        self.fresh: dict[str, Any] = {}
        self.roster_grains: dict[str, Any] = {}

    def keep_roster_grains(self, local: Any) -> None:
        """Note the grains that salt-ssh shipped with this run, which no reread would find."""
        shipped = {
            key: value for key, value in self.opts["grains"].items() if local.get(key) != value
        }
        # Once per run: after a refresh, the reread grains differ from the local ones too.
        self.roster_grains = vars(self.state).setdefault("_saltutil_roster_grains", shipped)


class Job:
    """The job on this thread's stack. *opts* and *proxy* are the calling loader's."""

    def __init__(self, opts: Any, proxy: Any) -> None:
        self.in_daemon = False
        self.origin: str | None = None
        self.highstate: Choice | None = None  # during a highstate's own sync
        self.in_second_opinion = False
        self._opts = opts
        self._proxy = proxy if is_loader(proxy) else None
        self._scopes: list[_Scope] = []
        self._read_stack()

    @property
    def goes_on(self) -> bool:
        return bool(self._scopes)

    def go_on(self) -> None:
        """Treat a lone call as a job that goes on, so that it fetches a pillar."""
        self._scopes.append(_Scope(self._opts, []))

    def _read_stack(self) -> None:
        calls: list[tuple[Any, Any]] = []  # loader and function, innermost first
        single = False
        frame = inspect.currentframe()
        while frame is not None and not self.in_daemon and not single:
            module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name.lstrip("_")
            if module == "salt.loader.lazy" and name == "run_as":
                loader, function = frame.f_locals["self"], frame.f_locals["_func_or_method"]
                if loader.tag != "executor":
                    calls.append((loader, function))
                if _name(function) == ("state", "pkg") and self._scopes:
                    self._scopes[-1].keep_roster_grains(loader.pack["__grains__"])
            elif module == "salt.state" and (state := _state_of(frame.f_locals)):
                if all(scope.state is not state for scope in self._scopes):
                    self._scopes.append(_Scope(state.opts, calls, state))
                    calls = []
                if name == "call":
                    self._scopes[-1].low = self._scopes[-1].low or frame.f_locals.get("low")
                elif name == "load_dynamic":
                    whitelist = frame.f_back and frame.f_back.f_locals.get("whitelist")
                    self.highstate = Choice(
                        frame.f_locals["self"], frame.f_locals["matches"], whitelist
                    )
            elif name == "second_opinion" and module.endswith("._saltutil_top"):
                self.in_second_opinion = True
            elif name in ("thread_return", "thread_multi_return") and module.endswith(_MINIONS):
                self.in_daemon, single = True, name == "thread_return"
                self.origin = str(frame.f_locals["opts"]["master"])
            elif (module, name) == ("salt.utils.schedule", "handle_func"):
                self.in_daemon, single = self._opts.get("__role") == "minion", True
            elif (module, name) == ("salt.cli.caller", "call"):
                single = True
            frame = frame.f_back
        # A lone call to us, or to state.apply, reads nothing afterwards: spare it the compile.
        modules = {_name(function)[0] for _, function in calls}
        if calls and not (single and modules.issubset(_PASS_THROUGH)):
            self._scopes.append(_Scope(calls[-1][0].opts, calls))

    def read_grains(self, force: bool) -> dict[str, Any]:
        # On a copy, because reading grains overwrites opts["grains"] along the way.
        grains: dict[str, Any] = salt.loader.grains(copy_opts(self._opts), force, proxy=self._proxy)
        return grains

    def fetch_grains(self, request: protocol.Message) -> None:
        """Read the grains anew, without changing the job yet."""
        if request["new_code"]:
            forget_imports(self._opts)
        if protocol.PILLAR in request["steps"] or protocol.MODULES in request["steps"]:
            with raising_grains() as raised:
                grains = self.read_grains(request["force_refresh"])
            if request["force_refresh"] and (errors := grain_errors(self._opts, raised)):
                raise CommandExecutionError(errors)
            for scope in self._scopes:
                scope.fresh["grains"] = {**grains, **scope.roster_grains}

    def fetch_pillar(self, clean_cache: bool) -> None:
        """Compile the pillar for the fetched grains, without changing the job yet."""
        # In an engine, only this call's options have been lent a master's address.
        address = {key: self._opts[key] for key in ("master", "master_uri") if key in self._opts}
        compiled: list[tuple[object, Any]] = []
        for scope in self._scopes:
            override = getattr(scope.state, "_pillar_override", None) or None
            key = (scope.opts["saltenv"], scope.opts.get("pillarenv"), override)
            pillar = next((pillar for known, pillar in compiled if known == key), None)
            if pillar is None:
                opts = copy_opts(scope.opts)
                # A masterless compile would merge the old pillar in, removed keys and all.
                opts.update(address, pillar={})
                pillar = _compile(opts, scope.fresh["grains"], override, clean_cache)
                compiled.append((key, pillar))
            scope.fresh["pillar"] = pillar

    def apply(self) -> list[dict[str, list[str]]]:
        """Switch the job over to what was fetched. Return the changed key names per scope."""
        changes = []
        for scope in self._scopes:
            before = snapshot(scope.opts)
            self._apply(scope)
            changes.append(changed_keys(before, snapshot(scope.opts)))
        return changes

    def _apply(self, scope: _Scope) -> None:
        # A job in a thread shares the daemon's opts, and those are the hook's to change.
        own_process = not self.in_daemon or self._opts.get("multiprocessing", True)
        holders = [scope.opts]
        for loader in linked_loaders(loader for loader, _ in scope.calls):
            rebind(loader, scope.fresh)
            unload(loader)
            for key in _STALE_CONTEXT:
                loader.pack["__context__"].pop(key, None)
            if own_process:
                holders.append(loader.pack["__opts__"])
        # The functions that are running now keep the __opts__ that their modules were given.
        for _, function in scope.calls:
            opts = getattr(inspect.unwrap(function), "__globals__", {}).get("__opts__")
            if isinstance(opts, dict):
                holders.append(opts)
        for holder in holders:
            holder.update(scope.fresh)
        if scope.state is not None:
            _reload(scope)


def _reload(scope: _Scope) -> None:
    """Rebuild a state run's loaders."""
    state, old = scope.state, scope.state.states
    # From a slot or onlyif, the state that is about to run still needs its provider, its __env__
    # and __low__, and the test flag that makes a prereq a dry run.
    state.load_modules(scope.low)
    state.states.inject_globals = old.inject_globals
    state.states.opts["test"] = old.opts["test"]
    # A spawned parallel state builds a State of its own from these.
    arguments = getattr(state, "_init_kwargs", {})
    if arguments.get("initial_pillar"):
        arguments["initial_pillar"] = state.opts["pillar"]


def _name(function: Any) -> tuple[str, str]:
    module = getattr(function, "__module__", None) or ""
    return module.rpartition(".")[2], getattr(function, "__name__", "")


def _state_of(names: dict[str, Any]) -> Any:
    owner = names.get("self", names.get("instance"))
    if isinstance(owner, salt.state.BaseHighState):
        owner = getattr(owner, "state", None)
    return owner if isinstance(owner, salt.state.State) and hasattr(owner, "states") else None


def _compile(opts: Any, grains: dict[str, Any], override: Any, clean_cache: bool) -> Any:
    own = {**opts.copy(), "grains": grains}
    # Only the asynchronous client can ask the master to clear its pillar cache.
    client = salt.utils.asynchronous.SyncWrapper(
        salt.pillar.get_async_pillar,
        args=(own, grains, own["id"], own["saltenv"]),
        kwargs={
            "pillar_override": override,
            "pillarenv": own.get("pillarenv"),
            "clean_cache": clean_cache,
        },
        async_methods=["compile_pillar"],
        close_methods=["destroy"],
    )
    try:
        pillar = client.compile_pillar()
    finally:
        client.close()
    errors = render_errors(pillar)
    if errors:
        raise CommandExecutionError(errors)
    if not override:
        return pillar
    # Again, as a state run does when it starts: a master with a pillar cache leaves it out.
    return salt.utils.dictupdate.merge(
        pillar,
        override,
        strategy=opts.get("pillar_source_merging_strategy", "smart"),
        renderer=opts.get("renderer", "yaml"),
        merge_lists=opts.get("pillar_merge_lists", False),
    )

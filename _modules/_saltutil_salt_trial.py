"""Load synced modules on trial, with Salt's loader but apart from the modules that are in use."""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Callable, Iterable
from typing import NamedTuple

import salt.loader
from salt.loader.lazy import LazyLoader

from ._saltutil_core_report import masked
from ._saltutil_core_types import Opts
from ._saltutil_salt_loader import watched

# Where a loader's tag, by which modules are disabled, is not the name of its folder.
_TAGS = {
    "executors": "executor",
    "modules": "module",
    "renderers": "render",
    "returners": "returner",
    "tops": "top",
}
# These are synced for salt-cloud, Thorium and salt-ssh. No minion loads them by itself.
NOT_FOR_MINIONS = ("clouds", "thorium", "wrapper")
_WHITELISTS = {"module": "whitelist_modules", "states": "whitelist_state_modules"}
_MAX_REASON_LENGTH = 400


class NotLoaded(NamedTuple):
    """Why a module does not load."""

    reason: str
    # It raised. A module that merely lacks a library or declines is normal on a mixed fleet.
    broken: bool = False
    # It was imported, and then its __virtual__ or __init__ ran, which can read grains and pillar.
    by_data: bool = False


def is_never_loaded(opts: Opts, form: str, module: str) -> bool:
    disabled = opts.get(f"disable_{_TAGS.get(form, form).removesuffix('s')}s") or ()
    return form in NOT_FOR_MINIONS or module in disabled


def describe(error: BaseException, pillar: object) -> str:
    """Say what is wrong with a user's module, in words that follow its name and quote no pillar."""
    if isinstance(error, ImportError):
        return f"fails to import: {error}"[:_MAX_REASON_LENGTH]
    if isinstance(error, SyntaxError):
        where = f" on line {error.lineno}" if error.lineno else ""
        return f"has a syntax error{where}: {error.msg}"
    return f"raises {type(error).__name__}: {masked(str(error), pillar)}"[:_MAX_REASON_LENGTH]


def try_loading(opts: Opts, proxy: LazyLoader | None, names: Iterable[str]) -> dict[str, NotLoaded]:
    """Load each of *names*, such as ``modules.foo``. Return those that do not load."""
    # Under a name of their own, because Salt runs new source in the module object that it has.
    base = f"salt.loaded.trial_{uuid.uuid4().hex}"
    utils = salt.loader.utils(opts, proxy=proxy, loaded_base_name=base)
    functions = salt.loader.minion_mods(opts, utils=utils, proxy=proxy, loaded_base_name=base)
    # Each kind of module gets some of these dunders, and none gets others that it could load by.
    serializers = salt.loader.serializers(opts, loaded_base_name=base)
    states = salt.loader.states(opts, functions, utils, serializers, loaded_base_name=base)
    pack = {
        "__salt__": functions,
        "__utils__": utils,
        "__serializers__": serializers,
        "__states__": states,
        "__proxy__": proxy,
        **dict.fromkeys(("__ret__", "__runners__", "__resource__", "__resource_funcs__")),
    }
    raised: list[Exception] = []

    def watch(function: Callable[..., object], result: object) -> None:
        if isinstance(result, Exception) and function.__name__ in ("__virtual__", "__init__"):
            raised.append(result)

    loaders: dict[str, LazyLoader] = {}
    failures = {}
    try:
        for name in names:
            form, _, module = name.partition(".")
            if form not in loaders:
                loader = LazyLoader(
                    [os.path.join(opts["extension_modules"], form)],
                    opts,
                    tag=_TAGS.get(form, form),
                    pack=dict(pack),
                    extra_module_dirs=utils.module_dirs,
                    loaded_base_name=base,
                )
                loaders[form] = watched(loader, watch)
            raised.clear()
            if failure := _load(loaders[form], module, raised, opts.get("pillar")):
                failures[name] = failure
    finally:
        for name in [name for name in sys.modules.copy() if name.startswith(base)]:
            del sys.modules[name]
    return failures


def _load(
    loader: LazyLoader, module: str, raised: list[Exception], pillar: object
) -> NotLoaded | None:
    if module not in loader.file_mapping:
        return NotLoaded("it is disabled, or Salt is not set to load such a file")
    before, option = set(loader.loaded_modules), _WHITELISTS.get(loader.tag, "")
    try:
        if loader._load_module(module):
            names, allowed = set(loader.loaded_modules) - before, loader.opts.get(option)
            excluded = names and allowed and names.isdisjoint(allowed)
            return NotLoaded(f"{option} leaves it out") if excluded else None
        cause = raised[0] if raised else loader.missing_modules.get(module)
    except Exception as exc:  # Salt lets some errors through, such as any OSError.
        cause = exc
    if isinstance(cause, ImportError):
        # While it is being imported, a module has no pillar that it could quote.
        reason = masked(str(cause), pillar) if raised else str(cause)
        return NotLoaded(reason[:_MAX_REASON_LENGTH], by_data=bool(raised))
    if isinstance(cause, BaseException):
        return NotLoaded(describe(cause, pillar), broken=True, by_data=bool(raised))
    reason = masked(str(cause), pillar) if cause else "its __virtual__ declines"
    return NotLoaded(reason[:_MAX_REASON_LENGTH], by_data=True)

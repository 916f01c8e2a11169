"""Run a function in a child process that has one folder of synced code, and no other."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import salt._logging.impl
import salt.config
import salt.loader
from salt.loader.lazy import LazyLoader

from ._saltutil_core_child import can_fork, run_apart
from ._saltutil_core_data import Opts
from ._saltutil_core_deadline import Deadline
from ._saltutil_salt_imports import import_from_now_on, renew_imports
from ._saltutil_salt_overlay import copy_opts
from ._saltutil_salt_release import RELEASE

T = TypeVar("T")


class Tree:
    """The synced code in *folder*, which is the live code by default, and a way to run it.

    A function that is run here takes options and a proxy, and then its own arguments.
    """

    def __init__(
        self,
        opts: Opts,
        proxy: LazyLoader | None,
        deadline: Deadline,
        folder: str | None = None,
        activities: list[str] | None = None,
    ) -> None:
        self.opts = opts
        self.folder: str = folder or opts["extension_modules"]
        self.is_live = self.folder == opts["extension_modules"]
        # A proxy's connection goes along into a fork, but not into a fresh process.
        self.lacks_proxy = proxy is not None and not can_fork()
        # All that its child processes announce is added to this list.
        self._activities = [] if activities is None else activities
        self._proxy = proxy
        self._deadline = deadline

    def at(self, folder: str | None) -> Tree:
        """Return the code in another folder, or with None the live code."""
        return Tree(self.opts, self._proxy, self._deadline, folder, self._activities)

    def run(self, function: Callable[..., T], *arguments: object, waiting_for: str) -> T:
        """Call *function* in a child process that has this code and no other."""
        proxy = None if self.lacks_proxy else self._proxy
        task = (self.folder, function, self.opts, proxy, *arguments)
        self._activities.append(waiting_for)
        result: T = run_apart(self._deadline, _run_in, *task, activities=self._activities)
        # A grain may hold the path of a synced file, and this folder is about to vanish.
        if not self.is_live and _mentions(result, self.folder):
            result = _replaced(result, self.folder, self.opts["extension_modules"])
        return result

    def run_with_proxy(self, function: Callable[..., T], *arguments: object, waiting_for: str) -> T:
        """Like ``run``. But where a child would lack the proxy, run the live code in a thread."""
        if not self.lacks_proxy:
            return self.run(function, *arguments, waiting_for=waiting_for)
        renew_imports(self.opts)
        return self._deadline.run(lambda: function(self.opts, self._proxy, *arguments), waiting_for)


def _mentions(value: object, text: str) -> bool:
    """Search a child's result as a whole. A walk through a large pillar would take seconds."""
    return text.encode(errors="surrogatepass") in pickle.dumps(value)


def _replaced(value: Any, old: str, new: str) -> Any:
    """Replace *old* in every text of a child's result."""
    if isinstance(value, str):
        return value.replace(old, new)
    if isinstance(value, dict):
        return {key: _replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        rebuild = getattr(value, "_make", type(value))  # A NamedTuple has its own way.
        return rebuild(_replaced(item, old, new) for item in value)
    return value


def _run_in(folder: str, function: Callable[..., T], opts: Opts, *arguments: object) -> T:
    """Make this child process take its synced code from *folder*, and call *function*."""
    # A fresh process has no log filter yet, and its parent's does not know a new pillar's values.
    if opts.get("pillar_mask_output") and RELEASE >= (3008, 7):
        salt._logging.impl.setup_pillar_redacting_filter(opts)
    live = os.path.join(opts["extension_modules"], "")
    new = os.path.join(folder, "")
    import_from_now_on(opts, new)
    own = copy_opts(opts, extension_modules=folder)
    own["utils_dirs"] = [path.replace(live, new) for path in opts["utils_dirs"]]
    salt.config.insert_system_path(own, own["utils_dirs"])
    return function(own, *arguments)

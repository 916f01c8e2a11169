"""Compile the pillar for a job.

A job cannot take the daemon's new pillar: that would have to travel on the minion's event bus,
where every engine and ``state.event`` could read it. So the job asks the master itself.
"""

from __future__ import annotations

import importlib
import logging
import types
from collections.abc import Callable

import salt.pillar
import salt.utils.dictupdate
from salt.exceptions import CommandExecutionError, SaltException
from salt.utils.asynchronous import SyncWrapper

from ._saltutil_core_changes import PROCESS_GRAINS, differs
from ._saltutil_core_data import Compiled, Grains, Opts, Pillar, View
from ._saltutil_core_deadline import with_com
from ._saltutil_core_faults import Failure, pillar_fault
from ._saltutil_core_reading import GrainsPillarLoop
from ._saltutil_salt_master import source_name
from ._saltutil_salt_overlay import copy_opts
from ._saltutil_salt_release import RELEASE

log = logging.getLogger(__name__)


# Is announced before a compile that leaves other grains with the master than the minion has.
SENDING_NEW_GRAINS = "a compile from the new grains"


def grains_for_job(grains: Grains, opts: Opts) -> Grains:
    """Let the job keep the grains that describe its process.

    New ones would reach the master, and come back as a change in any pillar that echoes them.
    """
    held = opts.get("grains") or {}
    return {**grains, **{name: held[name] for name in PROCESS_GRAINS if name in held}}


def settle(
    opts: Opts,
    loop: GrainsPillarLoop,
    compile_from: Callable[[Grains], Compiled],
    allows_old_pillar_errors: bool,
) -> Compiled:
    """Compile until the grains agree with the first view's pillar. Raise unless all is whole."""
    compiled = compile_from(grains_for_job(loop.reading.grains, opts))
    while loop.needs_another_compile(compiled.pillars[0]):
        compiled = compile_from(grains_for_job(loop.reading.grains, opts))
    for pillar in compiled.pillars:
        if fault := pillar_fault(pillar, opts.get("pillar") or {}, allows_old_pillar_errors):
            raise Failure([fault])
    if loop.reading.fault:
        raise Failure([loop.reading.fault])
    return compiled._replace(grains=grains_for_job(loop.reading.grains, opts))


def compile_views(opts: Opts, grains: Grains, views: list[View], clean_cache: bool) -> Compiled:
    """Compile each view's pillar. Views with the same environments share one compile."""
    shared: dict[object, Pillar] = {}
    pillars = []
    last: Pillar = {}
    for view in views:
        own = copy_opts(opts, saltenv=view.saltenv, pillarenv=view.pillarenv)
        own["grains"] = {**grains, **view.roster_grains}
        environments = (view.saltenv, view.pillarenv)
        if environments not in shared:
            # Not with the override yet: a master that has no cached pillar would store it.
            last = _compile(own, clean_cache)
            shared[environments] = last
        pillar = _merged(own, shared[environments], view.override)
        if view.override and not pillar.get("_errors") and differs("pillar", view.held, pillar):
            # The difference may come of an external pillar, which reads the override. It is
            # safe to send now, because a master with a cache answers from that.
            last = _compile(own, clean_cache=False, override=view.override)
            pillar = _merged(own, last, view.override)
        pillars.append(pillar)
    return Compiled(grains, pillars, last)


def as_secret(opts: Opts, pillar: Pillar) -> Pillar:
    """Have 3008 guard a pillar that came from a child process, as it guards one from the master."""
    if (3008, 0) <= RELEASE < (3008, 7):
        # There it prints as asterisks.
        pillar = importlib.import_module("salt.utils.secret").hide(pillar)
    elif opts.get("pillar_mask_output") and RELEASE >= (3008, 7):
        # There it is kept out of the log.
        importlib.import_module("salt._logging.filters.pillar").register(pillar)
    return pillar


def _compile(opts: Opts, clean_cache: bool, override: Pillar | None = None) -> Pillar:
    # A masterless compile would merge the old pillar in, removed keys and all.
    own = copy_opts(opts, pillar={}).copy()  # type: ignore[attr-defined]

    async def compile_pillar() -> object:
        # Only the asynchronous client can ask the master to clear its pillar cache. It is made
        # on the running loop: in 3006.9 it would take up an earlier one, even if that is closed.
        with with_com():
            compiler = salt.pillar.get_async_pillar(
                own,
                opts["grains"],
                opts["id"],
                opts["saltenv"],
                pillar_override=override,
                pillarenv=opts["pillarenv"],
                clean_cache=clean_cache,
            )
            try:
                return await compiler.compile_pillar()
            finally:
                compiler.destroy()

    methods = {"compile_pillar": compile_pillar}
    client = SyncWrapper(types.SimpleNamespace, kwargs=methods, async_methods=[*methods])
    try:
        pillar: Pillar = client.compile_pillar()
    except SaltException as exc:
        raise CommandExecutionError(f"{source_name(opts)}: {exc}") from exc
    finally:
        client.close()
    return pillar


def _merged(opts: Opts, pillar: Pillar, override: Pillar | None) -> Pillar:
    """Merge a run's override in, as a state run does when it starts."""
    if not override:
        return pillar
    merged: Pillar = salt.utils.dictupdate.merge(
        pillar,
        override,
        strategy=opts.get("pillar_source_merging_strategy", "smart"),
        renderer=opts.get("renderer", "yaml"),
        merge_lists=opts.get("pillar_merge_lists", False),
    )
    return merged

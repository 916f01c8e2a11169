"""The preview: the grains and the pillar as they will be, fetched in a child process.

It is the one way in which a job gets new data. ``pending`` prints what the preview would change, a
sync judges a push by it, and a job that goes on after the call switches to it.

A job cannot take the daemon's new pillar instead. That would have to travel on the minion's event
bus, where every engine and ``state.event`` could read it.
"""

from __future__ import annotations

import importlib
import types
from collections.abc import Sequence
from typing import NamedTuple

import salt.pillar
import salt.utils
import salt.utils.dictupdate
from salt.exceptions import CommandExecutionError, SaltException
from salt.loader.lazy import LazyLoader
from salt.utils.asynchronous import SyncWrapper

from . import _saltutil_compat as compat
from . import _saltutil_expect as expect
from ._saltutil_child import announce, let_parent_begin, with_com
from ._saltutil_data import PROCESS_GRAINS, Grains, Opts, Pillar, differs
from ._saltutil_errors import Failure, Fault, pillar_fault, source_name
from ._saltutil_grains import READING_GRAINS, GrainsPillarLoop, Reading, read_grains
from ._saltutil_overlay import copy_opts
from ._saltutil_protocol import Request

# Is announced before a compile that leaves other grains with the master than the minion has.
SENDING_NEW_GRAINS = "a compile from the new grains"


class View(NamedTuple):
    """What it takes to compile the pillar of one part of a job, such as a state run."""

    saltenv: str | None
    pillarenv: str | None
    override: Pillar | None  # What the run was given as pillar=.
    held: Pillar | None  # With an override, the pillar that the run has now.
    roster_grains: Grains


class Compiled(NamedTuple):
    """The pillars that were compiled from one set of grains."""

    grains: Grains
    pillars: list[Pillar]  # One for each view.
    last: Pillar  # Before 3008.7 the master targets by this one, until it compiles again.
    branch: Pillar | None = None  # That of Question.branch.

    @property
    def judged_by(self) -> Pillar | None:
        """Return the pillar that the new code and the conditions of ``expect`` have to suit."""
        return self.branch if self.branch is not None else next(iter(self.pillars), None)


class Question(NamedTuple):
    request: Request  # The daemon is to be sent the same, so both go past the same caches.
    views: Sequence[View] = ()  # The pillars to compile. The grains go by the first one.
    matches: Sequence[str] = ()  # The compound matches to check.
    # The pillar of the one environment that a sync names. It is judged by, and never goes live.
    branch: View | None = None
    on_trial: bool = True  # The grains may never go live, so Salt's cache must not get them.
    # What an earlier preview has in hand. Its pillars hold for as long as the grains are the same.
    reading: Reading | None = None
    compiled: Compiled | None = None


class Preview(NamedTuple):
    faults: Sequence[Fault] = ()
    data: Compiled | None = None  # None if there is a fault.
    unmet: Sequence[str] = ()
    reading: Reading = Reading({})


def look_ahead(opts: Opts, proxy: LazyLoader | None, question: Question) -> Preview:
    """Read the grains, compile the pillars, and check the matches. ``Tree.run`` calls this."""

    def read(pillar: Pillar) -> Reading:
        announce(READING_GRAINS)
        force = question.request.get("force_refresh", False)
        return read_grains(opts, proxy, pillar, force, question.on_trial)

    loop = GrainsPillarLoop(read, opts.get("pillar") or {}, question.reading)
    data = Compiled({}, [], {})
    if question.views and not loop.reading.certain_fault:
        let_parent_begin()
        try:
            data = _settled(opts, question, loop)
        except CommandExecutionError as exc:
            return Preview(Failure.of(exc).faults, reading=loop.reading)
    if loop.reading.fault:
        return Preview([loop.reading.fault], reading=loop.reading)
    data = data._replace(grains=grains_for_job(loop.reading.grains, opts))
    unmet = expect.unmet_matches(with_data(opts, data), list(question.matches))
    return Preview([], data, unmet, loop.reading)


def with_data(opts: Opts, data: Compiled) -> Opts:
    """Return the options as they will be once *data* are live."""
    future = copy_opts(opts, grains=data.grains)
    if data.judged_by is not None:
        future["pillar"] = as_secret(opts, data.judged_by)
    return future


def grains_for_job(grains: Grains, opts: Opts) -> Grains:
    """Let the job keep the grains that describe its process.

    New ones would reach the master, and come back as a change in any pillar that echoes them.
    """
    held = opts.get("grains") or {}
    return {**grains, **{name: held[name] for name in PROCESS_GRAINS if name in held}}


def _settled(opts: Opts, question: Question, loop: GrainsPillarLoop) -> Compiled:
    """Compile until the grains agree with the first view's pillar. Raise if a pillar is broken."""
    data = _compile_from(grains_for_job(loop.reading.grains, opts), opts, question)
    while loop.needs_another_compile(data.pillars[0]):
        data = _compile_from(grains_for_job(loop.reading.grains, opts), opts, question)
    for pillar in [*data.pillars, data.branch or {}]:
        if fault := pillar_fault(pillar, opts.get("pillar") or {}, question.request["lenient"]):
            raise Failure([fault])
    return data


def _compile_from(grains: Grains, opts: Opts, question: Question) -> Compiled:
    earlier = question.compiled
    # A masterless pillar can also change with the synced code.
    is_remote = opts["file_client"] != "local"
    if earlier and is_remote and not differs("grains", earlier.grains, grains):
        return earlier
    if differs("grains", opts["grains"], grains):
        announce(SENDING_NEW_GRAINS)
    announce(f"this job's pillar from {source_name(opts)}, which is slow or down")
    # The branch comes first, because the master may target by the pillar that it compiles last.
    views = [question.branch, *question.views] if question.branch else list(question.views)
    data = compile_views(opts, grains, views, question.request["clean_cache"])
    if question.branch:
        return data._replace(branch=data.pillars[0], pillars=data.pillars[1:])
    return data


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
    if (3008, 0) <= compat.RELEASE < (3008, 7):
        # There it prints as asterisks.
        pillar = importlib.import_module("salt.utils.secret").hide(pillar)
    elif opts.get("pillar_mask_output") and compat.RELEASE >= (3008, 7):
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

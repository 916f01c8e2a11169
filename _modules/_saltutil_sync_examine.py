"""The part of a judgement that runs in the child process, which has only the new code.

It reads the grains, compiles the pillar, reads the top file and loads the modules, as far as the
question asks. ``sync_candidate`` decides what comes of that.
"""

from __future__ import annotations

import salt.fileclient
from salt.exceptions import CommandExecutionError, SaltException
from salt.loader.lazy import LazyLoader

from ._saltutil_core_changes import differs
from ._saltutil_core_child import announce
from ._saltutil_core_data import Compiled, Grains, Opts, Pillar
from ._saltutil_core_faults import Failure
from ._saltutil_core_reading import GrainsPillarLoop, Reading
from ._saltutil_salt_grains import READING_GRAINS, read_grains
from ._saltutil_salt_master import source_name
from ._saltutil_salt_matchers import unmet_matches
from ._saltutil_salt_overlay import copy_opts
from ._saltutil_salt_pillar import (
    SENDING_NEW_GRAINS,
    as_secret,
    compile_views,
    grains_for_job,
    settle,
)
from ._saltutil_salt_top import read_top, rereading
from ._saltutil_salt_trial import Module, Trial, try_loading
from ._saltutil_sync_verdict import Question, Verdict


def examine(
    opts: Opts,
    proxy: LazyLoader | None,
    question: Question,
    modules: list[Module],
    reading: Reading | None,
) -> Verdict:
    """Take the steps that *question* has. The *reading* of step 1 may be in hand."""

    def read(pillar: Pillar) -> Reading:
        if question.grains is not None:
            return Reading(question.grains)
        announce(READING_GRAINS)
        return read_grains(opts, proxy, pillar, question.force_grains, on_trial=True)

    def compile_from(grains: Grains) -> Compiled:
        return _compile(opts, question, grains)

    loop = GrainsPillarLoop(read, opts.get("pillar") or {}, reading)
    data = Compiled(grains_for_job(loop.reading.grains, opts), [], {})
    if question.views and not loop.reading.certain_fault:
        try:
            data = settle(opts, loop, compile_from, question.allows_old_pillar_errors)
        except Failure as exc:
            return Verdict(faults=exc.faults, reading=loop.reading)
    reading = loop.reading
    future = _with_data(opts, data)
    if reading.fault:  # The modules are tried even so, to name all that is wrong in one round.
        return Verdict(
            [reading.fault],
            trials=_load(future, proxy, modules, reading),
            reading=reading,
        )

    has_new_data = _is_news(data, opts)
    environments = None
    if question.environments is not None and (question.top_may_be_stale or has_new_data):
        environments = _environments(future)
    if environments not in (None, question.environments):
        return Verdict(data=data, environments=environments)
    # Only a move or a doubt leads to another candidate, which could do without its own compile.
    if not question.returns_pillar and not question.top_may_be_stale:
        data = Compiled(data.grains, [], {})
    return Verdict(
        data=data,
        has_new_data=has_new_data,
        environments=environments,
        trials=_load(future, proxy, modules, reading),
        unmet=unmet_matches(future, list(question.matches)),
        reading=reading,
    )


def _is_news(data: Compiled, opts: Opts) -> bool:
    """Tell whether the grains, or the pillar that is judged by, differ from those in *opts*."""
    if differs("grains", opts.get("grains"), data.grains):
        return True
    return any(differs("pillar", opts.get("pillar"), pillar) for pillar in data.pillars[:1])


def _compile(opts: Opts, question: Question, grains: Grains) -> Compiled:
    earlier = question.compiled
    # A masterless pillar can also change with the synced code.
    remote = opts["file_client"] != "local"
    if earlier and remote and not differs("grains", earlier.grains, grains):
        return earlier
    if differs("grains", opts["grains"], grains):
        announce(SENDING_NEW_GRAINS)
    announce(f"this job's pillar from {source_name(opts)}, which is slow or down")
    return compile_views(opts, grains, list(question.views), question.clean_cache)


def _with_data(opts: Opts, data: Compiled) -> Opts:
    future = copy_opts(opts, grains=data.grains)
    if data.pillars:
        future["pillar"] = as_secret(opts, data.pillars[0])
    return future


def _environments(opts: Opts) -> list[str] | None:
    """Return what the top file chooses, or None if the pillar is too broken to go by."""
    # With an empty pillar, Salt would compile another. A daemon's always has this key.
    pillar = opts.get("pillar") or {"schedule": {}}
    if pillar.get("_errors"):
        return None
    announce(f"the top file from {source_name(opts)}, which is slow or down")
    try:
        with salt.fileclient.get_file_client(opts) as client, rereading():
            top = read_top(opts, pillar, client)
    except SaltException as exc:
        raise CommandExecutionError(f"{source_name(opts)}: {exc}") from exc
    if top.fault:
        raise CommandExecutionError(top.fault)
    return top.environments


def _load(
    opts: Opts, proxy: LazyLoader | None, modules: list[Module], reading: Reading
) -> dict[str, Trial]:
    """Try *modules*. One of the grains has not passed if one of its functions has raised."""
    trials = try_loading(opts, proxy, modules, reading.reads_pillar)
    reads = ("pillar",) if reading.reads_pillar else ()
    for each in reading.harmless:
        name = f"grains.{each.module}"
        if each.in_a_grain and name in trials:
            trials[name] = Trial(each.message, raises=True, reads=reads, in_a_grain=True)
    return trials

"""Step 2 of a waiting call: decide what has to be found out before anything changes, and ask.

A trial costs a child process, and often a pillar compile on the master. So a call that changes no
file usually leaves the judgement to the daemon, whose own refresh keeps the last good data.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, NamedTuple

from . import _saltutil_core_expect as expect
from ._saltutil_core_data import Compiled, View
from ._saltutil_core_faults import Fault
from ._saltutil_core_protocol import Request
from ._saltutil_job_plan import CallPlan
from ._saltutil_job_refresh import Job, compiles, reads_grains
from ._saltutil_sync_candidate import Candidate
from ._saltutil_sync_verdict import Question, Verdict

if TYPE_CHECKING:
    from .saltutil import Invocation

log = logging.getLogger(__name__)


class SaltenvsChanged(Exception):
    """By the new grains or pillar, the top file chooses other environments than the plan has."""


class SaltenvChanges:
    """The environments that the top file has chosen by new data."""

    def __init__(self) -> None:
        self.data: Compiled | None = None  # What has led to the latest move.
        self._chosen: list[list[str]] = []

    @property
    def latest(self) -> list[str] | None:
        return self._chosen[-1] if self._chosen else None

    def begin_again(self) -> None:
        """Stay where the last attempt has ended, but forget its data and its way there."""
        del self._chosen[:-1]
        self.data = None

    def follow(self, plan: CallPlan, verdict: Verdict) -> Verdict:
        """Return the verdict, or raise ``SaltenvsChanged`` if *plan* has to be made again."""
        if plan.top is None or verdict.environments is None:
            return verdict
        # A plan that was in doubt deletes nothing, so it is made again even for the same choice.
        if verdict.environments == plan.top.environments and not plan.doubt:
            return verdict
        if verdict.environments in self._chosen:
            chosen = " and ".join(",".join(each) for each in self._chosen)
            return Verdict([Fault(f"the top file does not settle: it chooses {chosen} in turn")])
        self._chosen.append(verdict.environments)
        self.data = verdict.data
        raise SaltenvsChanged


class Attempt(NamedTuple):
    """One way through the steps, as it stands after the first."""

    plan: CallPlan
    request: Request
    candidate: Candidate
    is_repeat: bool
    has_nobody_to_refresh: bool  # There is neither a daemon nor a rest of the job to be refreshed.
    grains_unreadable: bool  # The new code's grains need a proxy's connection, which a trial lacks.


def judge(call: Invocation, job: Job, attempt: Attempt, changes: SaltenvChanges) -> Verdict:
    """Judge the candidate if there is anything to find out. Raise if the plan is outdated."""
    question = _question_for(call, job, attempt, changes)
    if question is None:
        return Verdict()
    if attempt.grains_unreadable:
        log.warning(
            "This proxy's connection cannot go into another process. So only the imports of "
            "the new modules are judged before they are installed."
        )
    verdict = attempt.candidate.judge(question)
    if verdict.faults and not verdict.data and not attempt.candidate.tree.is_live:
        verdict = _top_by_live_code(job, question, verdict)
    attempt.plan.sync.workspace.check()
    return changes.follow(attempt.plan, verdict)


def _question_for(
    call: Invocation, job: Job, attempt: Attempt, changes: SaltenvChanges
) -> Question | None:
    """Say what the job has to find out before anything changes. None leaves it to the daemon."""
    plan, request, candidate, is_repeat, has_nobody_to_refresh, grains_unreadable = attempt
    settings = call.settings
    if plan.faults and not plan.suspects_top_file:
        return None
    names = expect.synced_names(settings.expect)
    question = Question(plan.sync.forms, names, force_grains=request["force_refresh"])
    if grains_unreadable:
        return question

    matches = expect.matches(settings.expect)
    if not settings.dry_run:
        matches = expect.about_data(matches) if reads_grains(request) else []
    top_may_be_stale = plan.suspects_top_file or changes.latest is not None
    must_compile = bool(
        settings.dry_run or plan.sync.changed_modules or matches or top_may_be_stale
    )
    top_depends_on = plan.top.depends_on if plan.top and reads_grains(request) else frozenset()
    # The top file has chosen by the data that this call is about to replace.
    must_compile |= "pillar" in top_depends_on and compiles(request)
    if reads_grains(request):
        # These two have the data anyway, so the top file can be read by it.
        must_compile |= call.syncs and (is_repeat or job.continues)
        # Without a daemon, salt-call has only the pillar that it compiled as it started.
        must_compile |= has_nobody_to_refresh and (is_repeat or "_errors" in call.pillar)
    # Without a daemon, nobody else would see whether the grains that were asked for are whole.
    must_read = (has_nobody_to_refresh and request["force_refresh"]) or "grains" in top_depends_on
    has_modules = names or candidate.baseline.pushed or candidate.untried(plan.sync.forms)
    if not (must_compile or must_read or has_modules):
        return None
    return question._replace(
        matches=matches,
        views=_views(job, settings.dry_run) if compiles(request) else (),
        clean_cache=request["clean_cache"],
        allows_old_pillar_errors=settings.waits_by_option,
        must_compile=must_compile,
        compiled=changes.data,
        environments=plan.top.environments if plan.top else None,
        top_may_be_stale=top_may_be_stale,
        # Without a daemon, it is the job that checks expect at the end.
        returns_pillar=settings.dry_run or job.continues or has_nobody_to_refresh,
        compiles_for_new_grains="grains" in top_depends_on,
    )


def _views(job: Job, dry_run: bool) -> list[View]:
    """Choose the pillars to compile: the job's, and last the daemon's if that is needed."""
    daemons = job.caller.outside.view()
    if dry_run and not job.has_own_pillar:
        return [daemons]
    if dry_run or job.has_own_pillarenv or not job.continues:
        return [*job.views(), daemons]
    return job.views()


def _top_by_live_code(job: Job, question: Question, refused: Verdict) -> Verdict:
    """See whether the new pillar takes the minion away from the code that was *refused*.

    The old pillar has chosen a branch whose code is broken, so the trial stops before it reads the
    top file by the new one. Without this, no change of pillar could get the minion off that branch.
    """
    in_a_branch = question.environments not in (None, ["base"])
    pillar_is_broken = any(fault.kind == "pillar" for fault in refused.faults)
    if not in_a_branch or not question.views or pillar_is_broken:
        return refused
    about_data = question._replace(forms=(), names=())
    live = Candidate(job.tree()).judge(about_data)
    if live.environments in (None, question.environments):
        return refused
    return live

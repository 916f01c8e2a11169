"""With ``saltutil.keep_last_good: True``, judge the push in a sync that does not wait.

The master goes on serving a push that a rollout has refused, and the next highstate would install
it. So that sync asks the same question as a waiting one, and fails if the push is refused.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import _saltutil_core_protocol as protocol
from . import _saltutil_salt_contract as contract
from ._saltutil_core_data import View
from ._saltutil_core_deadline import Deadline, Timeout
from ._saltutil_core_faults import Failure, Fault
from ._saltutil_job_plan import CallPlan
from ._saltutil_job_refresh import Job
from ._saltutil_sync_candidate import Candidate
from ._saltutil_sync_refusal import note_refusal
from ._saltutil_sync_verdict import Question, Verdict

if TYPE_CHECKING:
    from .saltutil import Invocation

_WAY_OUT = (
    "So nothing was installed, because of saltutil.keep_last_good",
    "Fix what is named, or force the push in with 'saltutil.sync_all wait=False'",
)


def refuse_a_bad_push(call: Invocation, job: Job, plan: CallPlan) -> None:
    """Raise if *plan* must not be installed, and note that."""
    if not plan.is_guarded or not (plan.sync.changed_modules or plan.sync.errors):
        return
    contract.require(contract.TRIAL)
    # However long the sync itself has taken, the judgement gets the whole of the time limit.
    job.deadline = Deadline(call.settings.timeout)
    verdict = _judge(call, job, plan)
    plan.sync.workspace.check()
    # The master targets by the grains of the trial. That is right only if those are about to be
    # live, as they are after a highstate's sync or a refresh.
    if verdict.faults or not (job.caller.choice or plan.events):
        job.try_to_resend_grains()
    if verdict.faults:
        cause = Failure(verdict.faults).public
        note_refusal(call.opts, plan.sync, cause)
        raise Failure([Fault(cause)], _WAY_OUT)


def _judge(call: Invocation, job: Job, plan: CallPlan) -> Verdict:
    if plan.sync.errors:  # With a file missing from it, this would be half a push.
        return Verdict([Fault(error) for error in plan.sync.errors])
    refreshes_pillar = protocol.PILLAR in plan.events
    views: list[View] = []
    if job.caller.choice:
        # A highstate has just compiled its pillar, and does so again only for new grains.
        views = job.views()[:1]
    elif refreshes_pillar and not call.settings.on_loop:  # The daemon's loop cannot wait for one.
        views = [job.caller.outside.view()]
    question = Question(
        plan.sync.forms,
        force_grains=True,
        views=views,
        clean_cache=True,
        allows_old_pillar_errors=True,
        must_compile=refreshes_pillar,
        compiles_for_new_grains=True,
        returns_pillar=False,
    )
    tree = job.tree(plan.sync.build_tree())
    try:
        return Candidate(tree, plan.baseline(tree.folder)).judge(question)
    except Timeout as exc:
        return Verdict([Fault(f"{exc}; the option saltutil.timeout sets that limit")])

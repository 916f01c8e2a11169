"""With ``saltutil.keep_last_good: True``, judge the push in a sync that does not wait.

The master goes on serving a push that a rollout has refused, and the next highstate would install
it. So that sync asks the same question as a waiting one. But it does not fail: it installs nothing,
and its run goes on with the last good code.
"""

from __future__ import annotations

import hashlib
import os
import sys
from typing import TYPE_CHECKING

from . import _saltutil_core_protocol as protocol
from . import _saltutil_salt_contract as contract
from ._saltutil_core_data import Opts, View
from ._saltutil_core_deadline import Deadline, Timeout
from ._saltutil_core_faults import Failure, Fault
from ._saltutil_core_files import file_hash
from ._saltutil_job_plan import CallPlan
from ._saltutil_job_refresh import Job
from ._saltutil_sync_candidate import Candidate
from ._saltutil_sync_engine import Sync
from ._saltutil_sync_refusal import earlier_cause, note_refusal
from ._saltutil_sync_verdict import Question, Verdict

if TYPE_CHECKING:
    from .saltutil import Invocation


def reason_to_refuse(call: Invocation, job: Job, plan: CallPlan) -> str | None:
    """Say why *plan* must not be installed, if there is a reason, and note that."""
    if not plan.is_guarded or not plan.sync.changed_modules:
        return None
    contract.require(contract.TRIAL)
    key = _key(call.opts, plan.sync)
    if cause := earlier_cause(call.opts, key):
        return cause

    # However long the sync itself has taken, the judgement gets the whole of the time limit.
    job.deadline = Deadline(call.settings.timeout)
    verdict = _judge(call, job, plan)
    plan.sync.workspace.check()
    # The master targets by the grains of the trial. That is right only if those are about to be
    # live, as they are after a highstate's sync or a refresh.
    if verdict.faults or not (job.caller.choice or plan.events):
        job.try_to_resend_grains()
    if not verdict.faults:
        return None
    cause = Failure(verdict.faults).public
    note_refusal(call.opts, plan.sync, cause, key if verdict.is_certain else None)
    return cause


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


def _key(opts: Opts, sync: Sync) -> str:
    """Return a text that changes with the push, the live code, and the installed libraries.

    A push may need a library that its own states install. The next run has to notice that.
    """
    writes = {path: file_hash(staged, "sha256") for path, staged in sync.writes.items()}
    folders = [each for each in sys.path if not each.startswith(opts["extension_modules"])]
    libraries = {each: os.path.getmtime(each) for each in folders if os.path.isdir(each)}
    parts = sorted(writes.items()), sync.removals, sync.workspace.stamp, sorted(libraries.items())
    return hashlib.sha256(ascii(parts).encode()).hexdigest()

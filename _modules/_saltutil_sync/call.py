"""A sync on a minion: the steps of a refresh (``_saltutil_call.py``), with the push in between.

1. Plan.     Run the stock function with our sync in place of Salt's: ``push.py``. No file changes.
2. Judge.    Try the new code with the new grains and pillar, apart from the daemon and the job:
             ``judge.py``. A dry run ends here, and so does a push that is refused.
3. Install.  Rename the changed files in, and delete the retired ones.
4. Refresh.  As any refresh does. If the daemon keeps what it had, the old files are put back.

A sync that does not wait takes steps 1 and 3, and fires Salt's events. With the option
``saltutil.keep_last_good`` it is *guarded*: it takes step 2 as well, and fails like any other.

A refresh comes here too if its ``expect`` names a module. It has no push, but needs the trial.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from salt.exceptions import CommandExecutionError

from .. import _saltutil_compat as compat
from .. import _saltutil_expect as expect
from .. import _saltutil_protocol as protocol
from .._saltutil_call import Call, Plan
from .._saltutil_child import Timeout, Tree
from .._saltutil_errors import Failure, Fault
from .._saltutil_preview import Compiled, Question, View
from .._saltutil_protocol import Request
from .._saltutil_report import joined
from .._saltutil_wait import Refused
from .engine import environments
from .judge import Judge, Verdict
from .push import Push
from .record import note_refusal
from .restart import connection_module, needing_restart
from .workspace import Overtaken

if TYPE_CHECKING:
    from ..saltutil import Invocation


log = logging.getLogger(__name__)

# How often a call that does not wait plans its sync. Each time, another sync has got through.
_MAX_PLANS = 5
_WAY_PAST_THE_GUARD = (
    "So nothing was installed, because of saltutil.keep_last_good",
    "Fix what is named, or force the push in with 'saltutil.sync_all wait=False'",
)


def run(invocation: Invocation) -> object:
    with SyncCall(invocation) as call:
        return call.run()


class _Moved(Exception):
    """By the new grains or pillar, the top file chooses other environments than the plan has."""


class SyncCall(Call):
    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        self._names = expect.synced_names(self.settings.expect)
        self._moves: list[list[str]] = []  # The environments that new data have led to.
        self._compiled: Compiled | None = None  # The data that have led to the last of them.
        self._newly_not_loaded: set[str] = set()
        self._lacks_record = False
        self._branch = self._view_of_the_branch()
        if self._branch:  # Its pillar never goes live, so only the preview can check these.
            about_data = expect.about_data(self.live_matches)
            self.live_matches = [each for each in self.live_matches if each not in about_data]

    def _view_of_the_branch(self) -> View | None:
        """Describe the pillar that ``state.apply`` of the one named environment will get.

        None if that is the job's or the daemon's own. The option ``pillarenv_from_saltenv`` may be
        set on the master, where no minion sees it. So any other environment may have its own.
        """
        named = environments(self.settings.saltenv) if self.settings.saltenv else []
        if len(named) != 1 or self.settings.refresh is False or self.opts.get("lock_saltenv"):
            return None
        own = self.job.outside.view()
        follows = self.opts.get("pillarenv_from_saltenv")
        branch = own._replace(saltenv=named[0], pillarenv=named[0] if follows else own.pillarenv)
        in_that_run = any(view.saltenv == branch.saltenv for view in self.job.views()[:1])
        return None if branch == own or in_that_run else branch

    def question(self, request: Request) -> Question:
        question = super().question(request)
        # For a function that leaves the pillar out, only expect is a reason to compile any.
        if self._branch and question.matches and not question.views:
            question = question._replace(views=[self.job.outside.view()])
        return question._replace(branch=self._branch)

    def needs(self) -> Iterator[compat.Capability]:
        yield from super().needs()
        if self.invocation.syncs:
            yield compat.SYNC
        if self.settings.wait or self.settings.is_guarded:
            yield compat.TRIAL

    def fail(self, failure: Failure) -> object:
        if self.job.choice is None:  # It is not a highstate's own sync.
            return super().fail(failure)
        # End the highstate as an SLS that does not render would. An exception would not do: in a
        # job of several functions, Salt gives that no return code.
        self.job.choice.highstate.render_highstate = lambda *args, **kwargs: ({}, [failure.public])
        return {"grains": []}  # The highstate looks this up before it renders.

    # The waiting sync.

    def attempt(self, is_repeat: bool) -> list[str]:
        # Stay where the last attempt has ended, but forget its data and its way there.
        del self._moves[:-1]
        self._compiled = None
        while True:
            try:
                with Push(self, self._moves[-1] if self._moves else None) as push:
                    push.make_plan(is_repeat)
                    return self._take(push, is_repeat)
            except _Moved:
                log.debug("The top file now chooses %s. Planning again", self._moves[-1])
            except Overtaken:  # The verdict was about files that another sync has since changed.
                if not self.deadline.left:
                    raise self.deadline.expired("another sync on this minion") from None

    def _take(self, push: Push, is_repeat: bool) -> list[str]:
        """Take a planned push through steps 2 to 4. Return the conditions that are unmet."""
        self.report.has_installed |= push.has_copied
        request = self.waiting_request(push.plan, is_repeat)
        judge = push.judge()
        verdict = self._verdict(push, judge, request, is_repeat)
        faults = [*push.faults, *verdict.faults]
        if faults and (self.keeps_last_good or self.settings.dry_run):
            raise self._refusal(push, faults)
        needs_restart = self._needing_restart(push, judge.tree)
        never_live = [name for name in needs_restart if name in self._names]
        if self.settings.dry_run:
            self._report_code(push, verdict, needs_restart)
            self.report.synced = [*push.sync.synced, *push.sync.changed_modules]
            unmet = [f"{name} (the minion needs a restart)" for name in never_live]
            self.predict(verdict.data, [*verdict.unmet, *unmet], judge.tree)
            return []
        # What Salt's own sync has copied is in place, and has to go live.
        holds_back = self.keeps_last_good and not push.has_copied and not self._is_blind(judge)
        if verdict.unmet and holds_back:
            return list(verdict.unmet)

        if request["steps"]:
            self.hooked_daemon()  # Now, because the install may replace the files of the hook.
        installed_at = time.monotonic()
        install_faults = push.install(whole_or_not_at_all=self.keeps_last_good)
        if install_faults and push.is_undone:
            raise self._refusal(push, install_faults)
        faults += install_faults
        judge.warn_of(verdict)
        judge.remember(verdict, push.sync)
        try:
            # Without the proxy's connection, the trial has not read the grains by the new code.
            self.go_live(request, None if self.tree.lacks_proxy else verdict.data, holds_back)
        except Refused as refused:
            faults += refused.faults
            if refused.unchanged and self.keeps_last_good:
                self._take_back(push, installed_at, faults)
            if unmet := self.own_conditions_in(refused):
                return unmet
            raise self._refusal(push, faults) if push.is_undone else Failure(faults) from refused
        finally:
            if not push.is_undone:
                self._report_install(push, verdict, needs_restart)

        # Only after the install, or the restart would bring the old code back.
        for name in never_live:
            faults.append(Fault(f"Salt loads {name} only as it starts: the minion needs a restart"))
        if faults:
            raise Failure(faults)
        missing = [each for each in verdict.unmet if each not in self.live_matches]
        unmet = [*missing, *self.unmet_matches()]
        if not unmet:
            push.note_success(verdict.working)
        return unmet

    def _verdict(self, push: Push, judge: Judge, request: Request, is_repeat: bool) -> Verdict:
        """Judge the push, if there is anything to find out. Raise if the plan is outdated.

        A trial costs a child process, and often a compile on the master. So a sync that changes no
        file leaves as much as it can to the daemon, whose own refresh keeps the last good data.
        """
        if push.faults and not push.suspects_top_file:
            return Verdict()
        if self._is_blind(judge):
            log.warning(
                "This proxy's connection cannot go into another process. So only the imports of "
                "the new modules are judged before they are installed."
            )
            return judge.verdict(Question(request), self._names)

        reads_grains = protocol.reads_grains(request)
        top_reads = push.top.depends_on if push.top and reads_grains else frozenset()
        reasons_to_compile = [
            self.must_look_first(request),
            push.sync.changed_modules,
            self._branch and protocol.compiles(request),  # The daemon never sees that pillar.
            # A repeat and a job that goes on need the data anyway.
            reads_grains and (is_repeat or self.job.continues),
            # The top file has chosen by data that are broken, or about to be replaced.
            push.suspects_top_file or self._moves,
            "pillar" in top_reads and protocol.compiles(request),
        ]
        must_compile = any(reasons_to_compile)
        if not (must_compile or "grains" in top_reads or judge.has_modules_to_try(self._names)):
            return Verdict()
        question = self.question(request)._replace(compiled=self._compiled)
        verdict = judge.verdict(question, self._names, push.top, must_compile)
        push.sync.workspace.check()
        return self._follow_top_file(push, verdict)

    def _is_blind(self, judge: Judge) -> bool:
        """Tell whether the new code's grains need a proxy's connection, which its trial lacks."""
        return self.tree.lacks_proxy and not judge.tree.is_live and not self.settings.dry_run

    def _follow_top_file(self, push: Push, verdict: Verdict) -> Verdict:
        """Return the verdict, or raise ``_Moved`` if the push has to be planned again."""
        if push.top is None or verdict.environments is None:
            return verdict
        # A plan that was in doubt deletes nothing, so it is made again even for the same choice.
        if verdict.environments == push.top.environments and not push.doubt:
            return verdict
        if verdict.environments in self._moves:
            chosen = " and ".join(",".join(each) for each in self._moves)
            return Verdict([Fault(f"the top file does not settle: it chooses {chosen} in turn")])
        self._moves.append(verdict.environments)
        self._compiled = verdict.data
        raise _Moved

    def _refusal(self, push: Push, faults: Sequence[Fault]) -> Failure:
        """Give the cause, and then the ways out that apply."""
        if not push.sync.changed_modules or not self.keeps_last_good:
            return Failure(faults)
        if push.is_guarded and not self.settings.dry_run:
            note_refusal(self.opts, push.sync, Failure(faults).public)
        sequel = ["So nothing was installed"]
        kinds = {fault.kind for fault in faults}
        if "file" in kinds:
            sequel.append("Fix each file that is named, or leave it out with extmod_blacklist")
        if "file" in kinds and len(push.sync.forms) == 1:
            sequel.append("If the push changes other module types too, use sync_all")
        # A plain sync would fail too on any other cause. And a rollout has no plain form.
        if kinds <= {"file", "pillar"} and self.settings.served is None:
            sequel.append("To install it regardless, use wait=False")
        return Failure(faults, sequel)

    def _take_back(self, push: Push, installed_at: float, faults: list[Fault]) -> None:
        """Put the old files back, because the daemon has refused the new ones for *faults*."""
        push.undo()
        if not (push.is_undone and push.sync.changed_modules and self.daemon):
            return
        # To read its grains, the daemon has imported some of the new code.
        request = Request(steps=[protocol.MODULES], same_grains=True, installed_at=installed_at)
        try:
            self.daemon.refresh(request, self.job.origin)
        except CommandExecutionError as exc:
            sequel = ["The old files are back", f"But as the daemon was to reload them: {exc}"]
            raise Failure(faults, sequel) from exc

    # Its result.

    def _needing_restart(self, push: Push, tree: Tree) -> list[str]:
        is_reported = self.invocation.syncs and (self.settings.details or self.settings.dry_run)
        if not (is_reported or self._names) or (not self.job.in_daemon and self.daemon is None):
            return []
        changed = [*push.sync.writes, *push.sync.removals]
        connection = connection_module(tree.proxy, self.opts) if tree.proxy is not None else None
        return needing_restart(self.opts, tree.folder, changed, connection)

    def _report_install(self, push: Push, verdict: Verdict, needs_restart: list[str]) -> None:
        self.report.add_result(push.plan.result)
        self.report.has_installed |= bool(push.sync.changed_modules)
        self.report.synced += push.sync.synced
        self.report.removed += push.sync.removed
        self._report_code(push, verdict, needs_restart)

    def _report_code(self, push: Push, verdict: Verdict, needs_restart: list[str]) -> None:
        not_loaded = verdict.not_loaded(push.sync.forms)
        self._newly_not_loaded.update(verdict.newly_not_loaded)
        self._lacks_record |= push.lacks_record
        is_news = not self.settings.dry_run or verdict.newly_not_loaded or verdict.broken
        about: dict[str, object] = {
            "not_loaded": not_loaded if is_news else None,
            "newly_not_loaded": sorted(self._newly_not_loaded.intersection(not_loaded)),
            # One that does not load is not in use, and no restart would change that.
            "needs_restart": [name for name in needs_restart if name not in not_loaded],
        }
        self.report.about_code = {key: value for key, value in about.items() if value}
        if self.settings.served is not None:
            self.report.about_code.update(self._for_the_rollout(push, verdict))

    def _for_the_rollout(self, push: Push, verdict: Verdict) -> dict[str, object]:
        answer: dict[str, object] = {"broken": verdict.broken}
        if self._lacks_record:
            answer["has_record"] = False
        # At this limit, the minion cannot say whether a job still runs: find_job queues behind it.
        if self.opts.get("process_count_max", 0) > 0:
            answer["queues_jobs"] = True
        # The runner compares the digests with its own, and checks a commit by the environments.
        if push.digests:
            view = self._branch or self.job.outside.view()
            used = {"saltenv": view.saltenv, "pillarenv": view.pillarenv}
            answer["code"] = {"digests": push.digests, **used}
        return answer

    # The sync that does not wait.

    def work_without_waiting(self) -> Plan:
        # A file that another sync has installed first is still new to this job, and a highstate
        # reloads its grains only if its sync reports some. So the results of all plans count.
        result = None
        for _ in range(_MAX_PLANS):
            with Push(self) as push:
                try:
                    push.make_plan()
                    result = joined(result, push.plan.result)
                    planned = set(push.sync.synced)
                    self._guard(push)
                    faults = push.install(whole_or_not_at_all=push.is_guarded)
                except Overtaken:
                    log.debug("Another sync came first. Planning again")
                    continue
                if faults and push.is_guarded:
                    raise Failure(faults, _WAY_PAST_THE_GUARD if push.is_undone else ())
                push.note_success()
            trouble = Failure(push.faults).public or None
            if trouble:
                log.error("saltutil.%s deleted nothing: %s", self.invocation.name, trouble)
            undelivered = planned.difference(push.sync.synced)
            return Plan(_without(result, undelivered), push.plan.events, trouble)
        # Unless the minion is guarded, saltutil.py goes on with stock's sync, which never yields.
        raise RuntimeError("other syncs on this minion kept changing its modules")

    def _guard(self, push: Push) -> None:
        """Raise if this minion is guarded, and the push is one that a waiting sync would refuse."""
        sync = push.sync
        if not push.is_guarded or not (sync.changed_modules or sync.errors):
            return
        # Without one of its files it would be half a push, and without the top file another's.
        causes = [push.top.fault if push.top else None, *sync.errors]
        faults = [Fault(cause) for cause in causes if cause] or self._guards_faults(push)
        # The master targets by the grains of the trial. That is right only if those are about to be
        # live, as they are after a highstate's sync or a refresh.
        if faults or not (self.job.is_highstates_sync or push.plan.events):
            self.try_to_resend_grains()
        if faults:
            cause = Failure(faults).public
            note_refusal(self.opts, sync, cause)
            raise Failure([Fault(cause)], _WAY_PAST_THE_GUARD)

    def _guards_faults(self, push: Push) -> list[Fault]:
        refreshes_pillar = protocol.PILLAR in push.plan.events
        views: list[View] = []
        if self.job.is_highstates_sync:
            # A highstate has just compiled its pillar, and does so again only for new grains.
            views = self.job.views()[:1]
        elif refreshes_pillar and not self.settings.on_loop:  # The daemon's loop cannot wait.
            views = [self.job.outside.view()]
        question = Question(Request(force_refresh=True, clean_cache=True, lenient=True), views)
        judge = push.judge()
        self.deadline.restart()  # However long the sync has taken, the trial gets the whole limit.
        try:
            verdict = judge.verdict(question, must_compile=refreshes_pillar)
        except Timeout as exc:
            return [Fault(f"{exc}; the option saltutil.timeout sets that limit")]
        push.sync.workspace.check()
        if not verdict.faults:
            judge.warn_of(verdict)
        return list(verdict.faults)


def _without(result: object, names: Collection[str]) -> object:
    """Take the modules that did not arrive after all out of a stock function's result."""
    if isinstance(result, list):
        return [name for name in result if name not in names]
    if isinstance(result, dict):
        return {key: _without(value, names) for key, value in result.items()}
    return result

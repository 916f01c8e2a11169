"""A waiting call, from top to bottom.

1. Plan.     Run the stock function, to learn which files would change and what it would refresh.
2. Judge.    Try the new code with the new grains and pillar, apart from the daemon and the job.
             A dry run stops here, and so does a call that is refused.
3. Install.  Rename the changed files in, and delete the retired ones.
4. Refresh.  First the daemon, which ``job_wait`` waits for, and then the job if it continues. If
             the daemon keeps what it had, the old files are put back.
5. Check.    While a condition of ``expect`` is unmet, pause and begin again.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from salt.exceptions import CommandExecutionError, SaltInvocationError

from . import _saltutil_core_expect as expect
from . import _saltutil_core_protocol as protocol
from . import _saltutil_salt_contract as contract
from ._saltutil_core_changes import snapshot
from ._saltutil_core_data import Snapshot, plain
from ._saltutil_core_deadline import Timeout
from ._saltutil_core_faults import Failure, Fault
from ._saltutil_core_protocol import Request
from ._saltutil_job_judge import Attempt, SaltenvChanges, SaltenvsChanged, judge
from ._saltutil_job_masters import Refused
from ._saltutil_job_plan import CallPlan
from ._saltutil_job_refresh import Job, compiles, reads_grains
from ._saltutil_job_report import CallReport
from ._saltutil_job_wait import Daemon, find_daemon
from ._saltutil_salt_grains import SOURCES
from ._saltutil_salt_master import source_name
from ._saltutil_salt_matchers import unmet_matches, why_hopeless
from ._saltutil_sync_candidate import Candidate
from ._saltutil_sync_install import Overtaken
from ._saltutil_sync_refusal import note_refusal
from ._saltutil_sync_restart import needing_restart
from ._saltutil_sync_verdict import Verdict

if TYPE_CHECKING:
    from .saltutil import Invocation

log = logging.getLogger(__name__)

_PARALLEL = (
    "a state with 'parallel: True' runs in a process of its own, so it cannot give the rest of the "
    "run new pillar, grains or modules. Remove 'parallel: True' from this state"
)


class _Unlisted(Exception):
    """The master serves files that this call wants, and that its cached file list lacks."""


class WaitingCall(contextlib.ExitStack):
    def __init__(self, invocation: Invocation, job: Job) -> None:
        super().__init__()
        self._invocation = invocation
        self._settings = invocation.settings
        self._opts = invocation.opts
        self._job = job
        self._deadline = job.deadline
        self._keeps_last_good = self._settings.keep is not False
        self._matches = expect.matches(self._settings.expect)
        self._saltenv_changes = SaltenvChanges()
        self._unlisted_files: list[str] = []
        self._report = CallReport(self._settings, job)
        self._found: Daemon | None = None  # None until a step has needed the daemon.
        self._is_refreshing = False  # The latest attempt has got past its conditions.

    def run(self) -> object:
        """Return once the change is live and every condition holds."""
        self._prepare()
        try:
            self._repeat_until_met()
        except CommandExecutionError as exc:
            failure = Failure.of(exc)
            if not (changed := self._what_may_have_changed()):
                raise
            raise Failure(failure.faults, [*failure.sequel, *changed]) from exc
        return self._report.result()

    @property
    def has_asked_daemon(self) -> bool:
        return self._found is not None and self._found.has_been_asked

    @property
    def result_so_far(self) -> object:
        return self._report.result()

    def _what_may_have_changed(self) -> list[str]:
        sentences = []
        if self._found is not None and self._found.may_still_land:
            sentences.append("The refresh may still land")
        if self._report.has_installed:
            sentences.append("The new files are installed")
        return sentences

    def _repeat_until_met(self) -> None:
        began = self._deadline.elapsed
        unmet = self._attempt(repeat=False)
        pauses = expect.pauses()
        while unmet:
            expired = self._deadline.expired(f"expect; still unmet: {'; '.join(unmet)}")
            self._pause(next(pauses), attempt_takes=self._deadline.elapsed - began)
            if not self._deadline.left:
                raise expired
            began = self._deadline.elapsed
            try:
                unmet = self._attempt(repeat=True)
            except Timeout as exc:
                if self._is_refreshing:
                    raise
                raise expired from exc

    def _prepare(self) -> None:
        self._job.caller.confirm()
        for match in self._matches:
            reason = why_hopeless(self._job.caller.outside.opts, match)
            if reason:
                raise SaltInvocationError(f"expect {match!r} can never hold here: {reason}")
        # An engine starts before the minion connects, so it has to borrow a master's address.
        if "master_uri" not in self._opts and self._opts["file_client"] != "local":
            daemon = self._hooked_daemon()
            if daemon is not None:
                self._opts.update(daemon.handshake.master_address())

    def _pause(self, seconds: float, attempt_takes: float) -> None:
        # The last attempt begins just early enough to end in time.
        room = self._deadline.left - 1.5 * attempt_takes
        if room > 0:
            time.sleep(min(seconds, room))
        else:
            time.sleep(self._deadline.left)

    def _attempt(self, repeat: bool) -> list[str]:
        """Go through the steps once. Return the conditions that are unmet."""
        self._is_refreshing = False
        try:
            unmet = self._steps_until_a_plan_holds(repeat)
        except CommandExecutionError:
            self._job.try_to_resend_grains()
            raise
        self._job.resend_grains()
        return unmet

    def _steps_until_a_plan_holds(self, repeat: bool) -> list[str]:
        self._saltenv_changes.begin_again()
        while True:
            caller = self._job.caller
            plan = CallPlan(
                self._invocation,
                caller,
                self._deadline,
                self._saltenv_changes.latest,
                self._unlisted_files,
            )
            try:
                with contextlib.closing(plan):
                    return self._steps(self._plan(plan, repeat))
            except _Unlisted:
                log.debug("The master also serves %s. Planning again", plan.unlisted)
                self._unlisted_files = [*self._unlisted_files, *plan.unlisted]
            except SaltenvsChanged:
                log.debug(
                    "The top file now chooses %s. Planning again", self._saltenv_changes.latest
                )
            except Overtaken:  # The verdict was about files that another sync has since changed.
                if not self._deadline.left:
                    raise self._deadline.expired("another sync on this minion") from None

    def _steps(self, attempt: Attempt) -> list[str]:
        plan = attempt.plan
        verdict = judge(self._invocation, self._job, attempt, self._saltenv_changes)
        faults = [*plan.faults, *verdict.faults]
        if faults and (self._keeps_last_good or self._settings.dry_run):
            raise self._refusal(plan, faults)
        self._report.needs_restart = self._needing_restart(attempt)
        never_live = [name for name in self._report.needs_restart if name in self._settings.expect]
        if self._settings.dry_run:
            unmet = [f"{name} (the minion needs a restart)" for name in never_live]
            verdict = verdict._replace(unmet=[*verdict.unmet, *unmet])
            tree = attempt.candidate.tree
            self._report.add_prediction(plan, verdict, tree, *self._held_by_daemon())
            return []
        # What Salt's own sync has copied is in place, and has to go live.
        can_hold_back = (
            self._keeps_last_good and not plan.has_copied and not attempt.grains_unreadable
        )
        if verdict.unmet and can_hold_back:
            return list(verdict.unmet)
        if can_hold_back and not self._job.has_own_pillar:
            # The daemon compiles its own pillar, and a flaky source may give it another.
            attempt.request["guards"] = expect.about_data(self._matches)

        self._is_refreshing = True
        if attempt.request["steps"]:
            # Before the install, which may replace or remove the files that this hook is made of.
            self._hooked_daemon()
        installed_at = time.monotonic()
        faults += self._install(attempt, verdict)
        try:
            self._refresh(attempt, verdict)
        except CommandExecutionError as exc:
            return self._after_failed_refresh(plan, verdict, faults, exc, installed_at)
        self._report.add_install(plan, verdict)
        # Only after the install, or the restart would bring the old code back.
        for name in never_live:
            faults.append(Fault(f"Salt loads {name} only as it starts: the minion needs a restart"))
        if faults:
            raise Failure(faults)
        unmet = self._check(verdict)
        if not unmet:
            plan.note_success(verdict.working)
        return unmet

    # Step 1.

    def _plan(self, plan: CallPlan, repeat: bool) -> Attempt:
        plan.open()
        # A repeat waits for something newer than the rollout knew of.
        if self._settings.served and not repeat:
            plan.sync.source.known_digests = self._settings.served
        if self._invocation.syncs:
            source = f"the sync from {source_name(self._opts)}, which is slow or down"
            self._deadline.run(plan.make, source)
        else:
            plan.make()
        if plan.unlisted:
            raise _Unlisted
        request = plan.request()
        # A pillar from the master's cache is neither current, nor compiled from the new grains.
        # Only refresh_pillar goes past that cache by default, so only there is False a choice.
        chooses = self._invocation.name in ("refresh_pillar", "pillar_refresh")
        request["clean_cache"] |= repeat or not chooses
        request["keep"] = self._keeps_last_good
        request["lenient"] = self._settings.waits_by_option
        request["at_once"] = self._settings.is_side_effect
        request["expect"] = self._matches
        request["details"] = self._settings.details
        if self._job.caller.is_parallel and self._settings.is_explicit and reads_grains(request):
            raise CommandExecutionError(_PARALLEL)
        # Reaching for the daemon changes nothing, and finds what would fail after the install.
        daemon = self._daemon if request["steps"] else None
        if daemon and compiles(request) and self._opts.get("master_type") == "disable":
            raise CommandExecutionError(protocol.MASTERLESS)
        if any(path.startswith("resources/") for path in plan.sync.writes):
            contract.require(contract.RESOURCES)
        tree = self._job.tree(plan.sync.build_tree())
        candidate = Candidate(tree, plan.baseline(tree.folder) if self._invocation.syncs else None)
        has_nobody_to_refresh = reads_grains(request) and not self._job.continues and daemon is None
        grains_unreadable = tree.lacks_proxy and not tree.is_live and not self._settings.dry_run
        return Attempt(plan, request, candidate, repeat, has_nobody_to_refresh, grains_unreadable)

    # Step 2.

    def _needing_restart(self, attempt: Attempt) -> list[str]:
        settings = self._settings
        is_reported = self._invocation.syncs and (settings.details or settings.dry_run)
        if not is_reported and not expect.synced_names(settings.expect):
            return []
        if not self._job.caller.in_daemon and self._daemon is None:
            return []
        sync = attempt.plan.sync
        changed = [*sync.writes, *sync.removals]
        folder = attempt.candidate.tree.folder
        return needing_restart(self._opts, folder, changed, self._job.proxy_module)

    def _refusal(self, plan: CallPlan, faults: Sequence[Fault]) -> Failure:
        """Give the cause, and then the ways out that apply."""
        if not plan.sync.changed_modules or not self._keeps_last_good:
            return Failure(faults)
        if plan.is_guarded and not self._settings.dry_run:
            note_refusal(self._opts, plan.sync, Failure(faults).public)
        sequel = ["So nothing was installed"]
        kinds = {fault.kind for fault in faults}
        if "file" in kinds:
            sequel.append("Fix each file that is named, or leave it out with extmod_blacklist")
        if "file" in kinds and len(plan.sync.forms) == 1:
            sequel.append("If the push changes other module types too, use sync_all")
        # A plain sync would fail too on any other cause. And a rollout has no plain form.
        if kinds <= {"file", "pillar"} and self._settings.served is None:
            sequel.append("To install it regardless, use wait=False")
        return Failure(faults, sequel)

    def _held_by_daemon(self) -> tuple[Snapshot, bytes]:
        """Return a snapshot of what the daemon holds, or else the job, and that snapshot's key."""
        daemon = self._daemon
        caller = self._job.caller
        if daemon is None:
            return snapshot(caller.outside.opts), b""
        held = daemon.handshake.snapshot(str(self._opts["master"]))
        if held is None and caller.daemon_opts is not None:  # A look need not install the hook.
            return snapshot(caller.daemon_opts), b""
        if held is None:
            self._hooked_daemon()
            held = daemon.handshake.snapshot(str(self._opts["master"]))
        assert held is not None  # The hook of this build always has one.
        return held, daemon.handshake.snapshot_key

    # Step 3.

    def _install(self, attempt: Attempt, verdict: Verdict) -> list[Fault]:
        """Change the files. Return what has gone wrong in that."""
        sync = attempt.plan.sync
        earlier_errors = len(sync.errors)
        if self._keeps_last_good:
            sync.back_up()
        sync.install()
        faults = [Fault(error) for error in sync.errors[earlier_errors:]]
        # With a file missing from it, this is not the code that was judged.
        if faults and self._keeps_last_good and sync.undo():
            raise self._refusal(attempt.plan, faults)
        if not sync.errors:
            attempt.candidate.remember(verdict, sync.workspace.stamp)
        return faults

    # Step 4.

    def _refresh(self, attempt: Attempt, verdict: Verdict) -> None:
        """Make what is on disk live."""
        if not attempt.request["steps"]:
            return
        attempt.request["grain_sources"] = plain(self._opts.get(SOURCES) or {})
        data = verdict.data
        if self._job.tree().lacks_proxy:  # Those grains were not read with the new code.
            data = None
        self._report.add_refresh(self._job.refresh(self._hooked_daemon(), attempt.request, data))

    def _after_failed_refresh(
        self,
        plan: CallPlan,
        verdict: Verdict,
        faults: list[Fault],
        error: Exception,
        installed_at: float,
    ) -> list[str]:
        """Put the old files back if the daemon has kept what it had. Raise, or return the unmet."""
        failure = Failure.of(error)
        faults = [*faults, *failure.faults]
        refused = error if isinstance(error, Refused) else None
        may_undo = refused is not None and refused.unchanged and self._keeps_last_good
        is_as_it_was = may_undo and self._take_back(plan, installed_at)
        if not is_as_it_was:
            self._report.add_install(plan, verdict)
        if refused and (unmet := [each for each in self._matches if each in refused.unmet]):
            return unmet
        if is_as_it_was:
            raise self._refusal(plan, faults) from error
        if isinstance(error, Timeout):
            raise error
        raise Failure(faults, failure.sequel) from error

    def _take_back(self, plan: CallPlan, installed_at: float) -> bool:
        if not plan.sync.changed_modules:
            return not plan.has_copied
        if not plan.sync.undo():
            return False
        # To read its grains, the daemon has imported some of the new code.
        assert self._daemon is not None
        request = Request(steps=[protocol.MODULES], same_grains=True, installed_at=installed_at)
        self._daemon.refresh(request, self._job.origin)
        return True

    @functools.cached_property
    def _daemon(self) -> Daemon | None:
        """Return the daemon, which may have no hook yet, or None if there is none."""
        self._found = find_daemon(self._opts, self._deadline, self._job.caller.in_daemon)
        if self._found is not None:
            self.callback(self._found.close)
        return self._found

    def _hooked_daemon(self) -> Daemon | None:
        if self._daemon is not None:
            self._daemon.handshake.ensure_hook(before_reload=self._check_grains)
        return self._daemon

    def _check_grains(self) -> None:
        # A daemon without the hook is about to reread its grains, and would take broken ones.
        if self._keeps_last_good:
            self._job.read_grains(force=False)

    # Step 5.

    def _check(self, verdict: Verdict) -> list[str]:
        """Return the conditions that do not hold where the call has promised that they do."""
        fresh = [answer for answer in self._report.answers if answer["outcome"] == protocol.FRESH]
        denied: set[str] = set()
        if self._job.continues or not fresh:
            denied.update(unmet_matches(self._opts, self._matches))
        # With its own pillarenv or pillar=, the job's pillar is what the caller means.
        if not self._job.has_own_pillar:
            for answer in fresh:
                denied.update(answer["unmet"])
        missing = [each for each in verdict.unmet if each not in self._matches]
        return [*missing, *(each for each in self._matches if each in denied)]

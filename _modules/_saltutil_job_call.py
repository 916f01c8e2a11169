"""A waiting call, from top to bottom.

1. Plan.     Run the stock function, to learn which files would change and what it would refresh.
2. Judge.    Try the new code with the new grains and pillar, apart from the daemon and the job.
             A dry run stops here, and so does a call that is refused.
3. Install.  Rename the changed files in, and delete the retired ones.
4. Refresh.  First the daemon, then the job if it continues.
5. Check.    While a condition of ``expect`` is unmet, pause and begin again.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from typing import TYPE_CHECKING

from salt.exceptions import CommandExecutionError, SaltException, SaltInvocationError

from . import _saltutil_core_expect as expect
from . import _saltutil_core_protocol as protocol
from ._saltutil_core_deadline import Deadline, Timeout
from ._saltutil_core_protocol import Changes, Done, Request, Snapshot
from ._saltutil_core_report import (
    RENDER_FAILED,
    changed_keys,
    dropped_keys,
    keep_render_errors_out_of_logs,
    snapshot,
)
from ._saltutil_job_link import Link, open_link
from ._saltutil_job_stock import Plan, joined, notify_master, start
from ._saltutil_job_update import Job, compiles, manner_of, reads_grains
from ._saltutil_salt_code import Tree
from ._saltutil_salt_grains import Manner, volatile_grains
from ._saltutil_salt_loader import unmet_matches, why_hopeless
from ._saltutil_salt_master import Compiled, source_name
from ._saltutil_salt_stack import View
from ._saltutil_sync_candidate import Candidate, Question, Verdict
from ._saltutil_sync_install import Overtaken

if TYPE_CHECKING:
    from .saltutil import Invocation

log = logging.getLogger(__name__)

_WAY_OUT = (
    "nothing was installed; wait=False, or the option saltutil.keep_last_good: False, would "
    "install it regardless. "
)
_ONE_TYPE_ALONE = "If the push changes other module types too, use sync_all. "
# These differ between the daemon and a salt-call in somebody's shell.
_SHELL_GRAINS = "cwd gid groupname locale_info path pythonexecutable shell systempath uid username"


def run(invocation: Invocation) -> object:
    """Carry out any ``refresh_*`` or ``sync_*`` call, and return its result."""
    settings = invocation.settings
    job = Job(invocation.opts, invocation.proxy, Deadline(settings.timeout))
    try:
        if not settings.wait:
            return start(invocation, job)
        with WaitingCall(invocation, job) as call:
            result = call.run()
    except SaltInvocationError:
        raise
    except Exception as exc:
        cause = _cause(exc, invocation)
        if cause and RENDER_FAILED in cause:
            keep_render_errors_out_of_logs()
        if settings.notify:
            notify_master(invocation, job, cause or f"an unexpected {type(exc).__name__}")
        if (
            cause
            and (settings.wait or settings.notify)
            and not isinstance(exc, CommandExecutionError)
        ):
            raise CommandExecutionError(cause) from exc
        raise
    if settings.notify:
        notify_master(invocation, job, None)
    return result


def _cause(exc: Exception, invocation: Invocation) -> str | None:
    """Say whose fault an error is. None if it may be ours."""
    if isinstance(exc, CommandExecutionError):
        return str(exc)
    if isinstance(exc, SaltException):
        return f"{source_name(invocation.opts)}: {exc}"
    if isinstance(exc, OSError):
        return f"this machine reports an error: {exc}"
    return None


class _Moved(Exception):
    """By the new grains or pillar, the top file chooses other environments than the plan has."""


class WaitingCall(contextlib.ExitStack):
    def __init__(self, invocation: Invocation, job: Job) -> None:
        super().__init__()
        self._invocation = invocation
        self._settings = invocation.settings
        self._opts = invocation.opts
        self._job = job
        self._deadline = job.deadline
        self._keeps = self._settings.keep is not False
        self._names = [each for each in self._settings.expect if expect.is_synced_name(each)]
        self._matches = [each for each in self._settings.expect if each not in self._names]
        # What the top file has chosen by new data, latest last, and the data of the latest move.
        self._moves: list[list[str]] = []
        self._data_of_move: Compiled | None = None
        # What all the attempts have done, and what the latest one found.
        self._result: object = None
        self._synced: list[str] = []
        self._removed: list[str] = []
        self._changes: list[Changes] = []
        self._dropped: list[Changes] = []
        self._digests: dict[str, str] = {}
        self._files_changed = False
        self._answers: list[Done] = []
        self._not_loaded: dict[str, str] = {}
        self._newly_not_loaded: set[str] = set()

    def run(self) -> object:
        """Return once the change is live and every condition holds."""
        self._prepare()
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
                raise expired from exc
        if self._settings.details and not self._settings.dry_run:
            return self._details()
        return self._result

    def _prepare(self) -> None:
        self._job.caller.confirm()
        for match in self._matches:
            reason = why_hopeless(self._job.caller.outside.opts, match)
            if reason:
                raise SaltInvocationError(f"expect {match!r} can never hold here: {reason}")
        # An engine starts before the minion connects, so it has to borrow a master's address.
        if "master_uri" not in self._opts and self._opts["file_client"] != "local":
            link = self._hooked_daemon()
            if link is not None:
                self._opts.update(link.master_address())

    def _pause(self, seconds: float, attempt_takes: float) -> None:
        # The last attempt begins just early enough to end in time.
        room = self._deadline.left - 1.5 * attempt_takes
        if room > 0:
            time.sleep(min(seconds, room))
        else:
            time.sleep(self._deadline.left)

    def _attempt(self, repeat: bool) -> list[str]:
        """Go through the steps with a plan that holds. Return the conditions that are unmet."""
        del self._moves[:-1]
        self._data_of_move = None
        while True:
            environments = self._moves[-1] if self._moves else None
            plan = Plan(self._invocation, self._job.caller, self._deadline, environments)
            try:
                with contextlib.closing(plan):
                    return self._steps(plan, repeat)
            except _Moved:
                log.debug("The top file now chooses %s. Planning again", self._moves[-1])
            except Overtaken:
                if not self._deadline.left:
                    raise self._deadline.expired("another sync on this minion") from None

    def _steps(self, plan: Plan, repeat: bool) -> list[str]:
        request = self._plan(plan, repeat)
        candidate = Candidate(self._job.tree(plan.sync.build_tree()))
        verdict = self._judge(plan, request, candidate, repeat)

        faults = [*dict.fromkeys([*plan.faults, *verdict.faults])]
        if faults and (self._keeps or self._settings.dry_run):
            raise self._refusal(plan, faults)
        if self._settings.dry_run:
            self._result = self._prediction(plan, request, candidate.tree, verdict)
            return []
        can_hold_back = self._keeps and not plan.is_stocks and not self._is_blind(candidate)
        if verdict.unmet and can_hold_back:
            return list(verdict.unmet)

        faults += self._install(plan, request, candidate, verdict)
        self._refresh(request, verdict, faults)
        return self._check(verdict)

    # Step 1.

    def _plan(self, plan: Plan, repeat: bool) -> Request:
        plan.open()
        # A repeat waits for something newer than the rollout knew of.
        if self._settings.served and not repeat:
            plan.sync.source.vouched_for = self._settings.served
        if self._invocation.syncs:
            source = f"the sync from {source_name(self._opts)}, which is slow or down"
            self._deadline.run(plan.make, source)
        else:
            plan.make()
        self._digests = plan.digests
        request = plan.request()
        request["clean_cache"] |= repeat
        request["keep"] = self._keeps
        request["lenient"] = self._settings.lenient
        request["expect"] = self._matches
        request["details"] = self._settings.details
        # Reaching for the daemon changes nothing, and finds what would fail after the install.
        daemon = self._daemon if request["steps"] else None
        if daemon and compiles(request) and self._opts.get("master_type") == "disable":
            raise CommandExecutionError(protocol.MASTERLESS)
        return request

    # Step 2.

    def _judge(self, plan: Plan, request: Request, candidate: Candidate, repeat: bool) -> Verdict:
        """Judge the candidate if there is anything to find out. Raise if the plan is outdated."""
        if plan.faults and not plan.suspects_top_file:
            return Verdict()
        needs_data = self._needs_data(plan, request, repeat)
        # Without a daemon, nobody else would see whether the grains that were asked for are whole.
        needs_grains = request["force_refresh"] and self._is_alone(request)
        if not (
            needs_data or needs_grains or self._names or candidate.untried(plan.sync.forms, ())
        ):
            return Verdict()

        question = self._question(plan, request, candidate, needs_data)
        verdict = candidate.judge(question)
        if verdict.faults and not verdict.data and not candidate.tree.is_live:
            verdict = self._retreat(question, verdict)
        plan.sync.workspace.check()
        if plan.top is None or verdict.environments is None:
            return verdict
        # A plan that was in doubt deletes nothing, so it is made again even for the same choice.
        if verdict.environments == plan.top.environments and not plan.doubt:
            return verdict
        if verdict.environments in self._moves:
            chosen = " and ".join(",".join(each) for each in self._moves)
            return Verdict(faults=[f"the top file does not settle: it chooses {chosen} in turn"])
        self._moves.append(verdict.environments)
        self._data_of_move = verdict.data
        raise _Moved

    def _retreat(self, question: Question, refused: Verdict) -> Verdict:
        """See by the live code whether the new pillar takes the minion away from broken code."""
        in_a_branch = question.environments not in (None, ["base"])
        if not in_a_branch or not question.views or RENDER_FAILED in refused.faults[0]:
            return refused
        live = Candidate(self._job.tree()).judge(question._replace(forms=(), names=()))
        if live.environments in (None, question.environments):
            return refused
        return live

    def _needs_data(self, plan: Plan, request: Request, repeat: bool) -> bool:
        """Tell whether the job has to fetch the new grains and pillar before anything changes."""
        if self._settings.dry_run or plan.sync.changed_modules:
            return True
        if plan.suspects_top_file or self._moves:
            return True
        if not reads_grains(request):
            return False
        # These two have the data anyway, so the top file can be read by it.
        if self._invocation.syncs and (repeat or self._job.continues):
            return True
        # A lone salt-call has only the pillar that it compiled as it started.
        return self._is_alone(request) and (repeat or "_errors" in self._invocation.pillar)

    def _is_alone(self, request: Request) -> bool:
        """Tell whether there is neither a daemon nor a rest of the job to be refreshed."""
        return reads_grains(request) and not self._job.continues and self._daemon is None

    def _is_blind(self, candidate: Candidate) -> bool:
        """Tell whether new code is about to be installed whose grains cannot be read first."""
        tree = candidate.tree
        return tree.lacks_proxy and not tree.is_live and not self._settings.dry_run

    def _question(
        self, plan: Plan, request: Request, candidate: Candidate, needs_data: bool
    ) -> Question:
        if self._is_blind(candidate):
            log.warning(
                "This proxy's connection cannot go into another process. So only the imports of "
                "the new modules are judged before they are installed."
            )
            return Question(forms=plan.sync.forms, names=self._names, manner=manner_of(request))
        matches = self._matches
        if not self._settings.dry_run:  # Only the daemon's refresh discovers resources.
            matches = [each for each in matches if expect.engines(each).isdisjoint("TM")]
        return Question(
            forms=plan.sync.forms,
            names=self._names,
            matches=matches,
            manner=manner_of(request),
            views=self._views() if compiles(request) else (),
            clean_cache=request["clean_cache"],
            must_compile=needs_data,
            compiled=self._data_of_move,
            environments=plan.top.environments if plan.top else None,
            doubts_top=plan.suspects_top_file or bool(self._moves),
        )

    def _views(self) -> list[View]:
        """Choose the pillars to compile: the job's, and last the daemon's if that is needed."""
        job = self._job
        daemons = job.caller.outside.view()
        if self._settings.dry_run and not job.has_own_pillar:
            return [daemons]
        if self._settings.dry_run or job.has_own_pillarenv or not job.continues:
            return [*job.views(), daemons]
        return job.views()

    def _refusal(self, plan: Plan, faults: list[str]) -> CommandExecutionError:
        cause = "; ".join(faults)
        if not plan.sync.changed_modules or not self._keeps:
            return CommandExecutionError(cause)
        if len(plan.sync.forms) == 1:
            return CommandExecutionError(_WAY_OUT + _ONE_TYPE_ALONE + "The cause: " + cause)
        return CommandExecutionError(_WAY_OUT + "The cause: " + cause)

    # Step 3.

    def _install(
        self, plan: Plan, request: Request, candidate: Candidate, verdict: Verdict
    ) -> list[str]:
        """Change the files. Return what has gone wrong in that."""
        sync = plan.sync
        if request["steps"] and sync.uninstalls:
            self._hooked_daemon()  # The daemon can load the hook only while its files exist.
        earlier_errors = len(sync.errors)
        self._files_changed |= bool(sync.changed_modules)
        if self._keeps:
            sync.back_up()
        sync.install()
        # With a file missing from it, this is not the code that was judged.
        if sync.errors and self._keeps and sync.undo():
            raise self._refusal(plan, sync.errors)
        if not sync.errors:
            candidate.remember(verdict, sync.workspace.stamp)
        self._result = joined(self._result, plan.result)
        self._synced += sync.synced
        self._removed += sync.removed
        self._not_loaded = verdict.not_loaded(sync.forms)
        self._newly_not_loaded.update(verdict.newly_not_loaded)
        plan.close()
        return sync.errors[earlier_errors:]

    # Step 4.

    def _refresh(self, request: Request, verdict: Verdict, faults: list[str]) -> None:
        """Make what is on disk live. Then raise for the *faults* that did not stop the install."""
        cause = "; ".join(faults)
        if request["steps"]:
            data = verdict.data
            if self._job.tree().lacks_proxy:  # Those grains were not read with the new code.
                data = None
            try:
                refreshed = self._job.refresh(self._hooked_daemon(), request, data)
            except CommandExecutionError as exc:
                if cause in str(exc):
                    raise
                raise CommandExecutionError(f"{cause}. The refresh failed too: {exc}") from exc
            self._answers = refreshed.answers
            self._changes += refreshed.changes
            self._dropped += [answer.get("dropped", {}) for answer in refreshed.answers]
        if cause:
            raise CommandExecutionError(cause)

    @functools.cached_property
    def _daemon(self) -> Link | None:
        """Return the link to the daemon, which may have no hook yet, or None without a daemon."""
        link = open_link(self._opts, self._deadline, self._job.caller.in_daemon)
        if link is not None:
            self.callback(link.close)
        return link

    def _hooked_daemon(self) -> Link | None:
        if self._daemon is not None:
            self._daemon.ensure_hook(before_reload=self._check_grains)
        return self._daemon

    def _check_grains(self) -> None:
        # A daemon without the hook is about to reread its grains, and would take broken ones.
        if self._keeps:
            self._job.read_grains(Manner(lenient=self._settings.lenient))

    # Step 5.

    def _check(self, verdict: Verdict) -> list[str]:
        """Return the conditions that do not hold where the call has promised that they do."""
        fresh = [answer for answer in self._answers if answer["outcome"] == protocol.FRESH]
        denied: set[str] = set()
        if self._job.continues or not fresh:
            denied.update(unmet_matches(self._opts, self._matches))
        if not self._job.has_own_pillar:
            for answer in fresh:
                # A hook of the first release does not judge, which is no sign that they hold.
                denied.update(answer.get("unmet", self._matches))
        missing = [each for each in verdict.unmet if each not in self._matches]
        return [*missing, *(each for each in self._matches if each in denied)]

    # The results.

    def _details(self) -> dict[str, object]:
        pillar = {key for change in self._changes for key in change.get("pillar", ())}
        grains = {key for change in self._changes for key in change.get("grains", ())}
        try:
            steady_grains = self._steady(sorted(grains), self._job.tree())
        except CommandExecutionError as exc:  # The refresh itself is live.
            log.warning("Reporting all grains that differ, volatile ones too: %s", exc)
            steady_grains = sorted(grains)
        details: dict[str, object] = {
            # Not "result": Salt would take an empty list of synced modules for a failure.
            "return": self._result,
            "seconds": round(self._deadline.elapsed, 3),
            "changed": {"pillar": sorted(pillar), "grains": steady_grains},
            "synced": self._synced,
            "removed": self._removed,
            "masters": {
                answer["name"]: {"outcome": answer["outcome"], "cause": answer["cause"]}
                for answer in self._answers
            },
        }
        if self._not_loaded:
            details["not_loaded"] = self._not_loaded
        if new := sorted(self._newly_not_loaded.intersection(self._not_loaded)):
            details["newly_not_loaded"] = new
        return {**details, **self._for_a_rollout()}

    def _for_a_rollout(self) -> dict[str, object]:
        """Show which code was synced, and which keys are gone. Only a rollout asks."""
        if self._settings.served is None:
            return {}
        dropped = {}
        for kind in ("pillar", "grains"):
            dropped[kind] = sorted({key for each in self._dropped for key in each.get(kind, ())})
        if not self._digests:
            return {"dropped": dropped}
        view = self._job.caller.outside.view()
        code = {
            "digests": self._digests,
            "changed": self._files_changed,
            "saltenv": view.saltenv,
            "pillarenv": view.pillarenv,
        }
        return {"code": code, "dropped": dropped}

    def _prediction(
        self, plan: Plan, request: Request, tree: Tree, verdict: Verdict
    ) -> dict[str, object]:
        """Name what the call would change in the daemon."""
        assert verdict.data is not None  # A dry run always fetches it.
        future: dict[str, object] = {"grains": verdict.data.grains}
        if compiles(request):
            future["pillar"] = verdict.data.pillars[-1]
        held, key = self._held_by_daemon()
        predicted = snapshot(future, key)
        changed = changed_keys(held, predicted)
        self._dropped.append(dropped_keys(changed, predicted))
        grains = changed["grains"]
        if not self._job.caller.in_daemon:
            grains = [name for name in grains if name not in _SHELL_GRAINS.split()]
        prediction: dict[str, object] = {
            "pillar": changed["pillar"] if compiles(request) else [],
            "grains": self._steady(grains, tree),
            "modules": sorted({*plan.sync.synced, *plan.sync.changed_modules}),
        }
        if self._settings.expect:
            prediction["unmet"] = list(verdict.unmet)
        if verdict.newly_not_loaded:
            prediction["not_loaded"] = verdict.not_loaded(plan.sync.forms)
            prediction["newly_not_loaded"] = list(verdict.newly_not_loaded)
        return {**prediction, **self._for_a_rollout()}

    def _held_by_daemon(self) -> tuple[Snapshot, bytes]:
        """Return a snapshot of what the daemon holds, or else the job, and that snapshot's key."""
        link = self._daemon
        caller = self._job.caller
        if link is None:
            return snapshot(caller.outside.opts), b""
        held = link.snapshot(str(self._opts["master"]))
        if held is None and caller.daemon_opts is not None:  # A look need not install the hook.
            return snapshot(caller.daemon_opts), b""
        if held is None:
            self._hooked_daemon()
            held = link.snapshot(str(self._opts["master"]))
        if held is None:
            raise CommandExecutionError("the daemon's hook is of an older release; call again")
        return held, link.key

    def _steady(self, grains: list[str], tree: Tree) -> list[str]:
        """Leave out the grains that differ on every read. Finding those takes a second."""
        callers = [call.name for call in self._job.caller.calls]
        # That state reports no grains.
        if not grains or "saltutil_refresh.refresh_pillar" in callers:
            return grains
        volatile = tree.run_with_proxy(volatile_grains, waiting_for="the grains")
        return [name for name in grains if name not in volatile]

"""One call, from top to bottom. ``saltutil.py`` hands it over once the arguments are checked.

A waiting call takes these steps:

1. Plan.     Run the stock function with its events held back. They say what is to be refreshed.
2. Look.     Only for a dry run or for ``expect``: fetch the new data apart, and check them.
3. Refresh.  Fire the request, and block until the daemon has answered it: ``_saltutil_wait.py``.
4. Switch.   If the job goes on, as a state run does, give it the new data too.
5. Check.    While a condition of ``expect`` is unmet, pause and begin again.

That is all of a refresh. A sync judges and installs the push between steps 1 and 3, which
``_saltutil_sync/call.py`` adds.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from salt.exceptions import CommandExecutionError, SaltException, SaltInvocationError

from . import _saltutil_compat as compat
from . import _saltutil_expect as expect
from . import _saltutil_protocol as protocol
from ._saltutil_bus import fire
from ._saltutil_child import Deadline, Timeout, Tree, can_fork
from ._saltutil_data import EventData, fingerprint, plain, snapshot
from ._saltutil_errors import Failure, Fault, keep_render_errors_out_of_logs, source_name
from ._saltutil_grains import READING_GRAINS, SOURCES
from ._saltutil_imports import renew_imports, restart_needed
from ._saltutil_job import Job
from ._saltutil_overlay import copy_opts
from ._saltutil_preview import (
    SENDING_NEW_GRAINS,
    Compiled,
    Preview,
    Question,
    compile_views,
    look_ahead,
)
from ._saltutil_protocol import Request
from ._saltutil_report import Report
from ._saltutil_wait import Daemon, Refused, find_daemon

if TYPE_CHECKING:
    from .saltutil import Invocation

log = logging.getLogger(__name__)

_PARALLEL = (
    "a state with 'parallel: True' runs in a process of its own, so it cannot give the rest of the "
    "run new pillar, grains or modules. Remove 'parallel: True' from this state"
)
_ONLY_THE_DAEMON = "The minion daemon has got the new data, but this job has not"


def run(invocation: Invocation) -> object:
    with Call(invocation) as call:
        return call.run()


class Plan(NamedTuple):
    """What one run of the stock function has returned, and the events that it would have fired."""

    result: object
    events: dict[str, EventData]
    trouble: str | None = None  # What has gone wrong, although stock would not fail for it.


class Call(contextlib.ExitStack):
    def __init__(self, invocation: Invocation) -> None:
        super().__init__()
        self.invocation = invocation
        self.settings = invocation.settings
        self.opts = invocation.opts
        self.deadline = Deadline(self.settings.timeout)
        self.job = Job(self.opts)
        self.tree = Tree(self.opts, invocation.proxy, self.deadline)
        self.report = Report(self.settings, self.job, self.tree)
        # Unless the option is False, a waiting call refuses bad data. See Settings.keep.
        self.keeps_last_good = self.settings.keep is not False
        self._matches = expect.matches(self.settings.expect)
        self.live_matches = self._matches  # Those that have to hold for the data that go live.
        self._found: Daemon | None = None  # None until a step has needed the daemon.
        self._is_refreshing = False  # The latest attempt has got past its conditions.

    def run(self) -> object:
        """Return the call's result, or raise with its cause in words for the caller."""
        settings = self.settings
        # The job has a process to itself, forked from the daemon. A search for garbage would go
        # through all that it has inherited, which takes a second with a large pillar.
        if self.job.daemon_opts is not None and can_fork():
            gc.freeze()
            self.callback(gc.unfreeze)
        try:
            compat.require(*self.needs())
            if not settings.wait:
                return self._without_waiting()
            result = self._wait_unless_side_effect()
        except SaltInvocationError:
            raise
        except Exception as exc:
            failure = self._explained(exc)
            if failure and failure.is_unsupported and not settings.is_explicit:
                raise  # saltutil.py makes the call again, as stock would.
            self._notify(failure.public if failure else f"an unexpected {type(exc).__name__}")
            if failure is None or not (settings.wait or settings.notify or settings.is_guarded):
                raise
            return self.fail(failure)
        self._notify(None)
        return result

    def needs(self) -> Iterator[compat.Capability]:
        """Yield the parts of Salt that this call relies on, besides the core."""
        if self.settings.wait and self.job.continues:
            yield compat.JOB
        is_for_resources = self.invocation.name.endswith("_resources")
        has_any = is_for_resources or compat.has_resources(self.opts, self.invocation.pillar)
        if self.settings.wait and has_any:
            yield compat.RESOURCES

    def fail(self, failure: Failure) -> object:
        # A rollout passes the text on to its result and its events.
        if self.settings.served is not None:
            raise CommandExecutionError(failure.public)
        if str(failure) != failure.public:
            keep_render_errors_out_of_logs()
        raise CommandExecutionError(str(failure))

    # The waiting call.

    def _wait(self) -> object:
        """Return once the change is live and every condition holds."""
        self._prepare()
        try:
            self._repeat_until_met()
        except CommandExecutionError as exc:
            failure = Failure.of(exc)
            sequel = list(failure.sequel)
            if self._found is not None and self._found.may_still_land:
                sequel.append("The refresh may still land")
            if self.report.has_installed:
                sequel.append("The new files are installed")
            raise Failure(failure.faults, sequel) from exc
        return self.report.result()

    def attempt(self, is_repeat: bool) -> list[str]:
        """Go through the steps once. Return the conditions that are unmet."""
        plan = self.run_stock()
        request = self.waiting_request(plan, is_repeat)
        preview = Preview()
        if self.must_look_first(request):
            preview = self.preview(self.question(request))
        if preview.faults and (self.keeps_last_good or self.settings.dry_run):
            raise Failure(preview.faults)
        if self.settings.dry_run:
            self.predict(preview.data, preview.unmet, self.tree)
            return []
        if preview.unmet and self.keeps_last_good:
            return list(preview.unmet)
        self.report.add_result(plan.result)
        try:
            self.go_live(request, preview.data, holds_back=self.keeps_last_good)
        except Refused as refused:
            if unmet := self.own_conditions_in(refused):
                return unmet
            raise
        if preview.faults:
            raise Failure(preview.faults)
        return self.unmet_matches()

    def _repeat_until_met(self) -> None:
        unmet: list[str] = []
        pauses = expect.pauses()
        while True:
            began = self.deadline.elapsed
            self._is_refreshing = False
            try:
                unmet = self.attempt(is_repeat=bool(unmet))
            except CommandExecutionError as exc:
                self.try_to_resend_grains()
                # The time had to run out somewhere. The cause is that a condition never held.
                if isinstance(exc, Timeout) and unmet and not self._is_refreshing:
                    break
                raise
            self._resend_grains()
            if not unmet:
                return
            # The last attempt begins just early enough to end in time.
            room = self.deadline.left - 1.5 * (self.deadline.elapsed - began)
            time.sleep(min(next(pauses), room) if room > 0 else self.deadline.left)
            if not self.deadline.left:
                break
        raise self.deadline.expired(f"expect; still unmet: {'; '.join(unmet)}")

    def _prepare(self) -> None:
        self.job.confirm()
        for match in self._matches:
            if reason := expect.why_hopeless(self.job.outside.opts, match):
                raise SaltInvocationError(f"expect {match!r} can never hold here: {reason}")
        # An engine starts before the minion connects, so it has to borrow a master's address.
        lacks_address = "master_uri" not in self.opts and self.opts["file_client"] != "local"
        if lacks_address and (daemon := self.hooked_daemon()):
            self.opts.update(daemon.handshake.master_address())

    def _wait_unless_side_effect(self) -> object:
        """Wait. But let no failure reach a function of Salt's that only refreshes on the side."""
        try:
            return self._wait()
        except CommandExecutionError as exc:
            if not self.settings.is_side_effect:
                raise
            # Such as grains.setval, which has done its own work by now, and would pass on stock
            # Salt. The pillar may be broken only until the next state has set another grain.
            cause = Failure.of(exc).public
            log.error("Going on, although saltutil.%s has failed: %s", self.invocation.name, cause)
        if self._found is not None and self._found.has_been_asked:
            return self.report.result()
        self.settings = self.settings._replace(wait=False, waits_by_option=False)
        return self._without_waiting()

    # Step 1.

    def run_stock(self, **replaced: object) -> Plan:
        """Run the stock function with some of its globals *replaced*, and hold its events back."""
        events: dict[str, EventData] = {}

        def hold(data: EventData, tag: str) -> bool:
            events[tag] = data
            return True

        held: dict[str, Callable[..., object]] = {"event.fire": hold}
        replaced["__salt__"] = collections.ChainMap(held, self.invocation.functions)
        if self.settings.dry_run:  # Stock would delete that cache.
            replaced["__opts__"] = copy_opts(self.opts, grains_cache=False)
        return Plan(self.invocation.stock(**replaced), events)

    def _request(self, plan: Plan) -> Request:
        """Say what the daemon has to do. Without steps, it has to do nothing."""
        name = self.invocation.name
        refresh = self.settings.refresh
        # No events may mean that they went past us, and then nobody would wait for them.
        compat.confirm(compat.EVENTS_ARE_HELD, plan.events or not refresh)
        arguments = {argument for data in plan.events.values() for argument in data}
        compat.confirm(compat.EVENTS_ARE_KNOWN, arguments <= {"clean_cache"})
        steps = list(plan.events)
        # Some stock syncs refresh nothing, or too little to make their files live.
        if self.invocation.syncs and refresh is not False and protocol.MODULES not in steps:
            steps.append(protocol.MODULES)
        return Request(
            steps=steps,
            clean_cache=bool(plan.events.get(protocol.PILLAR, {}).get("clean_cache")),
            # Stock only deletes the grains cache, which another process can write again.
            force_refresh=name in ("refresh_grains", "sync_grains", "sync_all"),
            # Even if this sync changes nothing: an earlier one may have, without waiting.
            new_code=name == "refresh_modules" or self.invocation.syncs,
        )

    def waiting_request(self, plan: Plan, is_repeat: bool) -> Request:
        """Add the terms of a waiting call, and fail at once if no refresh could meet them."""
        request = self._request(plan)
        # A pillar from the master's cache is neither current, nor compiled from the new grains.
        # Only refresh_pillar goes past that cache by default, so only there is False a choice.
        chooses = self.invocation.name in ("refresh_pillar", "pillar_refresh")
        request["clean_cache"] |= is_repeat or not chooses
        request["keep"] = self.keeps_last_good
        request["lenient"] = self.settings.waits_by_option
        request["at_once"] = self.settings.is_side_effect
        request["expect"] = self.live_matches
        request["details"] = self.settings.details
        if self.job.is_parallel and self.settings.is_explicit and protocol.reads_grains(request):
            raise CommandExecutionError(_PARALLEL)
        daemon = self.daemon if request["steps"] else None
        if daemon and protocol.compiles(request) and self.opts.get("master_type") == "disable":
            raise CommandExecutionError(protocol.MASTERLESS)
        return request

    # Step 2.

    def must_look_first(self, request: Request) -> bool:
        """Tell whether the data are needed beforehand. As a rule, the daemon judges them itself."""
        if self.settings.dry_run:
            return True
        if not protocol.reads_grains(request):
            return False
        # Without a daemon, nobody else would see whether the new data are whole.
        return self.daemon is None or bool(expect.about_data(self._matches))

    def question(self, request: Request) -> Question:
        """Ask for the job's pillars, and last for the daemon's if that is another one."""
        job = self.job
        dry_run = self.settings.dry_run
        views = job.views()
        if dry_run and not job.has_own_pillar:
            views = []
        if dry_run or job.has_own_pillarenv or not views:
            views.append(job.outside.view())
        matches = self._matches
        if not dry_run:
            matches = expect.about_data(matches) if protocol.reads_grains(request) else []
        return Question(request, views if protocol.compiles(request) else [], matches)

    def preview(self, question: Question, meanwhile: Callable[[], None] | None = None) -> Preview:
        if self.tree.lacks_proxy:  # It runs in a thread, which announces nothing.
            self.tree.activities.append(SENDING_NEW_GRAINS)
        return self.tree.run_with_proxy(
            look_ahead, question, waiting_for=READING_GRAINS, meanwhile=meanwhile
        )

    def predict(self, data: Compiled | None, unmet: Sequence[str], tree: Tree) -> None:
        """End a dry run: compare *data* with what the daemon holds, or else with the job's."""
        assert data is not None  # A dry run that has no fault has fetched them.
        daemon = self.daemon
        master = str(self.opts["master"])
        held = daemon.handshake.snapshot(master) if daemon else None
        # A job that the daemon has forked holds the same, so it need not install the hook to look.
        if daemon and held is None and self.job.daemon_opts is None:
            self.hooked_daemon()
            held = daemon.handshake.snapshot(master)
        key = daemon.handshake.snapshot_key if daemon and held else b""
        held = held or snapshot(self.job.daemon_opts or self.job.outside.opts)
        self.report.add_prediction(data, unmet, tree, held, key)

    # Steps 3 and 4.

    def go_live(self, request: Request, data: Compiled | None, holds_back: bool) -> None:
        """Refresh the daemon, and then the job. Its new *data* may be in hand already.

        If the call *holds_back*, the daemon takes no data that fail to meet ``expect``.
        """
        self._is_refreshing = True
        if not request["steps"]:
            return
        daemon = self.hooked_daemon()
        request["grain_sources"] = plain(self.opts.get(SOURCES) or {})
        if holds_back and not self.job.has_own_pillar:
            # The daemon compiles its own pillar, and a flaky source may give it another.
            request["guards"] = expect.about_data(self.live_matches)
        if self.job.continues and request["new_code"] and (cause := restart_needed(self.opts)):
            raise CommandExecutionError(cause)

        if not protocol.reads_grains(request):
            data = None
        elif data is not None and not protocol.compiles(request):
            data = data._replace(pillars=[])
        if data is None and self.job.continues and protocol.reads_grains(request):
            data = self._refresh_and_fetch(daemon, request)
        elif daemon is not None:
            self.report.add_answers(daemon.refresh(request, self.job.origin))
        if protocol.compiles(request):  # The master has the live grains, so none need resending.
            self.tree.activities.clear()

        # The job comes last, so that a call which fails leaves it as it was.
        if self.job.continues and (cause := renew_imports(self.opts)) and request["new_code"]:
            raise CommandExecutionError(cause)
        self.report.add_switch(self.job.switch(data, names_changes=request["details"]))

    def _refresh_and_fetch(self, daemon: Daemon | None, request: Request) -> Compiled:
        """Refresh the daemon while the job fetches its own data, and return those.

        The job reads its grains first, because one that hangs would block the daemon, and with it
        this job's return. Then both compile at once. But before 3008.7 the master targets by the
        pillar that it compiled last, and that has to be the daemon's. So a job with a pillarenv of
        its own goes first, and if the two pillars differ for another reason, the daemon goes again.
        """
        origin = self.job.origin
        views = self.job.views() if protocol.compiles(request) else []
        has_fired = False

        def fire_request() -> None:
            nonlocal has_fired
            if daemon is not None and not self.job.has_own_pillarenv:
                daemon.fire({**request, "fingerprint": True})
                has_fired = True

        preview = self.preview(Question(request, views, on_trial=False), meanwhile=fire_request)
        data = preview.data

        if daemon is not None and has_fired:
            answers = daemon.block(origin)  # If the job has failed, this raises too as a rule.
            self.report.add_answers(answers)
            if data is None:
                raise Failure(preview.faults, [_ONLY_THE_DAEMON])
            own = fingerprint(data.last, daemon.fingerprint_key)
            if own in [answer.get("fingerprint") for answer in answers]:
                return data
        elif data is None:
            # The daemon has to meet the broken grains too, so that hook_status reports them.
            if daemon is not None and preview.reading.certain_fault:
                is_staged = request["keep"] and not request["at_once"]
                steps = [protocol.MODULES] if is_staged else request["steps"]
                daemon.refresh({**request, "steps": steps}, origin)
            raise Failure(preview.faults)
        if daemon is not None:
            self.report.add_answers(daemon.refresh(request, origin))
        return data

    @functools.cached_property
    def daemon(self) -> Daemon | None:
        """Return the daemon, which may have no hook yet, or None if there is none."""
        self._found = find_daemon(self.opts, self.deadline, self.job.in_daemon)
        if self._found is not None:
            self.callback(self._found.close)
        return self._found

    def hooked_daemon(self) -> Daemon | None:
        def check_grains() -> None:
            # A daemon without the hook is about to reread its grains, and would take broken ones.
            if not self.keeps_last_good:
                return
            if fault := self.preview(Question(Request())).reading.certain_fault:
                raise Failure([fault])

        if self.daemon is not None:
            self.daemon.handshake.ensure_hook(before_reload=check_grains)
        return self.daemon

    # Step 5.

    def own_conditions_in(self, refused: Refused) -> list[str]:
        """Name this call's conditions for which the daemon has kept what it had."""
        return [match for match in self._matches if match in refused.unmet]

    def unmet_matches(self) -> list[str]:
        """Return the matches that do not hold where the call has promised that they do."""
        fresh = [answer for answer in self.report.answers if answer["outcome"] == protocol.FRESH]
        denied: set[str] = set()
        if self.job.continues or not fresh:
            denied.update(expect.unmet_matches(self.opts, self.live_matches))
        # With its own pillarenv or pillar=, the job's pillar is what the caller means.
        if not self.job.has_own_pillar:
            for answer in fresh:
                denied.update(answer["unmet"])
        return [match for match in self._matches if match in denied]

    def _resend_grains(self) -> None:
        """See to it that the master holds the minion's grains, and not those of a preview.

        It stores the grains of every compile, and ``salt -G`` and ``mine.get`` go by them. A child
        process that is killed returns nothing, so this goes by what the children have announced.
        """
        if SENDING_NEW_GRAINS not in self.tree.activities or not compat.has_master(self.opts):
            return
        self.tree.activities.clear()
        # After a timeout there is still a moment to ask the daemon, but none to wait for it.
        deadline = Deadline(max(self.deadline.left, 1))
        daemon = find_daemon(self.opts, deadline, self.job.in_daemon)
        if daemon is None:
            views = [self.job.outside.view()]
            deadline.run(
                lambda: compile_views(self.opts, self.opts["grains"], views, clean_cache=True),
                f"{source_name(self.opts)}, which is slow or down",
            )
            return
        # Only the daemon knows which grains it holds by now.
        with contextlib.closing(daemon):
            daemon.handshake.ensure_hook()
            daemon.fire(Request(steps=[protocol.PILLAR], resend_grains=True))
            if self.deadline.left:
                daemon.block(self.job.origin)

    def try_to_resend_grains(self) -> None:
        """Do that for a call whose own outcome matters more."""
        try:
            self._resend_grains()
        except CommandExecutionError as exc:
            log.error("The master may target this minion by grains that it lacks: %s", exc)

    # The call that does not wait.

    def work_without_waiting(self) -> Plan:
        return self.run_stock()

    def _without_waiting(self) -> object:
        """Set the refresh off, and return as stock does."""
        plan = self.work_without_waiting()
        trouble = plan.trouble
        if self.settings.notify and not trouble:
            try:
                if self._leave_to_the_hook(self._request(plan)):
                    return plan.result
            except CommandExecutionError as exc:
                trouble = str(exc)
                log.error("saltutil.%s cannot follow the refresh: %s", self.invocation.name, exc)
        events = dict(plan.events)
        if events and self.settings.keep and self.settings.forces:
            # Through Salt's own events, the hook would keep the last good grains and pillar.
            # "notify" says that nobody waits for the answer, and None that nobody is to be told.
            forced: Request = {**self._request(plan), "keep": False, "notify": None}
            events[protocol.REQUEST] = protocol.stamped(forced, "")
        if events and not fire(self.opts, events.items()):
            log.debug("No minion daemon took the events of saltutil.%s", self.invocation.name)
        self._notify(trouble)
        return plan.result

    def _leave_to_the_hook(self, request: Request) -> bool:
        """Have the hook refresh, and tell the master when that ends. False if nothing is to do."""
        if not request["steps"]:
            return False
        request["notify"] = f"saltutil.{self.invocation.name}"
        if self.settings.forces:
            request["keep"] = False
        if self.settings.on_loop:  # Loading saltutil.py here has installed the hook.
            return fire(self.opts, [(protocol.REQUEST, protocol.stamped(request, ""))])
        self.deadline.restart()  # Without wait, a sync has no limit and uses up none.
        if self.daemon is None:
            return False
        self.daemon.handshake.ensure_hook(of_any_build=True)
        self.daemon.fire(request)
        return True

    # Telling others how it went.

    def _notify(self, cause: str | None) -> None:
        """Send the event of ``notify_master``, if that was given: a failure if there is a cause."""
        if not self.settings.notify:
            return
        functions = self.invocation.functions
        event = protocol.master_event(self.opts["id"], f"saltutil.{self.invocation.name}", cause)

        def send() -> bool:
            if "event.fire_master" not in functions:
                return False
            return bool(functions["event.fire_master"](event["data"], event["tag"]))

        try:
            if self.job.in_daemon:
                sent = fire(self.opts, [("fire_master", event)])
            else:
                sent = Deadline(max(self.deadline.left, 1)).run(send, "the master")
        except SaltException as exc:
            log.error("Sending %s: %s", event["tag"], exc)
            return
        if not sent:
            log.error("Could not send %s to the master", event["tag"])

    def _explained(self, exc: Exception) -> Failure | None:
        """Say whose fault an error is. None if it may be ours."""
        if isinstance(exc, CommandExecutionError):
            return Failure.of(exc)
        if isinstance(exc, SaltException):
            return Failure([Fault(f"{source_name(self.opts)}: {exc}")])
        if isinstance(exc, OSError):
            return Failure([Fault(f"this machine reports an error: {exc}")])
        return None

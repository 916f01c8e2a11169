"""The jobs that one minion needs, and what their returns mean.

Most minions need one waiting ``sync_all``. More jobs follow only on evidence that they must.

A plan is a generator: it yields a job, is sent the return, and ends with the minion's outcome. So
it publishes nothing itself, and one loop can take thousands of minions through their plans.
"""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Callable, Generator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from .arguments import Call, RolloutSettings
from .bus import Return
from .git import Use
from .served import Served
from .then import count_states, fault_of, is_unavailable, met_a_state_run

SALTUTIL = "_modules/saltutil.py"
STATES = "_states/saltutil_refresh.py"
_LONGEST_PAUSE = 4
# The lists of names in an answer that add up over a minion's jobs. A dry run has "modules" in
# place of "synced" and "removed".
_CHANGES = ("pillar", "grains", "modules", "synced", "removed", "needs_restart")

Status = Literal["live", "pending", "failed", "no_answer", "unfinished", "not_tried"]


class Outcome(NamedTuple):
    status: Status
    cause: str = ""
    suspects_push: bool = False  # Whether what was pushed may be the cause.
    jid: str | None = None  # The job whose return has more on the cause.
    is_down: bool = False  # Whether the minion has missed the first ping.

    def explained(self) -> str:
        return f"{self.cause}; see job {self.jid}" if self.jid else self.cause


class Job(NamedTuple):
    call: Call
    seconds: float  # How long it may run. With 0, for as long as the minion says that it does.
    is_sync: bool = True  # A sync ends itself when its time is up. A function of ``then`` does not.
    pause: float = 0  # Seconds to wait before it is published.


T = TypeVar("T")
Steps = Generator[Job, Return, T]


class _Ended(Exception):
    """The minion cannot go on."""

    def __init__(self, cause: str, status: Status = "failed", **details: Any) -> None:
        self.outcome = Outcome(status, cause, **details)


class Plan:
    """One minion's way through a rollout. Its attributes say what is known so far."""

    def __init__(self, settings: RolloutSettings, served: Served, now: Callable[[], float]) -> None:
        self.answered = False  # Whether its sync, or its dry run, went well.
        self.use: Use | None = None
        self.compared = False  # Whether the minion has shown which modules it synced.
        self.lacks_record = False  # Whether it had no last good rollout to judge the push against.
        self.queues_jobs = False  # Whether it has a process_count_max.
        self.masters: list[str] = []  # Those that gave it a pillar.
        self.then: list[dict[str, Any]] = [
            {"function": call.function, "passed": None} for call in settings.then
        ]
        self._changed: dict[str, set[str]] = collections.defaultdict(set)
        self._dropped: dict[str, set[str]] = {"pillar": set(), "grains": set()}
        self._notes: dict[str, Any] = {}  # From the latest answer.
        self._settings = settings
        self._served = served
        self._now = now
        self._deadline = now() + (settings.timeout or math.inf)
        # Otherwise the master's pillar cache could hide the push.
        self._fresh_pillar = {"clean_pillar_cache": True}

    def changes(self) -> dict[str, Any]:
        """Name all that has changed on the minion, also if it has failed afterwards."""
        changes = {kind: sorted(names) for kind, names in self._changed.items()}
        notes = {kind: note for kind, note in self._notes.items() if note}
        if any(self._dropped.values()):
            notes["dropped"] = {kind: sorted(keys) for kind, keys in self._dropped.items()}
        return {**changes, **notes}

    def steps(self) -> Steps[Outcome]:
        try:
            yield from self._sync()
            self.answered = True
            if self._settings.commit:
                yield from self._check_commit()
            if self._settings.test:
                return Outcome("pending")
            yield from self._run_then()
            return Outcome("live")
        except _Ended as ended:
            return ended.outcome

    # The sync, or its dry run.

    def _sync(self) -> Steps[None]:
        """Sync until the minion's modules are those that this master serves."""
        reply = yield from self._ask_to_sync()
        if is_unavailable("saltutil.pending", reply):
            raise _Ended("it has no saltutil.pending: its saltutil-wait is missing or too old")
        # Salt puts these words only before the error of a function that ran and refused. Asking
        # that minion for the function's arguments would load all of its modules, and a bad push
        # can end that job.
        may_reject_arguments = not reply.ok and not str(reply.value).startswith("ERROR: ")
        if may_reject_arguments and (yield from self._adapt()):
            reply = yield from self._ask_to_sync()

        pause = 1
        # A syndic's master, or a second one, may not have the push yet.
        while saltenvs := self._take(reply):
            if self._seconds_left() > pause:
                reply = yield from self._ask_to_sync(pause)
                pause = min(pause * 2, _LONGEST_PAUSE)
                # A repeat that has only run out of time says nothing new.
                if reply.ok or self._seconds_left() > 0:
                    continue
            raise _Ended(
                f"it is served other code: after {self._settings.timeout:g} s, its modules of "
                f"saltenv {', '.join(saltenvs)} still differ from those that this master serves"
            )

    def _ask_to_sync(self, pause: float = 0) -> Steps[Return]:
        settings = self._settings
        kwargs: dict[str, object] = {
            "served": self._served.digests_for_a_job(),
            "timeout": _whole_seconds(self._seconds_left() - pause, settings.timeout),
        }
        if settings.saltenv:
            kwargs["saltenv"] = settings.saltenv
        if settings.expect:
            kwargs["expect"] = settings.expect
        if settings.test:
            call = Call("saltutil.pending", kwargs={"kwarg": self._fresh_pillar, **kwargs})
        else:
            waiting = {"wait": True, "details": True, **self._fresh_pillar}
            call = Call("saltutil.sync_all", kwargs={**waiting, **kwargs})
        return (yield from self._ask(call, pause))

    def _take(self, reply: Return) -> list[str]:
        """Take in the return of a sync. Name the environments in which it had other code."""
        if not reply.ok and isinstance(reply.value, str):
            first_line = reply.value.strip().partition("\n")[0]
            cause = re.sub(r"^ERROR( executing '[\w.]+')?: ", "", first_line)
            could_not_begin = "in blackout mode" in cause or "saltutil-wait needs Python" in cause
            raise _Ended(cause, suspects_push=not could_not_begin)
        try:
            if reply.ok:
                return self._take_answer(reply.value)
        except (AttributeError, KeyError, TypeError, ValueError):
            pass  # A minion can return anything, and that must fail only itself.
        # Only an error's text is passed on. Data of an unknown shape could hold pillar values.
        raise _Ended(f"it returned an unexpected {type(reply.value).__name__}", suspects_push=True)

    def _take_answer(self, answer: Mapping[str, Any]) -> list[str]:
        """Read the ``details`` of a sync, or what is pending. The minion adds ``RolloutAnswer``."""
        code = answer.get("code", {})  # There is none with the option saltutil.stock_sync.
        digests = code.get("digests", {})
        differing = [env for env in digests if not self._served.agrees(env, digests[env])]
        if self._settings.test and differing:
            return differing  # What other code would change is of no interest.

        names = answer if self._settings.test else {**answer, **answer["changed"]}
        for kind, dropped in self._dropped.items():
            # A key that an earlier job dropped is back if this one has changed it.
            dropped.difference_update(map(str, names[kind]))
            dropped.update(map(str, answer.get("dropped", {}).get(kind, ())))
        for kind in _CHANGES:
            if kind in names:
                self._changed[kind].update(map(str, names[kind]))
        masters = answer.get("masters", {})
        self.masters = [name for name in masters if masters[name]["outcome"] == "fresh"]
        not_loaded = dict(answer.get("not_loaded", {}))
        newly = {*self._notes.get("newly_not_loaded", ()), *answer.get("newly_not_loaded", ())}
        self._notes = {
            "not_loaded": not_loaded,
            "newly_not_loaded": sorted(map(str, newly.intersection(not_loaded))),
            "broken": [str(name) for name in answer.get("broken", ())],
            "unreachable": [str(name) for name in masters if name not in self.masters],
        }
        self.lacks_record |= not answer.get("has_record", True)
        self.queues_jobs = answer.get("queues_jobs", False)
        if digests:
            options = _name(code.get("pillarenv")), _name(code.get("saltenv"))
            self.use = Use(tuple(map(str, digests)), *options)
            self.compared = True
        if unmet := answer.get("unmet"):
            raise _Ended(f"expect would be unmet: {'; '.join(unmet)}", suspects_push=True)
        return differing

    # A minion whose sync_all does not take our arguments.

    def _adapt(self) -> Steps[bool]:
        """See if the first job has failed for its arguments, and tell whether to try once more."""
        if self._seconds_left() <= 0:
            return False
        parameters = yield from self._sync_parameters()
        if not parameters:
            return False
        is_stock = "wait" not in parameters and not self._settings.test
        if is_stock:
            parameters = yield from self._deliver()
        # Salt 3006.0 and SUSE's builds lack it. This master has cleared its own cache anyway.
        if "clean_pillar_cache" not in parameters:
            self._fresh_pillar = {}
            return True
        return is_stock

    def _sync_parameters(self) -> Steps[list[str]]:
        """Name the arguments that the minion's ``sync_all`` takes, or none if it does not say."""
        reply = yield from self._ask(Call("sys.argspec", ["saltutil.sync_all"]))
        parameters = _under(reply.value, "saltutil.sync_all", "args")
        return parameters if isinstance(parameters, list) else []

    def _deliver(self) -> Steps[list[str]]:
        """Copy saltutil-wait to a stock minion. Name the arguments of its ``sync_all`` afterwards.

        A stock sync will not do. It installs the rest of the push before that is judged, or with a
        whitelist it deletes all other modules. So only our two main files are copied, and
        ``saltutil.py`` fetches its helpers by itself.
        """
        saltenv = yield from self._saltenv_to_deliver_from()
        # These are extension_modules, extmod_whitelist and extmod_blacklist, and none from pillar.
        own = dict.fromkeys(["wildcard", "omit_grains", "omit_pillar", "omit_master"], True)
        options = yield from self._deliver_by(Call("config.option", ["ext*mod*"], own))
        folder = _under(options, "extension_modules")
        if not folder or not _may_sync(options, "modules", "saltutil"):
            raise _Ended(
                "it lacks saltutil-wait, and its extmod_whitelist or extmod_blacklist keeps the "
                "module saltutil out"
            )

        def download(path: str, suffix: str = "") -> Steps[object]:
            places = [f"salt://{path}", f"{folder}/{path.removeprefix('_')}{suffix}"]
            options = {"saltenv": saltenv, "makedirs": True}
            return self._deliver_by(Call("cp.get_file", places, options))

        if self._served.has(saltenv, STATES) and _may_sync(options, "states", "saltutil_refresh"):
            yield from download(STATES)
            self._changed["synced"].add("states.saltutil_refresh")
        # By this cached copy, saltutil.py knows which environment has its helpers.
        cache = Call("cp.cache_file", [f"salt://{SALTUTIL}"], {"saltenv": saltenv})
        yield from self._deliver_by(cache)
        # It comes last, and by a rename: a download that breaks off would leave no saltutil at all.
        suffix = f".{self._served.rollout_id}.part"
        yield from download(SALTUTIL, suffix)
        target = f"{folder}/{SALTUTIL.removeprefix('_')}"
        moved = yield from self._ask(Call("file.move", [target + suffix, target]))

        # The move may fail because another rollout has come first, and its sync has deleted our
        # download. So only the minion's own answer counts.
        parameters = yield from self._sync_parameters()
        if "wait" in parameters:
            self._changed["synced"].add("modules.saltutil")
            return parameters
        if not moved.ok:
            raise _Ended("could not deliver saltutil-wait: file.move failed", jid=moved.jid)
        raise _Ended(f"it was given {SALTUTIL}, but its sync_all still does not take wait")

    def _saltenv_to_deliver_from(self) -> Steps[str]:
        """Another team's branch comes only as the last resort."""
        if self._served.has("base", SALTUTIL):
            return "base"
        own = yield from self._its_saltenvs()
        for saltenv in (*own, *self._served.environments):
            if self._served.has(saltenv, SALTUTIL):
                return saltenv
        raise _Ended(f"it lacks saltutil-wait, and the master serves no {SALTUTIL} to give it")

    def _deliver_by(self, call: Call) -> Steps[object]:
        reply = yield from self._ask(call)
        # Salt's cp functions fail by returning nothing.
        if not reply.ok or not reply.value:
            raise _Ended(f"could not deliver saltutil-wait: {call.function} failed", jid=reply.jid)
        return reply.value

    # What follows the sync.

    def _check_commit(self) -> Steps[None]:
        if self.use is None:  # With saltutil.stock_sync, its answer has named no environment.
            pillarenv = yield from self._ask(Call("config.option", ["pillarenv"]))
            saltenvs = yield from self._its_saltenvs()
            if not saltenvs:
                raise _Ended("commit cannot be checked: state.show_top fails there")
            self.use = Use(tuple(saltenvs), _name(pillarenv.value))
        for commit in self._settings.commit:
            if self._served.withholds(commit, self.use):
                raise _Ended(
                    f"it is not served commit {commit}, from saltenv "
                    f"{', '.join(self.use.saltenvs)} or as pillar; was it merged?"
                )

    def _its_saltenvs(self) -> Steps[list[str]]:
        """Name the environments that the minion would sync, or none if it cannot tell."""
        if self._settings.saltenv:
            return self._settings.saltenv.split(",")
        # It only reads, so it need not wait for a state run.
        at_once = {"queue": False, "concurrent": True}
        top = yield from self._ask(Call("state.show_top", kwargs=at_once))
        if not top.ok or not isinstance(top.value, Mapping):
            return []
        return [str(saltenv) for saltenv in top.value] or ["base"]

    def _run_then(self) -> Steps[None]:
        limit = self._settings.then_timeout
        deadline = self._now() + (limit or math.inf)

        def job(call: Call) -> Job:
            if self._now() >= deadline:
                raise _Ended(f"then_timeout={limit:g} had passed before {call.function} began")
            return Job(call, _whole_seconds(deadline - self._now(), limit), is_sync=False)

        for call, record in zip(self._settings.then, self.then, strict=True):
            reply = yield job(call)
            # Only Salt knows which of its state functions take queue, and this answer shows it.
            may_queue = call.function.startswith("state.") and "queue" not in call.kwargs
            if may_queue and met_a_state_run(reply):
                reply = yield job(call._replace(kwargs={**call.kwargs, "queue": True}))
            sources = functools.partial(self._served.sls, self._saltenvs_of(call))
            fault = fault_of(call, reply, sources)
            record.update(passed=not fault, jid=reply.jid)
            if states := count_states(reply.value, sources):
                record["states"] = states
            if reply.silence:
                cause = f"{call.function}: {reply.silence}; it may still run"
                # A push can stop a minion. At then_timeout, it may only have waited for its turn.
                raise _Ended(cause, "no_answer", suspects_push=self._now() < deadline)
            if fault:
                cause = f"{call.function} {fault.text}"
                raise _Ended(cause, suspects_push=fault.suspects_push, jid=reply.jid)

    def _saltenvs_of(self, call: Call) -> tuple[str, ...]:
        """Name the environments that a state run may have read. Its return does not say."""
        if saltenv := call.kwargs.get("saltenv"):
            return (str(saltenv),)
        return (*(self.use.saltenvs if self.use else ()), "base")

    # All jobs but those of ``then`` share the rollout's ``timeout``.

    def _seconds_left(self) -> float:
        return self._deadline - self._now()

    def _ask(self, call: Call, pause: float = 0) -> Steps[Return]:
        limit = self._settings.timeout
        if self._seconds_left() <= 0:
            raise _Ended(f"timed out after {limit:g} s, with another job still to run")
        reply = yield Job(call, _whole_seconds(self._seconds_left() - pause, limit), pause=pause)
        if reply.silence:
            raise _Ended(reply.silence, "no_answer", suspects_push=True)
        return reply


def _whole_seconds(left: float, limit: float) -> float:
    """Round the time that is left, so that minions which are about as far along share a job."""
    if not limit:
        return 0
    return min(max(math.ceil(left), 1), limit)


def _name(environment: object) -> str | None:
    """YAML may have read the name of an environment as a number."""
    return str(environment) if environment else None


def _under(value: object, *keys: str) -> Any:
    """Look into nested dictionaries, in a return that may be of any shape. None if it is not."""
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _may_sync(options: object, form: str, name: str) -> bool:
    """Tell whether the whitelist and the blacklist among a minion's *options* let a module in."""
    whitelist = _under(options, "extmod_whitelist", form)
    blacklist = _under(options, "extmod_blacklist", form)
    if isinstance(whitelist, (list, str)) and name not in whitelist:
        return False
    return not (isinstance(blacklist, (list, str)) and name in blacklist)

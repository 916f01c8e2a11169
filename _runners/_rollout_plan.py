"""The jobs that one minion needs, and what their returns mean. This file does no I/O.

A plan is a generator: it yields a job, is sent the reply, and returns the minion's outcome.
Most minions need one waiting ``sync_all``. More jobs follow only on evidence that they must.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

from ._rollout_arguments import Call, Settings
from ._rollout_replies import (
    Answer,
    Changes,
    Reply,
    cause_of,
    could_not_begin,
    is_fresh,
    is_unavailable,
    mapping_under,
    may_sync,
    met_a_state_run,
    name_under,
    names_under,
)
from ._rollout_then import count_states, fault_of

# A move to another environment can bring a grain that causes another move, but not for ever.
_MAX_SYNCS = 5
_UNSETTLED = f"its modules still changed after {_MAX_SYNCS} syncs; its top file does not settle"
_LONGEST_PAUSE = 4
_OVERRIDE = "_modules/saltutil.py"
_STATES = "_states/saltutil_refresh.py"
# The options extension_modules, extmod_whitelist and extmod_blacklist, and nothing from pillar.
_SYNC_OPTIONS = Call(
    "config.option",
    ["ext*mod*"],
    {"wildcard": True, "omit_grains": True, "omit_pillar": True, "omit_master": True},
)

Status = Literal["live", "pending", "failed", "no_answer", "unfinished", "not_tried"]


class Outcome(NamedTuple):
    status: Status
    cause: str = ""
    report: Mapping[str, object] | None = None
    suspects_push: bool = False  # Whether what was pushed may be the cause.
    jid: str | None = None  # The job whose return has more on the cause.
    is_down: bool = False  # Whether it has missed the roll call.

    def explained(self) -> str:
        return f"{self.cause}; see job {self.jid}" if self.jid else self.cause


class Job(NamedTuple):
    call: Call
    seconds: float  # How long it may run. With 0, for as long as the minion says that it does.
    is_sync: bool = True  # A sync ends itself when its time is up. A function of ``then`` does not.
    pause: float = 0  # Seconds to wait before it is published.


class Use(NamedTuple):
    """The environments that a minion takes its code and its pillar from."""

    saltenvs: tuple[str, ...]
    pillarenv: str | None = None  # None takes every pillar environment.
    own_saltenv: str | None = None  # The minion's option. An __env__ remote falls back on it.


class Served(Protocol):
    """What the master's file server holds."""

    environments: list[str]
    rollout_id: str  # It differs between rollouts that overlap.

    def has(self, saltenv: str, path: str) -> bool:
        """Tell whether the master serves a file."""

    def digests_for_a_job(self) -> dict[str, str]:
        """Give the digests of the environments that minions are likely to sync."""

    def agrees(self, saltenv: str, digest: str) -> bool:
        """Tell whether *digest* names the modules that the master serves in *saltenv*."""

    def sls(self, saltenvs: Sequence[str], name: str) -> str | None:
        """Give the source of an SLS in the first of *saltenvs* that has it."""

    def withheld_commit(self, use: Use) -> str | None:
        """Name a ``commit`` that is in a repository of *use*, but in none of its environments."""


T = TypeVar("T")
Steps = Generator[Job, Reply, T]


class _Ended(Exception):
    """The minion cannot go on."""

    def __init__(
        self,
        cause: str,
        status: Status = "failed",
        suspects_push: bool = False,
        jid: str | None = None,
    ) -> None:
        self.outcome = Outcome(status, cause, suspects_push=suspects_push, jid=jid)


class Plan:
    """One minion's way through a rollout. Its attributes say what is known so far."""

    def __init__(self, settings: Settings, served: Served, now: Callable[[], float]) -> None:
        self.answered = False  # Whether its sync, or its dry run, went well.
        self.use: Use | None = None
        self.compared = False  # Whether the minion has shown which modules it synced.
        self.may_lack_modules = False  # Whether its release may have missed a move.
        self.lacks_record = False  # Whether it had no last good rollout to judge the push against.
        self.queues_jobs = False  # Whether it has a process_count_max.
        self.masters: list[str] = []  # Those that gave it a pillar.
        self.then: list[dict[str, object]] = [
            {"function": call.function, "passed": None} for call in settings.then
        ]
        self.changes = Changes()
        self._settings = settings
        self._served = served
        self._now = now
        self._deadline = now() + (settings.timeout or math.inf)
        self._parameters: list[str] = []  # Those of the minion's sync_all, once it has been asked.

    def steps(self) -> Steps[Outcome]:
        try:
            if self._settings.test:
                yield from self._dry_run()
            else:
                yield from self._go_live()
            self.answered = True
            if self._settings.commit:
                yield from self._check_commit()
            if self._settings.test:
                return Outcome("pending", report=self.changes.report())
            yield from self._run_then()
            return Outcome("live", report=self.changes.report())
        except _Ended as ended:
            return ended.outcome

    def _dry_run(self) -> Steps[None]:
        reply = yield from self._timed(self._pending())
        if not reply.ok and is_unavailable("saltutil.pending", reply):
            raise _Ended("it has no saltutil.pending: its saltutil-wait is missing or too old")
        if not reply.ok and (yield from self._takes_less()):
            reply = yield from self._timed(self._pending())
        answer = yield from self._until_served(self._pending, reply, lambda answer: None)
        self.changes.add_pending(answer)
        if unmet := names_under(answer, "unmet"):
            raise _Ended(f"expect would be unmet: {'; '.join(unmet)}", suspects_push=True)

    def _go_live(self) -> Steps[None]:
        reply = yield from self._timed(self._sync())
        if not reply.ok and (yield from self._takes_less()):
            if not self._takes("served") and not (yield from self._sync_older()):
                return
            reply = yield from self._timed(self._sync())

        answer = yield from self._until_served(self._sync, reply, self.changes.add_sync)
        # Release 3.0 follows a move in the top file only in a sync that changes a file.
        code = mapping_under(answer, "code")
        has_followed = code.get("follows_top") or code.get("changed")
        self.may_lack_modules = self.compared and not has_followed and self._may_have_moved(answer)

    def _may_have_moved(self, answer: Answer) -> bool:
        """Tell whether the top file may choose other environments by the new pillar or grains."""
        if self._settings.saltenv or len(self._served.environments) < 2:
            return False
        return bool(
            names_under(answer["changed"], "pillar") or names_under(answer["changed"], "grains")
        )

    def _until_served(
        self, call: Callable[[], Call], reply: Reply, take: Callable[[Answer], None]
    ) -> Steps[Answer]:
        """Repeat *call* until an answer shows this master's code. *take* gets each answer."""
        pause = 1
        while True:
            answer = _answer(reply)
            take(answer)
            self._note_masters(answer)
            self.lacks_record |= answer.get("has_record") is False
            self.queues_jobs = bool(answer.get("queues_jobs"))
            saltenvs = self._other_code(answer)
            if not saltenvs:
                return answer
            if self._seconds_left() > pause:
                reply = yield from self._timed(call(), pause)
                pause = min(pause * 2, _LONGEST_PAUSE)
                # A repeat that has only run out of time says nothing new.
                if reply.ok or self._seconds_left() > 0:
                    continue
            raise _Ended(
                f"it is served other code: after {self._settings.timeout:g} s, its modules of "
                f"saltenv {', '.join(saltenvs)} still differ from those that this master serves"
            )

    def _note_masters(self, answer: Answer) -> None:
        masters = mapping_under(answer, "masters")
        self.masters = [name for name in masters if is_fresh(masters[name])]

    def _other_code(self, answer: Answer) -> list[str]:
        """Note where the minion takes its code from, and name the environments that differ."""
        if "code" not in answer:
            return []
        code = mapping_under(answer, "code")
        digests = mapping_under(code, "digests")
        self.use = Use(tuple(digests), name_under(code, "pillarenv"), name_under(code, "saltenv"))
        self.compared = True
        return [env for env in digests if not self._served.agrees(env, str(digests[env]))]

    def _takes_less(self) -> Steps[bool]:
        """Tell whether the minion's sync lacks an argument that the first job has passed."""
        is_older = yield from self._is_older()
        return is_older or not self._takes("clean_pillar_cache")

    def _is_older(self) -> Steps[bool]:
        """Tell whether the minion has stock Salt's sync, or one of a release without digests."""
        if self._seconds_left() <= 0:
            return False
        reply = yield from self._ask(Call("sys.argspec", ["saltutil.sync_all"]))
        self._parameters = names_under(mapping_under(reply.value, "saltutil.sync_all"), "args")
        return not self._takes("served")

    def _takes(self, argument: str) -> bool:
        """Assume that the minion's sync takes *argument*, until its signature shows otherwise."""
        # Only on positive evidence: an older sync would install what a waiting one has refused.
        return not self._parameters or argument in self._parameters

    def _sync_older(self) -> Steps[bool]:
        """Take an older minion as far as it can go, and tell whether that has upgraded it."""
        if "wait" not in self._parameters:
            yield from self._deliver()
            if not (yield from self._is_older()):
                return True
            if "wait" not in self._parameters:
                raise _Ended(f"it was given {_OVERRIDE}, but its sync_all still does not take wait")
        # 1.0.0 refuses expect, and 2.0.0 spends all of its time on one that only a move can meet.
        call = _without_expect(self._sync())
        for _ in range(_MAX_SYNCS):
            reply = yield from self._timed(call)
            if not reply.ok and self._seconds_left() > 0:
                # Where such a sync fails, it may have cured the cause: a broken pillar, for one.
                if not (yield from self._is_older()):
                    return True
                reply = yield from self._timed(call)
            answer = _answer(reply)
            self.changes.add_sync(answer)
            if _has_new_code(answer) and not (yield from self._is_older()):
                return True
            if not self._may_have_moved(answer):
                break
        else:
            raise _Ended(_UNSETTLED, suspects_push=True)
        if self._settings.expect:
            answer = _answer((yield from self._timed(self._sync())))
            self.changes.add_sync(answer)
        self._note_masters(answer)
        return False

    def _check_commit(self) -> Steps[None]:
        self.use = self.use or (yield from self._ask_for_its_use())
        if commit := self._served.withheld_commit(self.use):
            raise _Ended(
                f"it is not served commit {commit}, from saltenv {', '.join(self.use.saltenvs)} "
                "or as pillar; was it merged?"
            )

    def _ask_for_its_use(self) -> Steps[Use]:
        """Find the environments of an older release, which does not name them in its answer."""
        pillarenv = yield from self._ask(Call("config.option", ["pillarenv"]))
        saltenvs = yield from self._its_saltenvs()
        if not saltenvs:
            raise _Ended("commit cannot be checked: state.show_top fails there")
        return Use(tuple(saltenvs), str(pillarenv.value or "") or None)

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

    def _deliver(self) -> Steps[None]:
        """Copy saltutil-wait to a stock minion. ``saltutil.py`` fetches its helpers by itself.

        A stock sync will not do. It installs the rest of the push before that is judged, or with
        a whitelist deletes all other modules.
        """
        saltenv = yield from self._find_the_override()
        options = yield from self._deliver_by(_SYNC_OPTIONS)
        folder = name_under(options, "extension_modules")
        if not folder or not may_sync(options, "modules", "saltutil"):
            raise _Ended(
                "it lacks saltutil-wait, and its extmod_whitelist or extmod_blacklist keeps the "
                "module saltutil out"
            )

        def download(path: str, target: str) -> Call:
            arguments = {"saltenv": saltenv, "makedirs": True}
            return Call("cp.get_file", [f"salt://{path}", target], arguments)

        if self._served.has(saltenv, _STATES) and may_sync(options, "states", "saltutil_refresh"):
            yield from self._deliver_by(download(_STATES, f"{folder}/states/saltutil_refresh.py"))
            self.changes.add_names("synced", ["states.saltutil_refresh"])
        # By this cached copy, saltutil.py knows which environment has its helpers.
        cache = Call("cp.cache_file", [f"salt://{_OVERRIDE}"], {"saltenv": saltenv})
        yield from self._deliver_by(cache)
        # It comes last, and by a rename: a download that breaks off would leave no saltutil at all.
        target = f"{folder}/modules/saltutil.py"
        part = f"{target}.{self._served.rollout_id}.part"
        yield from self._deliver_by(download(_OVERRIDE, part))
        moved = yield from self._ask(Call("file.move", [part, target]))
        if not moved.ok:
            # Another rollout may have come first, and its sync has then deleted our download.
            yield from self._is_older()
            if "wait" not in self._parameters:
                raise _undelivered("file.move", moved)
        self.changes.add_names("synced", ["modules.saltutil"])

    def _find_the_override(self) -> Steps[str]:
        """Choose where to deliver from. Another team's branch comes only as the last resort."""
        if self._served.has("base", _OVERRIDE):
            return "base"
        own = yield from self._its_saltenvs()
        for saltenv in (*own, *self._served.environments):
            if self._served.has(saltenv, _OVERRIDE):
                return saltenv
        raise _Ended(f"it lacks saltutil-wait, and the master serves no {_OVERRIDE} to give it")

    def _deliver_by(self, call: Call) -> Steps[object]:
        reply = yield from self._ask(call)
        # Salt's cp functions fail by returning nothing.
        if not reply.ok or not reply.value:
            raise _undelivered(call.function, reply)
        return reply.value

    def _run_then(self) -> Steps[None]:
        deadline = self._now() + (self._settings.then_timeout or math.inf)
        for call, record in zip(self._settings.then, self.then, strict=True):
            reply = yield self._then_job(call, deadline)
            # Only Salt knows which of its state functions take queue, and this answer shows it.
            may_queue = call.function.startswith("state.") and "queue" not in call.kwargs
            if may_queue and met_a_state_run(reply):
                queued = call._replace(kwargs={**call.kwargs, "queue": True})
                reply = yield self._then_job(queued, deadline)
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
        if saltenv := name_under(call.kwargs, "saltenv"):
            return (saltenv,)
        return (*(self.use.saltenvs if self.use else ()), "base")

    def _then_job(self, call: Call, deadline: float) -> Job:
        limit = self._settings.then_timeout
        left = deadline - self._now()
        if left <= 0:
            raise _Ended(f"then_timeout={limit:g} had passed before {call.function} began")
        return Job(call, _whole_seconds(left, limit), is_sync=False)

    def _sync(self) -> Call:
        waiting = {"wait": True, "details": True, **self._fresh_pillar()}
        return Call("saltutil.sync_all", kwargs={**waiting, **self._choices()})

    def _pending(self) -> Call:
        # By the master's pillar cache, a change that the real rollout brings would look like none.
        return Call("saltutil.pending", kwargs={"kwarg": self._fresh_pillar(), **self._choices()})

    def _fresh_pillar(self) -> dict[str, object]:
        # Salt 3006.0 and SUSE's builds lack it. This master has cleared its own cache anyway.
        if not self._takes("clean_pillar_cache"):
            return {}
        return {"clean_pillar_cache": True}

    def _choices(self) -> dict[str, object]:
        choices: dict[str, object] = {}
        if self._takes("served"):
            choices["served"] = self._digests()
        if self._settings.saltenv:
            choices["saltenv"] = self._settings.saltenv
        if self._settings.expect:
            choices["expect"] = self._settings.expect
        return choices

    def _digests(self) -> dict[str, str]:
        return self._served.digests_for_a_job()

    def _seconds_left(self) -> float:
        return self._deadline - self._now()

    def _timed(self, call: Call, pause: float = 0) -> Steps[Reply]:
        """Run a function that takes the time that is left as its ``timeout``."""
        seconds = _whole_seconds(self._seconds_left() - pause, self._settings.timeout)
        timed = call._replace(kwargs={**call.kwargs, "timeout": seconds})
        return (yield from self._ask(timed, pause))

    def _ask(self, call: Call, pause: float = 0) -> Steps[Reply]:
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


def _without_expect(call: Call) -> Call:
    names = [name for name in call.kwargs if name != "expect"]
    return call._replace(kwargs={name: call.kwargs[name] for name in names})


def _has_new_code(answer: Answer) -> bool:
    return bool(names_under(answer, "synced") or names_under(answer, "removed"))


def _answer(reply: Reply) -> Answer:
    """Return the ``details`` of a sync, or what is pending. Anything else ends the minion."""
    if reply.ok and isinstance(reply.value, Mapping):
        keys = reply.value.keys()
        if keys >= {"changed", "synced", "removed"} or keys >= {"pillar", "grains", "modules"}:
            return reply.value
    cause = cause_of(reply)
    raise _Ended(cause, suspects_push=not could_not_begin(cause))


def _undelivered(function: str, reply: Reply) -> _Ended:
    return _Ended(f"could not deliver saltutil-wait: {function} failed", jid=reply.jid)

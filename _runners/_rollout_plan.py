"""The jobs that one minion needs, and what their returns mean. This file does no I/O.

Most minions need one waiting ``sync_all``. More jobs follow only on evidence that they must.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

from ._rollout_answer import Answer, Changes, read_answer
from ._rollout_arguments import Call, RolloutSettings
from ._rollout_delivery import Delivery, sync_parameters
from ._rollout_replies import (
    Reply,
    cause_of,
    could_not_begin,
    is_unavailable,
    may_reject_arguments,
    met_a_state_run,
    name_under,
)
from ._rollout_steps import Ended, FileServer, MinionJob, MinionOutcome, Steps, Use
from ._rollout_then import count_states, fault_of

_LONGEST_PAUSE = 4
_TOO_OLD = (
    "its saltutil-wait is older than 3.0. Upgrade it with 'saltutil.sync_all wait=False', and roll "
    "out again"
)


class Plan:
    """One minion's way through a rollout. Its attributes say what is known so far."""

    def __init__(
        self, settings: RolloutSettings, served: FileServer, now: Callable[[], float]
    ) -> None:
        self.answered = False  # Whether its sync, or its dry run, went well.
        self.use: Use | None = None
        self.compared = False  # Whether the minion has shown which modules it synced.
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
        self._fresh_pillar = {"clean_pillar_cache": True}

    def steps(self) -> Steps[MinionOutcome]:
        try:
            if self._settings.test:
                yield from self._dry_run()
            else:
                yield from self._go_live()
            self.answered = True
            if self._settings.commit:
                yield from self._check_commit()
            if self._settings.test:
                return MinionOutcome("pending", report=self.changes.report())
            yield from self._run_then()
            return MinionOutcome("live", report=self.changes.report())
        except Ended as ended:
            return ended.outcome

    def _dry_run(self) -> Steps[None]:
        reply = yield from self._timed(self._pending())
        if not reply.ok and is_unavailable("saltutil.pending", reply):
            raise Ended("it has no saltutil.pending: its saltutil-wait is missing or too old")
        if may_reject_arguments(reply) and (yield from self._adapt()):
            reply = yield from self._timed(self._pending())
        answer = yield from self._until_served(self._pending, reply, lambda answer: None)
        self.changes.add(answer)
        if answer.unmet:
            raise Ended(f"expect would be unmet: {'; '.join(answer.unmet)}", suspects_push=True)

    def _go_live(self) -> Steps[None]:
        reply = yield from self._timed(self._sync())
        if may_reject_arguments(reply) and (yield from self._adapt()):
            reply = yield from self._timed(self._sync())
        yield from self._until_served(self._sync, reply, self.changes.add)

    def _adapt(self) -> Steps[bool]:
        """See if the first job has failed for its arguments, and tell whether to try once more."""
        if self._seconds_left() <= 0:
            return False
        parameters = yield from sync_parameters(self._ask)
        if not parameters:
            return False
        is_stock = "wait" not in parameters
        if is_stock and not self._settings.test:
            delivery = Delivery(self._served, self._ask, self.changes)
            parameters = yield from delivery.steps(self._its_saltenvs)
        if "served" not in parameters:
            raise Ended(_TOO_OLD)
        # Salt 3006.0 and SUSE's builds lack it. This master has cleared its own cache anyway.
        if "clean_pillar_cache" not in parameters:
            self._fresh_pillar = {}
            return True
        return is_stock

    def _until_served(
        self, call: Callable[[], Call], reply: Reply, take: Callable[[Answer], None]
    ) -> Steps[Answer]:
        """Repeat *call* until an answer shows this master's code. *take* gets each answer."""
        pause = 1
        while True:
            answer = _answer(reply)
            take(answer)
            self._learn(answer)
            digests = answer.digests
            saltenvs = [env for env in digests if not self._served.agrees(env, str(digests[env]))]
            if not saltenvs:
                return answer
            if self._seconds_left() > pause:
                reply = yield from self._timed(call(), pause)
                pause = min(pause * 2, _LONGEST_PAUSE)
                # A repeat that has only run out of time says nothing new.
                if reply.ok or self._seconds_left() > 0:
                    continue
            raise Ended(
                f"it is served other code: after {self._settings.timeout:g} s, its modules of "
                f"saltenv {', '.join(saltenvs)} still differ from those that this master serves"
            )

    def _learn(self, answer: Answer) -> None:
        self.masters = answer.fresh_masters
        self.lacks_record |= not answer.has_record
        self.queues_jobs = answer.queues_jobs
        if answer.digests:
            self.use = Use(tuple(answer.digests), answer.pillarenv, answer.saltenv)
            self.compared = True

    def _check_commit(self) -> Steps[None]:
        self.use = self.use or (yield from self._ask_for_its_use())
        if commit := self._served.withheld_commit(self.use):
            raise Ended(
                f"it is not served commit {commit}, from saltenv {', '.join(self.use.saltenvs)} "
                "or as pillar; was it merged?"
            )

    def _ask_for_its_use(self) -> Steps[Use]:
        """Find the environments of a minion with ``saltutil.stock_sync``. Its answer has none."""
        pillarenv = yield from self._ask(Call("config.option", ["pillarenv"]))
        saltenvs = yield from self._its_saltenvs()
        if not saltenvs:
            raise Ended("commit cannot be checked: state.show_top fails there")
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
                raise Ended(cause, "no_answer", suspects_push=self._now() < deadline)
            if fault:
                cause = f"{call.function} {fault.text}"
                raise Ended(cause, suspects_push=fault.suspects_push, jid=reply.jid)

    def _saltenvs_of(self, call: Call) -> tuple[str, ...]:
        """Name the environments that a state run may have read. Its return does not say."""
        if saltenv := name_under(call.kwargs, "saltenv"):
            return (saltenv,)
        return (*(self.use.saltenvs if self.use else ()), "base")

    def _then_job(self, call: Call, deadline: float) -> MinionJob:
        limit = self._settings.then_timeout
        left = deadline - self._now()
        if left <= 0:
            raise Ended(f"then_timeout={limit:g} had passed before {call.function} began")
        return MinionJob(call, _whole_seconds(left, limit), is_sync=False)

    def _sync(self) -> Call:
        waiting = {"wait": True, "details": True, **self._fresh_pillar}
        return Call("saltutil.sync_all", kwargs={**waiting, **self._choices()})

    def _pending(self) -> Call:
        # By the master's pillar cache, a change that the real rollout brings would look like none.
        return Call("saltutil.pending", kwargs={"kwarg": self._fresh_pillar, **self._choices()})

    def _choices(self) -> dict[str, object]:
        choices: dict[str, object] = {"served": self._served.digests_for_a_job()}
        if self._settings.saltenv:
            choices["saltenv"] = self._settings.saltenv
        if self._settings.expect:
            choices["expect"] = self._settings.expect
        return choices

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
            raise Ended(f"timed out after {limit:g} s, with another job still to run")
        reply = yield MinionJob(
            call, _whole_seconds(self._seconds_left() - pause, limit), pause=pause
        )
        if reply.silence:
            raise Ended(reply.silence, "no_answer", suspects_push=True)
        return reply


def _whole_seconds(left: float, limit: float) -> float:
    """Round the time that is left, so that minions which are about as far along share a job."""
    if not limit:
        return 0
    return min(max(math.ceil(left), 1), limit)


def _answer(reply: Reply) -> Answer:
    """Return the minion's answer. Any other reply ends its plan."""
    if reply.ok and (answer := read_answer(reply.value)):
        return answer
    cause = cause_of(reply)
    raise Ended(cause, suspects_push=not could_not_begin(cause))

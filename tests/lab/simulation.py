"""The runner's decisions, driven by simulated minions on a simulated clock."""

import heapq
import itertools
import types
from typing import NamedTuple

import salt.config

from _runners._saltutil_rollout.arguments import Call, parse
from _runners._saltutil_rollout.bus import Return
from _runners._saltutil_rollout.fleet import Fleet
from _runners._saltutil_rollout.plan import Plan
from _runners._saltutil_rollout.report import Report

PING = Call("test.ping")


class Served(NamedTuple):
    """A master whose digest of every environment is "new"."""

    environments: list
    with_override: tuple = ("base",)
    sources: tuple = ()  # Pairs of an SLS's name and its source.
    rollout_id: str = "one"

    def sls(self, saltenvs, name):
        return dict(self.sources).get(name)

    def withholds(self, commit, use):
        return "pinned" in use.saltenvs

    def learn(self, saltenv):
        pass

    def has(self, saltenv, path):
        return saltenv in self.with_override

    def digests_for_a_job(self):
        return {"base": "new"}

    def agrees(self, saltenv, digest):
        return digest == "new"


ONE_ENVIRONMENT = Served(["base"])
TWO_ENVIRONMENTS = Served(["base", "prod"])


class Answer(NamedTuple):
    value: object
    ok: bool = True
    seconds: float = 1


def details(pillar=(), synced=(), removed=(), digest="new", **more):
    """Make the answer of a sync. Without a *digest*, it is that of saltutil.stock_sync."""
    changed = {"pillar": list(pillar), "grains": []}
    if digest:
        more["code"] = {"digests": {"base": digest}}
    return {"changed": changed, "synced": list(synced), "removed": list(removed), **more}


class SimulatedBus:
    """*answer* is called with a minion and a call. None stands for silence."""

    def __init__(self, minions, answer):
        self.minions = minions
        self.answer = answer
        self.time = 0.0
        self.publishes = 0
        self._coming = []
        self._order = itertools.count()

    def now(self):
        return self.time

    def publish(self, target, tgt_type, call):
        self.publishes += 1
        jid = str(self.publishes)
        for minion in target if tgt_type == "list" else self.minions:
            if answer := self.answer(minion, call):
                self.send(answer.seconds, Return(jid, minion, answer.ok, answer.value))
        return jid

    def send(self, seconds, heard):
        heapq.heappush(self._coming, (self.time + seconds, next(self._order), heard))

    def receive(self, seconds):
        self.time = min([self.time + seconds, *(first[0] for first in self._coming[:1])])
        returns = []
        while self._coming and self._coming[0][0] <= self.time:
            returns.append(heapq.heappop(self._coming)[-1])
        return returns


def target(minions):
    ping = "*", "glob", PING
    return types.SimpleNamespace(
        ping=ping, expected=minions, is_question=False, keys=set(minions), syndics=set()
    )


def simulate(bus, served=ONE_ENVIRONMENT, on_end=lambda *_: None, until=lambda: False, **arguments):
    """Run a rollout over *bus*, with Salt's default waits, and return its fleet."""
    settings = parse(["*"], arguments)
    fleet = Fleet(salt.config.DEFAULT_MASTER_OPTS, settings, bus, target(bus.minions))
    fleet.on_end = lambda minion, outcome: on_end(minion, outcome, fleet)
    fleet.run(lambda minion: Plan(settings, served, bus.now), until)
    return fleet


def result(outcomes, plans, arguments=(), **known):
    """Build the result of a rollout that has ended so."""
    report = Report()
    report.settings = parse(["*"], dict(arguments))
    vars(report).update(outcomes=outcomes, plans=plans, **known)
    return report.result()

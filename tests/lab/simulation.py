"""The runner's decisions, driven by simulated minions on a simulated clock."""

import heapq
import itertools
from typing import NamedTuple

from _runners._rollout_arguments import parse
from _runners._rollout_fleet import Fleet, Patience, Published, Return
from _runners._rollout_plan import Served

ONE_ENVIRONMENT = Served(["base"], "base")
TWO_ENVIRONMENTS = Served(["base", "prod"], "base")


class Answer(NamedTuple):
    value: object
    ok: bool = True
    seconds: float = 1


def details(pillar=(), synced=(), removed=(), **more):
    changed = {"pillar": list(pillar), "grains": []}
    return {"changed": changed, "synced": list(synced), "removed": list(removed), **more}


class SimulatedBus:
    """*answer* is called with a minion, a function and its arguments. None stands for silence."""

    def __init__(self, minions, answer):
        self.minions, self.answer, self.time, self.publishes = minions, answer, 0.0, 0
        self._coming, self._order = [], itertools.count()

    def now(self):
        return self.time

    def publish(self, target, tgt_type, function, arguments):
        self.publishes += 1
        jid, minions = str(self.publishes), target if tgt_type == "list" else self.minions
        for minion in minions:
            if answer := self.answer(minion, function, arguments):
                returned = Return(jid, minion, answer.ok, answer.value)
                arrival = self.time + answer.seconds
                heapq.heappush(self._coming, (arrival, next(self._order), returned))
        return Published(jid, list(minions))

    def receive(self, seconds):
        self.time = min([self.time + seconds, *(first[0] for first in self._coming[:1])])
        returns = []
        while self._coming and self._coming[0][0] <= self.time:
            returns.append(heapq.heappop(self._coming)[-1])
        return returns


def simulate(bus, served=ONE_ENVIRONMENT, on_end=lambda *_: None, until=lambda: False, **arguments):
    """Run a rollout over *bus*, with Salt's default waits, and return its fleet."""
    fleet = Fleet(parse(["*"], arguments), bus, Patience(15, 10), on_end)
    fleet.run(served, until)
    return fleet

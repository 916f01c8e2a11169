"""The hook's queue, over random interleavings of requests, answers, failures and timers."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from _modules._saltutil_daemon_connection import Queue


class World:
    """A master with a rising counter, and a minion that stores what each run brings back."""

    def __init__(self):
        self.clock = itertools.count(1)
        self.source = self.live = self.promised = 0
        self.timers, self.stages, self.started, self.unanswered = [], {}, {}, set()
        self.most_at_once = 0
        self.queue = Queue(self.start, lambda seconds, action: self.timers.append(action))

    def start(self, run):
        self.started[run] = next(self.clock)
        self.stages[run] = ("sent", None)
        self.most_at_once = max(self.most_at_once, len(self.stages))

    def request(self, flags):
        self.source += 1
        wanted, asked = self.source, next(self.clock)
        self.unanswered.add(asked)

        def answer(outcome):
            run, fresh = outcome
            self.unanswered.remove(asked)  # raises on a second answer
            assert self.started[run] > asked
            assert flags <= run.flags
            if fresh:
                self.promised = max(self.promised, wanted)

        self.queue.submit(flags, answer)

    def step(self, run, fail=False):
        stage, value = self.stages.pop(run)
        if fail or stage == "stored":
            self.queue.finish(run, (run, not fail))
        elif stage == "sent":
            self.stages[run] = ("compiled", self.source)
        elif self.queue.claim(run):
            self.live, self.stages[run] = value, ("stored", None)


flags = st.sets(st.sampled_from(["clean_cache", "force_refresh"]))
kinds = st.sampled_from(["request", "request", "step", "step", "step", "fail", "timer"])
actions = st.lists(st.tuples(kinds, st.integers(0, 5), flags), min_size=20, max_size=60)


def play(actions):
    world = World()
    for kind, index, flags in actions:
        if kind == "request":
            world.request(flags)
        elif kind == "timer" and world.timers:
            world.timers.pop(-1 - index % len(world.timers) // 3)()
        elif kind != "timer" and world.stages:
            world.step(
                sorted(world.stages, key=world.started.get)[index % len(world.stages)],
                kind == "fail",
            )
        assert world.live >= world.promised
    while world.stages:
        world.step(max(world.stages, key=world.started.get))
        assert world.live >= world.promised
    return world


@settings(max_examples=200)
@given(actions)
def test_a_success_is_never_undone_and_everyone_is_answered(actions):
    world = play(actions)
    assert (world.unanswered, world.queue.waiting) == (set(), 0)


@settings(max_examples=50)
@given(actions)
def test_runs_overlap_only_after_the_patience_has_run_out(actions):
    assert play([action for action in actions if action[0] != "timer"]).most_at_once <= 1


def test_a_burst_costs_two_runs():
    assert len(play([("request", 0, set())] * 12).started) == 2

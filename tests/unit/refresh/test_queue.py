"""The hook's queue, over random interleavings of arrivals, timeouts, outcomes and timers."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from _modules._saltutil_protocol import FAILED, FRESH, UNREACHABLE, Outcome
from _modules._saltutil_queue import Mode, Policy, Queue, Waiter

pytestmark = pytest.mark.one_line(3008)

PLAIN = Policy(Mode.PLAIN)
WAITING = Policy(Mode.STAGED, strict=True)
POLICIES = [
    PLAIN,
    PLAIN._replace(clean_cache=True),
    Policy(Mode.KEEPING, strict=True),
    Policy(Mode.CHECKED, strict=True),
    WAITING,
    WAITING._replace(force_refresh=True),
    WAITING._replace(conditions=frozenset("a")),
    WAITING._replace(conditions=frozenset("b")),
]
# What a compile can bring: nothing, a broken pillar, or one that meets these guards.
PILLARS = [None, "broken", "", "a", "b", "ab", "ab"]


def refuses(policy, pillar):
    if pillar == "broken":
        return policy.mode >= Mode.KEEPING
    return not policy.conditions <= set(pillar)


class Caller:
    def __init__(self, policy, asked, wanted):
        self.policy, self.asked, self.wanted = policy, asked, wanted
        self.has_left = False
        self.answered = False


class World:
    """A master with a rising counter, and a minion that stores what each run brings back."""

    def __init__(self):
        self.clock = itertools.count(1)
        self.source = self.live = self.promised = 0
        self.timers, self.stages, self.started, self.callers = [], {}, {}, []
        self.most_at_once = 0
        self.ending = None  # The run that is answering, its pillar, and whether that was stored.
        self.queue = Queue(self.start, lambda seconds, action: self.timers.append(action))

    def start(self, run):
        self.started[run] = next(self.clock)
        self.stages[run] = ("sent", None, None)
        self.most_at_once = max(self.most_at_once, len(self.stages))

    def request(self, policy):
        self.source += 1
        caller = Caller(policy, next(self.clock), self.source)
        self.callers.append(caller)
        waiter = Waiter(
            policy, lambda outcome: self.check(caller, outcome), lambda: caller.has_left
        )
        self.queue.submit(waiter)

    def time_out(self, index):
        # Nobody waits for a plain refresh, so nobody gives it up.
        waiting = [
            each for each in self.callers if each.policy.mode > Mode.PLAIN and not each.answered
        ]
        if waiting:
            waiting[index % len(waiting)].has_left = True

    def check(self, caller, outcome):
        """A caller that still waits gets just what it would have got alone from this pillar."""
        assert not caller.answered
        caller.answered = True
        if caller.has_left:
            return
        run, pillar, stored = self.ending
        policy = caller.policy
        assert self.started[run] > caller.asked
        assert run.began_with.clean_cache >= policy.clean_cache
        assert run.began_with.force_refresh >= policy.force_refresh
        assert stored == (pillar is not None and not refuses(policy, pillar))
        if outcome.outcome == FRESH:
            self.promised = max(self.promised, caller.wanted)
        else:
            # A staged caller's failure has changed nothing. Anybody else has had its reload.
            assert run.began_with.is_staged == policy.is_staged

    def step(self, run, pillar):
        stage, value, compiled = self.stages.pop(run)
        if stage == "stored":
            self.end(run, compiled, True, FAILED if compiled == "broken" else FRESH)
        elif pillar is None:
            self.end(run, None, False, UNREACHABLE)
        elif stage == "sent":
            self.stages[run] = ("compiled", self.source, pillar)
        elif self.queue.claim(run):
            self.decide(run, value, compiled)

    def decide(self, run, value, pillar):
        policy = run.policy_now()
        present = [each.policy for each in run.waiters if not each.has_left()]
        if present and all(map(run.began_with.covers, present)):
            assert refuses(policy, pillar) == any(refuses(each, pillar) for each in present)
        if refuses(policy, pillar):
            self.end(run, pillar, False, FAILED)
        else:
            self.live = value
            self.stages[run] = ("stored", None, pillar)

    def end(self, run, pillar, stored, outcome):
        self.ending = run, pillar, stored
        self.queue.finish(run, Outcome(outcome))


kinds = st.sampled_from(["request", "request", "step", "step", "step", "step", "leave", "timer"])
action = st.tuples(kinds, st.integers(0, 5), st.sampled_from(POLICIES), st.sampled_from(PILLARS))
actions = st.lists(action, min_size=20, max_size=60)


def play(actions, last_pillar="ab"):
    world = World()
    for kind, index, policy, pillar in actions:
        if kind == "request":
            world.request(policy)
        elif kind == "leave":
            world.time_out(index)
        elif kind == "timer" and world.timers:
            world.timers.pop(-1 - index % len(world.timers) // 3)()
        elif kind == "step" and world.stages:
            runs = sorted(world.stages, key=world.started.get)
            world.step(runs[index % len(runs)], pillar)
        assert world.live >= world.promised
    while world.stages:
        world.step(max(world.stages, key=world.started.get), last_pillar)
        assert world.live >= world.promised
    return world


@settings(max_examples=300)
@given(actions, st.sampled_from(PILLARS))
def test_no_caller_gets_less_than_alone_and_no_success_is_undone(actions, last_pillar):
    world = play(actions, last_pillar)
    assert all(caller.answered for caller in world.callers) and not world.queue.waiting


@settings(max_examples=50)
@given(actions)
def test_runs_overlap_only_after_the_patience_has_run_out(actions):
    assert play([action for action in actions if action[0] != "timer"]).most_at_once <= 1


def test_a_burst_costs_two_runs_whatever_its_callers_ask():
    assert len(play([("request", 0, policy, None) for policy in POLICIES * 2]).started) == 2


def test_a_plain_refresh_does_not_wait_for_ever_for_a_staged_one():
    world = World()
    for policy in (PLAIN, WAITING, PLAIN):
        world.request(policy)
    world.timers.pop()()
    world.timers.pop()()
    assert [run.began_with for run in world.started] == [PLAIN, WAITING, PLAIN]

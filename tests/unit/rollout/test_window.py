"""Which minion starts when, on a simulated clock."""

from unittest import mock

import pytest
from salt.exceptions import SaltClientError

from _runners._saltutil_rollout.bus import Bus, Forwarded
from tests.lab.simulation import PING, Answer, SimulatedBus, details, simulate

LIVE, FAILS = Answer(details()), Answer("ERROR: broken", ok=False)


class Minions(SimulatedBus):
    """Minions a to f. By default, each answers the ping at once and syncs in 1 s."""

    def __init__(self, pings=(), **syncs):
        self.started = {}

        def answer(minion, call):
            if call == PING:
                return dict(pings).get(minion, Answer(True, seconds=0))
            if call.function == "saltutil.find_job":
                return Answer({"jid": call.args[0]})
            self.started.setdefault(minion, round(self.time, 6))
            return syncs.get(minion, LIVE)

        super().__init__(list("abcdef"), answer)


def statuses(fleet):
    return [outcome.status for outcome in fleet.window.final_outcomes().values()]


def test_a_slow_minion_holds_only_its_own_place():
    bus = Minions(a=LIVE._replace(seconds=60))
    assert statuses(simulate(bus, batch=2)) == ["live"] * 6
    assert bus.started == {"a": 0, "b": 0, "c": 1, "d": 2, "e": 3, "f": 4}


@pytest.mark.parametrize(("batch", "at_once"), [("50%", 3), ("1%", 1), ("100%", 6), (4, 4)])
def test_the_size_of_the_window(batch, at_once):
    bus = Minions()
    simulate(bus, batch=batch)
    assert list(bus.started.values()).count(0) == at_once


def test_a_percentage_is_of_the_minions_that_answer():
    bus = Minions(pings=dict.fromkeys("abcd"))
    simulate(bus, batch="50%")
    assert bus.started == {"e": 0, "f": 1}


def test_a_syndic_is_no_minion_but_names_those_behind_it():
    bus = Minions(pings={"a": None})
    bus.send(1, Forwarded("1", "a", ["dead"]))
    outcomes = simulate(bus).window.final_outcomes()
    assert list(outcomes) == ["b", "c", "d", "dead", "e", "f"]
    assert outcomes["dead"].status == "no_answer"


def test_then_keeps_the_place_and_its_failure_counts():
    class Unhealthy(Minions):
        def publish(self, target, tgt_type, call):
            if call.function == "app.healthy":
                self.answer = lambda minion, _: Answer(minion != "b", seconds=3)
            elif call != PING:
                self.answer = syncs
            return super().publish(target, tgt_type, call)

    bus = Unhealthy()
    syncs = bus.answer
    fleet = simulate(bus, batch=1, max_failures=1, then="app.healthy")
    assert statuses(fleet) == ["live", "failed"] + ["not_tried"] * 4
    assert bus.started == {"a": 0, "b": 4}


def test_minions_that_start_together_share_a_publish():
    bus = Minions()
    simulate(bus)
    assert bus.publishes == 2


def test_by_default_it_goes_on_to_the_end():
    assert statuses(simulate(Minions(a=FAILS, b=FAILS), batch=1)) == ["failed"] * 2 + ["live"] * 4


def test_max_failures_starts_no_more_but_hears_out_those_at_work():
    fleet = simulate(Minions(a=LIVE._replace(seconds=9), b=FAILS), batch=2, max_failures=1)
    assert statuses(fleet) == ["live", "failed"] + ["not_tried"] * 4


def test_a_minion_that_is_down_takes_no_place_and_is_no_failure():
    bus = Minions(pings={"a": None})
    assert statuses(simulate(bus, batch=1, max_failures=1)) == ["no_answer"] + ["live"] * 5
    assert bus.started["b"] == 0


def test_a_minion_that_falls_silent_is_a_failure():
    fleet = simulate(Minions(a=None), batch=1, max_failures=1, timeout=30)
    assert statuses(fleet) == ["no_answer"] + ["not_tried"] * 5


def test_a_return_after_its_time_frees_no_second_place():
    bus = Minions(a=LIVE._replace(seconds=21), b=LIVE._replace(seconds=9))
    assert statuses(simulate(bus, batch=1, timeout=10)) == ["no_answer"] + ["live"] * 5
    assert bus.started["c"] == pytest.approx(bus.started["b"] + 9)


def test_a_timeout_of_zero_has_no_limit():
    assert statuses(simulate(Minions(a=LIVE._replace(seconds=999)), timeout=0)) == ["live"] * 6


def test_a_late_minion_joins_while_others_work():
    bus = Minions(pings={"a": Answer(True, seconds=40)}, b=LIVE._replace(seconds=60))
    assert statuses(simulate(bus)) == ["live"] * 6


def test_an_interrupt_starts_no_more():
    bus = Minions(a=LIVE._replace(seconds=60))
    fleet = simulate(bus, batch=2, until=lambda: bus.time >= 1)
    fleet.abandon("interrupted")
    assert statuses(fleet) == ["unfinished", "live"] + ["not_tried"] * 4


def test_a_publish_that_fails_starts_no_more():
    class Refusing(Minions):
        def publish(self, target, *rest):
            if target == ["b"]:
                raise SaltClientError("down")
            return super().publish(target, *rest)

    assert statuses(simulate(Refusing(), batch=1)) == ["live", "failed"] + ["not_tried"] * 4


@pytest.mark.parametrize(
    "tag", ["syndic/s/{}", "syndic/s/salt/job/{}/new", "syndic/above/syndic/s/salt/job/{}/new"]
)
def test_each_salt_lines_word_of_a_forwarded_job_is_understood(tag):
    jid = "20260101000000000000"
    bus = mock.Mock()
    Bus._keep(bus, tag.format(jid), {"minions": ["behind"]})
    bus._heard.put.assert_called_once_with(Forwarded(jid, "s", ["behind"]))


def test_what_salt_ssh_says_for_a_host_is_no_minions_answer():
    bus = Minions(pings={"f": None})
    bus.send(0, Forwarded("1", "f", ["behind"]))
    reader = mock.Mock(_opts={"enable_ssh_minions": True}, _functions={"ping"})
    reader._heard.put = lambda heard: bus.send(0, heard)

    def returns(jid, minion, **data):
        data.update(jid=jid, id=minion, fun="ping")
        Bus._keep(reader, f"salt/job/{jid}/ret/{minion}", data)

    returns("1", "in_roster", retcode=255)
    returns("1", "late", retcode=0, cmd="_return")
    returns("1", "behind", retcode=0)
    outcomes = simulate(bus).window.final_outcomes()
    assert list(outcomes) == ["a", "b", "behind", "c", "d", "e", "late"]
    assert {outcome.status for outcome in outcomes.values()} == {"live"}

"""A whole rollout, with simulated minions and no master."""

import signal
from unittest import mock

import pytest
import salt.config

from _runners._saltutil_rollout import run
from _runners._saltutil_rollout.bus import Bus
from _runners._saltutil_rollout.target import _by_id_alone
from tests.lab.simulation import (
    ONE_ENVIRONMENT,
    PING,
    Answer,
    SimulatedBus,
    details,
    target,
)


@pytest.fixture
def master(monkeypatch):
    master = mock.Mock(opts=salt.config.DEFAULT_MASTER_OPTS, target=target(["a", "b"]))
    monkeypatch.setattr(run, "Master", lambda *_: master)
    monkeypatch.setattr(run, "Served", lambda *_: ONE_ENVIRONMENT)
    monkeypatch.setattr(salt.config, "master_config", lambda _: master.opts)
    return master


@pytest.fixture
def roll_out(monkeypatch, master):
    """Give a function that rolls out to minions a and b in turn, as ``salt-run`` does."""

    def start(sync, ping=lambda minion: Answer(True), arguments=(), **opts):
        def answer(minion, call):
            return ping(minion) if call == PING else sync(minion)

        bus = SimulatedBus(["a", "b"], answer)
        bus.close = lambda: None
        monkeypatch.setattr(run, "Bus", lambda *_: bus)
        opts = {**master.opts, "__cli": "salt-run", "fun": "saltutil.rollout", **opts}
        return run.run(opts, [], None, ["*"], {"batch": 1, **dict(arguments)}, "root")

    return start


def test_an_unexpected_error_fails_and_says_where_it_stood(roll_out):
    def sync(minion):
        if minion == "b":
            raise TypeError("a function of Salt's has changed")
        return Answer(details())

    result = roll_out(sync, output="json")
    assert result["retcode"] == 1
    assert list(result["live"]) == ["a"]
    assert list(result["unfinished"]) == ["b"]
    assert result["error"] == "an unexpected TypeError; see the master's log"


@pytest.mark.parametrize(
    ("answer", "failed"),
    [(Answer(False), []), (Answer([]), []), (Answer("is not available", ok=False), ["b"])],
)
def test_only_a_minion_that_says_that_it_matches_is_started(roll_out, master, answer, failed):
    master.target.is_question = True
    sync = mock.Mock(return_value=Answer(details()))
    result = roll_out(sync, {"a": Answer(True), "b": answer}.get, output="json")
    sync.assert_called_once_with("a")
    assert list(result["failed"]) == failed


def test_a_signal_that_comes_before_the_commit_is_checked_fails(roll_out, master, monkeypatch):
    def show(text, screen):
        if text.startswith("[2/2]"):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(run, "_show", show)
    result = roll_out(lambda _: Answer(details()), output="json")
    assert (result["retcode"], result["error"]) == (1, "interrupted")


def test_a_minions_text_stays_text_on_the_terminal(roll_out, capsys):
    roll_out(lambda _: Answer("ERROR: \x1b[31mred", ok=False))
    assert capsys.readouterr().out == "[1/2] a: failed: ?[31mred\n[2/2] b: failed: ?[31mred\n"


@pytest.mark.parametrize(
    ("arguments", "lost"),
    [
        ({}, "lost"),
        ({"then": "app.fails"}, "lost"),
        ({"test": True}, "that would be lost"),
        ({"test": True, "expect": "I@db:*"}, "that would be lost"),
    ],
)
def test_the_summary_names_the_lost_keys_even_of_minions_that_fail(roll_out, arguments, lost):
    def sync(minion):
        keys = {"a": ["db", "key"], "b": ["_errors", "db"]}[minion]
        dropped = {"pillar": keys, "grains": []}
        if "test" in arguments:
            unmet = ["I@db:*"] if "expect" in arguments else []
            return Answer({**dropped, "modules": [], "dropped": dropped, "unmet": unmet})
        if minion in synced:
            return Answer(False)
        synced.add(minion)
        return Answer(details(keys, dropped=dropped))

    synced = set()
    summary = roll_out(sync, arguments=arguments)["summary"]
    assert f"Pillar keys {lost}: db on 2 minions; key on 1 minion" in summary.splitlines()


def test_a_second_masters_pillar_is_a_warning_and_is_logged_where_nobody_watches(roll_out, caplog):
    masters = {name: {"outcome": "fresh"} for name in ("one", "two")}
    result = roll_out(lambda _: Answer(details(masters=masters)), fun=None)
    assert result["retcode"] == 0
    assert "a, b took pillar from another master" in result["warning"]
    assert result["warning"] in caplog.text


@pytest.mark.parametrize(
    ("target", "widened"),
    [
        ("web* and G@a:b", "web* and *"),
        ("L@a,b or not I@a:b", "L@a,b or not E@^$"),
        ("not ( db* and not G@a:b ) and G@c:d", "not ( db* and not * ) and *"),
    ],
)
def test_without_the_data_cache_only_ids_rule_minions_out(target, widened):
    assert _by_id_alone(target) == widened


@pytest.mark.parametrize("test", [False, True])
def test_what_needs_a_restart_is_named(roll_out, capsys, test):
    def sync(minion):
        names = {"a": ["engines.beat", "log_handlers.tap"], "b": ["engines.beat"]}[minion]
        if test:
            return Answer({"pillar": [], "grains": [], "modules": [], "needs_restart": names})
        return Answer(details(needs_restart=names))

    result = roll_out(sync, arguments={"test": test})
    status = "pending" if test else "live"
    assert result[status]["b"]["needs_restart"] == ["engines.beat"]
    assert f"b: {status}: needs restart engines.beat" in capsys.readouterr().out
    line = "Needs a restart: engines.beat on 2 minions; log_handlers.tap on 1 minion"
    assert line in result["summary"].splitlines()


@pytest.mark.parametrize(("max_down", "retcode"), [(0, 1), (1, 0), ("49%", 1), ("50%", 0)])
def test_max_down_excuses_that_many_missed_pings(roll_out, max_down, retcode):
    pings = {"a": Answer(True)}
    result = roll_out(lambda _: Answer(details()), pings.get, {"max_down": max_down})
    assert (result["retcode"], list(result["no_answer"])) == (retcode, ["b"])
    assert "Did not answer: b" in result["summary"]


def test_a_minion_that_is_down_does_not_leave_the_commit_unchecked(roll_out, monkeypatch):
    monkeypatch.setattr(run.git, "serves", lambda remotes, commit, uses: uses is None)
    arguments = {"max_down": 1, "commit": "abcdef0"}
    result = roll_out(lambda _: Answer(details()), {"a": Answer(True)}.get, arguments)
    assert result["error"].startswith("commit abcdef0 is not in what these minions are served")


def test_max_down_excuses_neither_a_later_silence_nor_a_fleet_that_is_all_down(roll_out):
    anything = {"max_down": "100%"}
    assert roll_out({"a": Answer(details())}.get, arguments=anything)["retcode"] == 1
    assert roll_out(None, lambda _: None, anything)["retcode"] == 1


def test_minions_with_one_cause_share_a_line_whatever_their_jobs(roll_out):
    answers = iter([Answer(details()), Answer(False)] * 2)
    result = roll_out(lambda _: next(answers), arguments={"then": "app.check"})
    assert result["failed"]["b"] == "app.check returned False; see job 5"
    assert result["summary"].endswith("Failed: a, b\n    app.check returned False; see job 3 of a")


def test_a_missing_record_is_in_the_summary_and_no_warning(roll_out):
    result = roll_out({"a": Answer(details()), "b": Answer(details(has_record=False))}.get)
    assert result["summary"].endswith("so compared with the modules it has now: b")
    assert (result["retcode"], result["warning"]) == (0, None)


def test_in_a_cluster_only_the_minions_of_a_peer_are_named(roll_out, master, monkeypatch):
    master.opts = {**master.opts, "cluster_peers": ["peer"]}
    send = SimulatedBus.send

    def through_the_cluster(bus, seconds, heard):
        data = {"jid": heard.jid, "id": heard.minion, "fun": "f", "retcode": 0}
        data["return"] = heard.value
        if heard.minion == "b":
            data["__peer_id"] = "peer"
        reader = mock.Mock(_opts=master.opts, _functions={"f"})
        reader._heard.put = lambda kept: send(bus, seconds, kept)
        Bus._keep(reader, f"salt/job/{heard.jid}/ret/{heard.minion}", data)

    monkeypatch.setattr(SimulatedBus, "send", through_the_cluster)
    assert roll_out(lambda _: Answer(details()))["warning"].startswith("b took pillar from")


def test_a_rollout_under_nohup_goes_on_when_its_terminal_goes_away(roll_out):
    def hang_up(_):
        signal.raise_signal(signal.SIGHUP)
        return Answer(details())

    former = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        result = roll_out(hang_up)
    finally:
        signal.signal(signal.SIGHUP, former)
    assert result["retcode"] == 0, result["summary"]


def test_no_signal_cuts_the_undoing_of_a_dry_run_short(roll_out, master):
    def undo():
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        undone.append(True)

    undone = []
    master.undo_dry_run = undo
    roll_out(lambda _: Answer({"pillar": [], "grains": [], "modules": []}), arguments={"test": 1})
    assert undone

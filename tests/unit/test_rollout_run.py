"""A whole rollout, with simulated minions and no master."""

import pytest
import salt.config

from _runners import _rollout_run as run
from _runners._rollout_extmods import Changes
from _runners._rollout_master import Prepared
from tests.lab.simulation import ONE_ENVIRONMENT, Answer, SimulatedBus, details


@pytest.fixture
def roll_out(monkeypatch):
    """Give a function that rolls out to minions a and b in turn, as ``salt-run`` does."""

    def start(sync, **opts):
        bus = SimulatedBus(
            ["a", "b"], lambda minion, job, _: Answer(True) if job == "test.ping" else sync(minion)
        )
        bus.close = lambda: None
        monkeypatch.setattr(run, "SaltBus", lambda _: bus)
        opts = {**salt.config.DEFAULT_MASTER_OPTS, "fun": "saltutil.rollout", **opts}
        return run.run(opts, [], None, ["*"], {"batch": 1})

    monkeypatch.setattr(run.master, "prepare", lambda *_: Prepared(ONE_ENVIRONMENT, Changes()))
    return start


def test_an_unexpected_error_fails_and_says_where_it_stood(roll_out):
    def sync(minion):
        if minion == "b":
            raise TypeError("a function of Salt's has changed")
        return Answer(details())

    result = roll_out(sync, output="json")
    assert (result["retcode"], list(result["live"]), list(result["unfinished"])) == (
        1,
        ["a"],
        ["b"],
    )
    assert result["error"] == "an unexpected TypeError; see the master's log"


def test_a_minions_text_stays_text_on_the_terminal(roll_out, capsys):
    roll_out(lambda _: Answer("ERROR: \x1b[31mred", ok=False))
    assert capsys.readouterr().out == "[1/2] a: failed: ?[31mred\n[2/2] b: failed: ?[31mred\n"


def test_a_warning_is_logged_where_nobody_watches(roll_out, monkeypatch, caplog):
    prepared = Prepared(ONE_ENVIRONMENT, Changes(imported=["utils.kit"]))
    monkeypatch.setattr(run.master, "prepare", lambda *_: prepared)
    assert roll_out(lambda _: Answer(details()), fun=None)["retcode"] == 0
    assert "utils.kit changed" in caplog.text

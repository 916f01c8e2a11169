"""The jobs that one minion gets, and how its outcome is put into words."""

import pytest

from _runners import _rollout_report as report
from _runners._rollout_plan import Served
from _runners._rollout_window import Outcome
from tests.lab.simulation import (
    ONE_ENVIRONMENT,
    TWO_ENVIRONMENTS,
    Answer,
    SimulatedBus,
    details,
    simulate,
)

IDLE, NEW_PILLAR = Answer(details()), Answer(details(pillar=["tier"]))
NEW_MODULE = Answer(details(synced=["modules.new"]))
STOCK = Answer(
    "ERROR executing 'saltutil.sync_all': The following keyword arguments are not valid: wait=True",
    ok=False,
)


def run(answers, served=TWO_ENVIRONMENTS, **arguments):
    """Give one minion's jobs these answers, all of them. Return its outcome and its jobs."""
    answers, jobs = list(answers), []

    def answer(minion, function, given):
        if function == "test.ping":
            return Answer(True)
        jobs.append({"function": function.removeprefix("saltutil."), **given})
        return answers.pop(0)

    fleet = simulate(SimulatedBus(["m"], answer), served, **arguments)
    assert answers == []
    return fleet.window.outcomes["m"], jobs


@pytest.mark.parametrize(
    ("answer", "served", "arguments"),
    [
        (IDLE, TWO_ENVIRONMENTS, {}),
        (NEW_PILLAR, ONE_ENVIRONMENT, {}),
        (NEW_PILLAR, TWO_ENVIRONMENTS, {"saltenv": "prod"}),
    ],
)
def test_one_job_is_enough_where_the_minion_cannot_have_moved(answer, served, arguments):
    outcome, jobs = run([answer], served, **arguments)
    waiting = {"wait": True, "details": True, "clean_pillar_cache": True, "timeout": 120}
    assert (outcome.status, jobs) == ("live", [{"function": "sync_all", **waiting, **arguments}])


def test_a_move_is_followed_and_every_change_is_reported():
    outcome, jobs = run([NEW_PILLAR, NEW_MODULE, IDLE])
    assert [job.get("refresh", True) for job in jobs] == [True, False, True]
    assert [job["timeout"] for job in jobs] == [120, 119, 118]
    assert report.line("m", outcome) == "m: live: pillar tier; synced modules.new"


def test_a_top_file_that_never_settles_fails():
    assert "does not settle" in run([NEW_PILLAR, NEW_MODULE] * 5)[0].cause


def test_no_job_starts_after_the_timeout():
    assert "timed out after 5 s" in run([NEW_PILLAR._replace(seconds=6)], timeout=5)[0].cause


@pytest.mark.parametrize(
    "cause", ["modules that look stale were kept", "the top file failed to render"]
)
def test_a_failure_that_mends_itself_gets_one_more_try(cause):
    failure = Answer(f"ERROR: {cause}", ok=False)
    assert run([failure, IDLE])[0].status == "live"
    assert run([failure, failure])[0] == Outcome("failed", cause)


def test_expect_leaves_time_for_a_move():
    unmet = Answer("ERROR: unmet", ok=False, seconds=60)
    outcome, jobs = run([unmet, IDLE], expect="modules.new")
    assert outcome.status == "live"
    assert [(job["timeout"], job["expect"]) for job in jobs] == [(60, ["modules.new"])] * 2


def test_delivery_tries_the_top_file_and_then_where_the_override_is():
    outcome, jobs = run([STOCK, Answer([]), STOCK, Answer(["modules.saltutil"]), IDLE])
    assert jobs[1::2] == [
        {"function": "sync_modules"},
        {"function": "sync_modules", "saltenv": "base"},
    ]
    assert outcome.report["synced"] == ["modules.saltutil"]


def test_a_type_error_in_a_users_module_is_not_taken_for_a_stock_minion():
    cause = "modules.new does not load: TypeError: f() got an unexpected keyword argument 'x'"
    assert run([Answer(f"ERROR: {cause}", ok=False)])[0] == Outcome("failed", cause)


def test_a_stock_minion_is_left_alone_if_the_master_has_nothing_to_give_it():
    assert "serves no _modules/saltutil.py" in run([STOCK], Served(["base"], None))[0].cause


@pytest.mark.parametrize("answer", [Answer({"modules": ["secret"]}), Answer({"secret": 1}, False)])
def test_a_return_of_another_shape_fails_and_is_not_quoted(answer):
    assert run([answer])[0] == Outcome("failed", "it returned an unexpected dict")


def test_a_dry_run_only_asks():
    outcome, jobs = run([Answer({"pillar": ["a"], "grains": [], "modules": []})], test=True)
    assert jobs == [{"function": "pending", "kwarg": {"clean_pillar_cache": True}, "timeout": 120}]
    assert report.line("m", outcome) == "m: pending: pillar a"
    assert report.result({"m": outcome}, test=True)["retcode"] == 0


def test_a_dry_run_fails_where_expect_would():
    outcome, jobs = run([Answer({"unmet": ["modules.new"]})], test=True, expect="modules.new")
    assert jobs[0]["expect"] == ["modules.new"]
    assert outcome == Outcome("failed", "expect would be unmet: modules.new")


@pytest.mark.parametrize("quote", [": key: secret\nmore secret", ":\nkey: secret"])
@pytest.mark.parametrize("test", [False, True])
def test_a_render_error_is_cut_before_it_quotes_pillar(quote, test):
    head = "master a: the pillar failed to render: Failed to load ext_pillar vault"
    outcome, _ = run([Answer(f"ERROR: {head}{quote}", ok=False)], test=test)
    assert report.line("m", outcome) == f"m: failed: {head}; see the master's log"
    assert "secret" not in repr(report.result({"m": outcome}))


def test_the_summary_ends_with_the_failures():
    outcomes = {
        "a": Outcome("failed", "broken"),
        "b": Outcome("live", report={}),
        "c": Outcome("failed", "broken"),
        "d": Outcome("not_tried"),
    }
    assert report.result(outcomes, stopped="enough")["summary"].splitlines() == [
        "Minions: 1 of 4 live, 1 not tried, 2 failed",
        "Stopped: enough",
        "Not tried: d",
        "Failed: a, c",
        "    broken",
    ]


@pytest.mark.parametrize("status", ["failed", "no_answer", "unfinished", "not_tried"])
def test_only_live_minions_make_a_success(status):
    live = {"a": Outcome("live", report={})}
    assert report.result(live)["retcode"] == 0
    assert report.result({**live, "b": Outcome(status)})["retcode"] == 1

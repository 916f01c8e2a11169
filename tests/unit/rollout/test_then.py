"""When a function of ``then`` passes, and what is said of one that does not."""

import pytest

from _runners._saltutil_rollout.arguments import Call
from _runners._saltutil_rollout.bus import Return
from _runners._saltutil_rollout.then import count_states, fault_of

SOURCE = """
plain: test.nop
{{ pillar.name }}:
  cmd.run: []
other:
  {{ pillar.function }}: []
"""
SOURCES = {"app": SOURCE}.get
DISABLED = {"name": "Salt highstate run is disabled", "result": "False", "comment": "Disabled"}


def ran(*states):
    """Each state is its SLS, ID, function and result."""
    returned = {}
    for number, (sls, state_id, function, result) in enumerate(states):
        module, _, short = function.partition(".")
        state = {"__sls__": sls, "__id__": state_id, "__run_num__": number, "comment": "secret"}
        returned[f"{module}_|-{state_id}_|-secret_|-{short}"] = {**state, "result": result}
    return dict(reversed(returned.items()))


def said(value, ok=False, function="state.apply", **kwargs):
    fault = fault_of(Call(function, kwargs=kwargs), Return("1", "m", ok, value), SOURCES)
    return fault and fault.text


@pytest.mark.parametrize(
    ("state", "text", "ids"),
    [
        (("app", "other", "cmd.run"), "other (cmd.run) of SLS app", ["other"]),
        (("app", "secret", "cmd.run"), "state 2 (cmd.run) of SLS app", []),
        (("app", "other", "secret.secret"), "other of SLS app", ["other"]),
        (("secret", "other", "cmd.run"), "state 3 of the run", []),
    ],
)
def test_the_first_failed_state_is_named_as_far_as_its_file_vouches(state, text, ids):
    before = ("base", "first", "test.nop", True), ("app", "plain", "test.nop", True)
    value = ran(*before, (*state, False), ("app", "secret2", "cmd.run", False))
    assert said(value) == f"failed in {text}"
    assert count_states(value, SOURCES)["failed_ids"] == ids


@pytest.mark.parametrize(
    ("error", "text"),
    [
        ("Rendering SLS 'base:app' failed: secret", "SLS app did not render"),
        ("Rendering SLS app failed, render error: secret", "SLS app did not render"),
        ("Rendering SLS 'base:secret' failed", "its states did not compile"),
        ("ID 'secret' in SLS 'app' is not a dictionary", "SLS app did not compile"),
        ("Pillar failed to render with the following messages:", "the pillar did not render"),
        (
            "No matching sls found for 'secret' in env 'base'",
            "it names or includes an SLS that the master does not serve",
        ),
    ],
)
def test_a_run_that_does_not_compile(error, text):
    assert said([error, "secret"]) == f"failed: {text}"


@pytest.mark.parametrize("value", [DISABLED, {}, None, True, {"result": True, "queued": True}])
def test_a_state_run_passes_only_on_the_results_of_its_states(value):
    assert said(value, ok=True).startswith("applied no")


def test_a_disabled_highstate_fails_a_function_that_wraps_it():
    assert "state.disable" in said(DISABLED, ok=True, function="app.deploy")
    assert said({}, ok=True, function="state.list_disabled") is None


def test_a_test_run_passes_only_if_it_was_asked_for():
    value = ran(("app", "plain", "test.nop", None))
    assert said(value, ok=True).startswith("left changes unmade")
    assert said(value, ok=True, test=True) is None
    assert said(value, ok=True, function="state.test") is None

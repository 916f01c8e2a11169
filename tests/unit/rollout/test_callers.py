"""Who may roll out, and who may pass ``then``."""

import pytest
import salt.utils.reactor
from salt.exceptions import SaltInvocationError

from _runners._saltutil_rollout.callers import authorize_rollout, authorize_then


def granted(opts, caller):
    grants = []
    for name, authorize in (("rollout", authorize_rollout), ("then", authorize_then)):
        try:
            authorize(opts, caller)
        except SaltInvocationError as refusal:
            assert f"list '{caller}' in the master option saltutil.{name}_callers" in str(refusal)
        else:
            grants.append(name)
    return " ".join(grants)


@pytest.mark.parametrize(
    ("opts", "grants"),
    [
        ({"__cli": "salt-run"}, "rollout then"),
        ({"__cli": "salt-master", "user": "ann"}, ""),
        ({"saltutil.rollout_callers": ["bob"], "saltutil.then_callers": ["Reactor"]}, ""),
        ({"saltutil.rollout_callers": ["bob", "ann"]}, "rollout"),
        ({"saltutil": {"rollout_callers": "a*"}}, "rollout"),
        ({"saltutil.rollout_callers": ["bob"], "saltutil.then_callers": ["ann"]}, "rollout then"),
        ({"saltutil.then_callers": "bob, ann"}, "rollout then"),
        ({"saltutil": {"then_callers": ["a*"]}}, "rollout then"),
    ],
)
def test_each_option_grants_its_part(opts, grants):
    assert granted(opts, "ann") == grants


def test_the_name_reactor_counts_only_in_the_reactor(monkeypatch):
    listed = {"saltutil.then_callers": ["Reactor"]}
    assert granted(listed, "Reactor") == ""
    monkeypatch.setattr(salt.utils.reactor.ReactWrap, "client_cache", {})
    assert granted({}, "Reactor") == "rollout"
    assert granted(listed, "Reactor") == "rollout then"


def test_a_malformed_option_is_named_and_admits_nobody():
    with pytest.raises(SaltInvocationError, match="rollout_callers must be a name or a list"):
        authorize_rollout({"saltutil.rollout_callers": True}, "ann")


@pytest.mark.parametrize("authorize", [authorize_rollout, authorize_then])
def test_a_caller_without_a_name_is_not_advised_to_list_it(authorize):
    with pytest.raises(SaltInvocationError, match="Salt has lost the caller's name") as refusal:
        authorize({}, "UNKNOWN")
    assert "list" not in str(refusal.value)

"""Arguments and options as people type them."""

import pytest
from salt.exceptions import SaltInvocationError


@pytest.fixture(scope="module")
def refresh(load):
    return load()["saltutil.refresh_beacons"]


def waits(function, **kwargs):
    """Tell whether a call waits: only a waiting call accepts details=True."""
    try:
        return function(details=True, **kwargs)["return"]
    except SaltInvocationError as exc:
        assert str(exc) == "details=True needs wait=True"
        return False


@pytest.mark.parametrize("value", [True, 1, "1", "true", "True", "TRUE", "yEs", "'yes'", '"True"'])
def test_ways_to_say_yes(refresh, value):
    assert waits(refresh, wait=value)


@pytest.mark.parametrize("value", [False, 0, "0", "false", "False", "NO", "'False'", None])
def test_ways_to_say_no(refresh, value):
    assert not waits(refresh, wait=value)


@pytest.mark.parametrize("value", [0, "0", 5, 2.5, "2.5", " 60 ", "'60'", 1e300])
def test_good_timeouts(refresh, value):
    assert waits(refresh, wait=True, timeout=value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("wait", value) for value in ("maybe", "", 2, -1, 0.5, [], {})),
        *(
            ("timeout", v)
            for v in ("abc", "", -1, "-1", "nan", float("nan"), "inf", True, [5], "5s")
        ),
        ("details", "lots"),
        ("details", []),
        ("notify_master", "later"),
    ],
)
def test_bad_values_name_the_argument(refresh, name, value):
    with pytest.raises(SaltInvocationError, match=f"^{name} must be"):
        refresh(**{"wait": True, name: value})


def test_unknown_arguments_fail_as_in_stock(load):
    functions = load()
    with pytest.raises(SaltInvocationError, match="wiat"):
        functions["saltutil.refresh_grains"](wiat=True)
    with pytest.raises(TypeError, match="wiat"):
        functions["saltutil.sync_all"](wiat=True)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"saltutil.wait": True}, True),
        ({"saltutil": {"wait": "yes"}}, True),
        ({"grains": {"saltutil.wait": True}}, True),
        ({"pillar": {"saltutil.wait": True}}, True),
        ({"pillar": {"master": {"saltutil.wait": True}}}, True),
        ({"pillar": {"master": "a name", "saltutil": "other"}}, False),
        ({"saltutil.wait": False, "grains": {"saltutil.wait": True}}, False),
        ({"grains": {"saltutil.wait": False}, "pillar": {"saltutil.wait": True}}, False),
    ],
)
def test_options_set_the_default_and_arguments_win(load, config, expected):
    refresh = load(**config)["saltutil.refresh_beacons"]
    assert waits(refresh) is expected
    assert waits(refresh, wait=not expected) is not expected


@pytest.mark.parametrize("name", ["wait", "timeout"])
def test_a_bad_option_is_named_and_can_be_overridden(load, name):
    pillar = {"saltutil.wait": True, f"saltutil.{name}": "s3cret"}
    refresh = load(pillar=pillar)["saltutil.refresh_beacons"]
    with pytest.raises(SaltInvocationError, match=f"^the option saltutil.{name} must") as error:
        refresh(details=True)
    assert "s3cret" not in str(error.value)
    assert waits(refresh, wait=True, timeout=5)


@pytest.mark.parametrize("name", ["wait", "timeout", "keep_last_good", "stock_sync"])
def test_a_bad_option_fails_no_call_that_has_not_asked_to_wait(load, name, tmp_path, caplog):
    pillar = {"saltutil.wait": True, f"saltutil.{name}": "maybe"}
    functions = load(pillar=pillar, extension_modules=str(tmp_path))
    assert functions["saltutil.sync_sdb"]("base") == []
    assert f"Ignoring an option: the option saltutil.{name} must be" in caplog.text


@pytest.mark.parametrize("name", ["keep_last_good", "stock_sync"])
def test_a_bad_switch_fails_only_a_waiting_call(load, name, tmp_path):
    def sync(value, **kwargs):
        config = {"saltutil": {name: value}, "extension_modules": str(tmp_path)}
        return load(**config)["saltutil.sync_sdb"]("base", **kwargs)

    assert sync("'Yes'", wait=True) == sync("maybe") == []
    with pytest.raises(SaltInvocationError, match=f"^the option saltutil.{name} must"):
        sync("maybe", wait=True)


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        ("pending", {"function": "kill_job"}, "function must be one of"),
        ("pending", {"kwarg": {"wait": True}}, "kwarg must be a dictionary"),
        ("pending", {"kwarg": {"typo": True}}, "unexpected keyword argument 'typo'"),
        ("sync_all", {"wait": True, "served": "base"}, "served is only for saltutil.rollout"),
    ],
)
def test_other_bad_arguments(load, function, arguments, cause):
    with pytest.raises(SaltInvocationError, match=cause):
        load()[f"saltutil.{function}"](**arguments)

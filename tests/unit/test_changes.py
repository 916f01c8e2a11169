import datetime

import pytest

from _modules._saltutil_core_changes import (
    changed_keys,
    differs,
    only_fields,
    schedule_fields,
    snapshot,
)


def test_changed_keys_names_only_the_top_level():
    before = snapshot({"pillar": {"same": 1, "deep": {"a": 1}, "gone": None}, "grains": {"pid": 1}})
    after = snapshot({"pillar": {"same": 1, "deep": {"a": 2}, 80: None}, "grains": {"pid": 2}})
    assert changed_keys(before, after) == {"pillar": ["80", "deep", "gone"], "grains": []}


def test_the_empty_schedule_that_a_refresh_adds_is_no_change():
    after = snapshot({"pillar": {"schedule": {}}})
    assert changed_keys(snapshot({}), after)["pillar"] == []


def test_a_huge_change_still_fits_in_one_event():
    after = snapshot({"pillar": {f"{n}".ljust(999, "k"): n for n in range(9999)}})
    assert 0 < len(str(changed_keys(snapshot({}), after))) < 60_000


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        (1, True, True),
        (1, 1.0, True),
        ("1", 1, True),
        (float("nan"), float("nan"), False),
        ({1: 0}, {"1": 0}, True),
        (datetime.date(2000, 1, 1), datetime.date(2000, 1, 2), True),
        ((1, 2), [1, 2], False),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, False),
    ],
)
def test_a_key_is_reported_when_its_value_really_changed(old, new, changed):
    before, after = (snapshot({"pillar": {"key": value}}) for value in (old, new))
    assert changed_keys(before, after)["pillar"] == ["key"] * changed
    assert differs("pillar", {"key": [old]}, {"key": [new]}) is changed


@pytest.mark.parametrize(
    ("sent", "changed"),
    [({"days": 9}, []), ({"days": 8}, ["schedule"]), ({"days": 9, "splay": 5}, ["schedule"])],
)
def test_what_the_scheduler_adds_during_a_refresh_is_no_change(sent, changed):
    def pillar(job):
        return {"schedule": {"job": job}}

    before = snapshot({"pillar": pillar({"days": 9})})
    live = snapshot({"pillar": pillar({"name": "job", "splay": None, **sent})})
    after = only_fields(live, schedule_fields(pillar(sent)))
    assert changed_keys(before, after)["pillar"] == changed

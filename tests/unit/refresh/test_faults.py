"""What is said of an error, and what is left out."""

import runpy

import pytest

from _modules._saltutil_errors import (
    Failure,
    describe,
    pillar_fault,
    reason_to_decline,
    render_fault,
)


def test_a_sound_pillar_has_no_errors():
    assert render_fault({"a": 1}) is None


@pytest.mark.parametrize(
    ("error", "shown"),
    [
        ("Rendering SLS 'a' failed. See the log.", "Rendering SLS 'a' failed. See the log."),
        (
            "Rendering SLS 'a' failed, render error:\nbad; line 2\n\n---\nkey: hunter2\n---",
            "Rendering SLS 'a' failed, render error (details in the master's log)",
        ),
    ],
)
def test_logs_and_events_get_no_render_error_that_could_quote_a_value(error, shown):
    assert render_fault({"_errors": [error]}).text == f"the pillar failed to render: {shown}"


def test_the_caller_gets_in_full_what_the_master_has_let_through():
    error = "Rendering SLS 'a' failed, render error:\n" + "x" * 999
    failure = Failure([render_fault({"_errors": [error] * 99})], ["So"])
    assert str(failure).count(error) == 10
    assert "xxx" not in failure.public and failure.public.endswith("log). So")


@pytest.mark.parametrize(
    ("error", "shown"),
    [
        ("Failed to load ext_pillar db: login hunter2 refused", "Failed to load ext_pillar db"),
        ("Failed to decrypt pillar key 'a:b': hunter2", "Failed to decrypt pillar key 'a:b'"),
        (
            "Rendering Primary Top file failed, render error:\nkey: hunter2",
            "Rendering Primary Top file failed",
        ),
        (
            "Specified SLS 'a' in environment 'base' is not available on the salt master",
            "Specified SLS 'a' in environment 'base' is not available",
        ),
        ("hunter2 was refused", "an error that may quote a value"),
        ("Failed to load ext_pillar hunter2 is wrong", "an error that may quote a value"),
        ({"password": "hunter2"}, "an error that may quote a value"),
    ],
)
def test_of_any_other_error_nobody_gets_more_than_names(error, shown):
    fault = render_fault({"_errors": [error]})
    expected = f"the pillar failed to render: {shown} (details in the master's log)"
    assert fault.text == fault.detail == expected


def test_a_new_error_is_told_from_an_old_one_by_the_text_that_is_not_shown():
    old, new = ({"_errors": [f"Failed to load ext_pillar db: {why}"]} for why in ("old", "new"))
    assert pillar_fault(old, old, allows_old_pillar_errors=True) is None
    assert pillar_fault(new, old, allows_old_pillar_errors=True)


@pytest.mark.parametrize(
    ("code", "without_pillar", "with_pillar"),
    [
        ("int(value)", "raises ValueError: invalid", "raises ValueError on line 2; see"),
        ("import oracledb", *["fails to import: No module named 'oracledb'"] * 2),
        ("__import__(value)", "fails to import: No module", "fails to import: an import fails on"),
        ("def (", *["has a syntax error on line 2"] * 2),
        ("eval(value + '§')", "has a syntax error", "raises SyntaxError on line 2"),
    ],
)
def test_an_errors_text_is_left_out_once_the_pillar_was_read(
    tmp_path, code, without_pillar, with_pillar
):
    path = tmp_path / "app.py"
    path.write_text(f"\n{code}", encoding="utf-8")
    with pytest.raises(Exception) as raised:
        runpy.run_path(str(path), {"value": "s3cret"})
    assert describe(raised.value, str(path), read_pillar=False).startswith(without_pillar)
    said = describe(raised.value, str(path), read_pillar=True)
    assert said.startswith(with_pillar) and "s3cret" not in said


def test_a_reason_to_decline_is_safe_if_it_stands_in_the_file(tmp_path):
    path = tmp_path / "app.py"
    path.write_text("def __virtual__(): return False, 'no ' 'licence'")
    assert reason_to_decline("no licence", str(path), read_pillar=True) == "no licence"
    assert "s3cret" not in reason_to_decline("no s3cret", str(path), read_pillar=True)
    assert reason_to_decline("no libfoo", str(path), read_pillar=False) == "no libfoo"

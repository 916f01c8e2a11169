"""A push that would break the minion is refused as a whole, and no other push is."""

import shutil

import pytest

from tests.lab import SALT_LINE, SALT_RELEASE, until
from tests.lab.daemons import write
from tests.lab.modules import WAY_OUT
from tests.lab.pushes import ONCE, RELICS, Pusher
from tests.lab.states import by_id, edit, returned, run


def flaky(countdown):
    """Return an expression that is true at first, and false once the file *countdown* runs out."""
    path = f"__import__('pathlib').Path({str(countdown)!r})"
    return f"(lambda p: not p.exists() or p.write_text(p.read_text()[1:]))({path})"


@pytest.mark.one_line(3007)
def test_a_syntax_error_fails_and_keeps_the_working_copy(resync, master, minion):
    master.deploy("_modules/tool.py", "def says(): return 'works'")
    minion.call("saltutil.sync_modules", wait=True)
    master.write("_modules/tool.py", "def says(:")
    cause = "_modules/tool.py has a syntax error on line 1"
    assert cause in minion.fail("saltutil.sync_modules", wait=True)
    assert minion.call("tool.says") == "works"
    assert minion.call("saltutil.sync_modules", notify_master=True) == []
    assert minion.call("saltutil.sync_modules", notify_master=True, wait=False) == ["modules.tool"]
    master.write("_modules/tool.py", "def says(:  # still")
    assert minion.call("saltutil.sync_modules") == ["modules.tool"]
    assert minion.call("saltutil.sync_modules", wait=True) == []


JAMMED_SYNC = """
    import pathlib
    from unittest import mock

    def sync():
        def unlink(path, real=pathlib.Path.unlink, **kwargs):
            if path.name == "stuck.py":
                raise PermissionError(1, "Operation not permitted")
            real(path, **kwargs)

        with mock.patch("pathlib.Path.unlink", unlink):
            return __salt__["saltutil.sync_modules"](wait=True)
"""


@pytest.mark.one_line(3007)
def test_if_one_retired_module_cannot_be_deleted_the_others_come_back(resync, master, minion):
    retired = [master.write(f"_modules/{name}.py", "") for name in ("early", "stuck", "worn")]
    master.deploy("_modules/jammed.py", JAMMED_SYNC)
    minion.call("saltutil.sync_modules", wait=True)
    for path in retired:
        path.unlink()
    master.clear_list_cache()
    error = minion.fail("jammed.sync")
    assert all((minion.extmods / "modules" / path.name).exists() for path in retired)
    assert "Operation not permitted. So nothing was installed" in error


@pytest.mark.main
@pytest.mark.one_line(3008)
def test_a_pushed_module_that_raises_fails_and_one_that_declines_does_not(resync, master, minion):
    master.pillar(token="s3cret &")
    master.deploy("_states/bad.py", "PORT = undefined_name")
    cause = "_states/bad.py raises NameError: name 'undefined_name' is not defined"
    assert cause in minion.fail("saltutil.sync_all", wait=True)
    quoting = "def __virtual__(): raise OSError(urllib.parse.quote(__pillar__['token']))"
    master.write("_states/bad.py", f"import urllib.parse\n{quoting}")
    with master.tap() as heard:
        error = minion.fail("saltutil.sync_all", wait=True, notify_master=True)
        until(lambda: b"refresh/failed" in heard)
    assert "_states/bad.py raises OSError on line 2" in error and b"s3cret" not in heard
    master.write("_states/bad.py", "def __virtual__(): int(__salt__['pillar.items']()['token'])")
    error = minion.fail("saltutil.sync_all", wait=True)
    assert "_states/bad.py raises ValueError" in error and "s3cret" not in error

    master.write("_states/bad.py", "def __virtual__(): return False, 'not here'")
    master.deploy("_modules/needy.py", "import x")
    assert minion.call("saltutil.sync_all", wait=True, details=True)["not_loaded"] == {
        "modules.needy": "No module named 'x'",
        "states.bad": "not here",
    }
    timeout = minion.ample_timeout()
    error = minion.fail("saltutil.sync_modules", expect="modules.needy", timeout=timeout)
    assert "still unmet: modules.needy (No module named 'x')" in error


@pytest.mark.one_line(3007)
def test_a_sync_whose_code_does_not_load_is_refused_before_a_compile(doomed, master, minion):
    master.write("_modules/doomed.py", "")
    master.deploy("_modules/app.py", "def v(): return 'works'")
    minion.call("saltutil.sync_all", wait=True)
    master.path("_modules/doomed.py").unlink()
    master.write("_modules/app.py", "PORT = nope")
    master.write("_clouds/driver.py", "def __virtual__(): return __active_provider_name__")
    master.write("_states/wrap.py", "def __virtual__(): return 'file.managed' in __states__")
    master.deploy("_modules/added.py", "def v(): return 1")
    master.pillar(value="new")
    before = master.compiles()
    assert "_modules/app.py raises NameError" in minion.fail("saltutil.sync_all", wait=True)
    assert master.compiles() == before
    assert (minion.call("app.v"), minion.call("probe.pillar", "value")) == ("works", None)
    assert doomed.exists() and "not available" in minion.fail("added.v")
    master.write("_modules/app.py", "def v(): return 'mended'")
    assert "not_loaded" not in minion.call("saltutil.sync_all", wait=True, details=True)
    assert minion.call("app.v") == "mended" and not doomed.exists()


@pytest.mark.one_line(3008)
def test_a_module_that_exits_or_crashes_is_named(resync, master, minion):
    master.deploy("_modules/app.py", "import sys\ndef __virtual__(): sys.exit(3)")
    assert "_modules/app.py raises SystemExit: 3" in minion.fail("saltutil.sync_all", wait=True)
    master.write("_modules/app.py", "import os\nos._exit(1)")
    assert "crashed while the call waited for _modules/app" in minion.fail("saltutil.pending")
    master.write("_modules/app.py", "")
    master.deploy("_grains/rack.py", "import sys\ndef rack(): sys.exit(3)")
    assert "grains/rack.py raised SystemExit" in minion.fail("saltutil.sync_all", wait=True)


@pytest.mark.one_line(3008)
def test_what_is_new_among_the_modules_that_do_not_load(resync, master, minion):
    master.write("_modules/never.py", "import no_such_library")
    master.deploy("_modules/app.py", "def v(): return 1")
    details = minion.call("saltutil.sync_modules", wait=True, details=True)
    assert details["newly_not_loaded"] == list(details["not_loaded"]) == ["modules.never"]
    warning = "_modules/never.py is synced, but does not load here: No module named 'no_such_lib"
    assert warning in minion.log()
    assert "newly_not_loaded" not in minion.call("saltutil.sync_modules", wait=True, details=True)

    master.write("_modules/never.py", "import another_library")
    master.write("_modules/app.py", "import jsno\ndef v(): return 2")
    cause = "_modules/app.py used to load, but would fail to import: No module named 'jsno'"
    assert minion.fail("saltutil.sync_modules", wait=True).startswith(f"ERROR: {cause}. So")
    master.write("_modules/app.py", "def __virtual__(): return False, 'retired'")
    details = minion.call("saltutil.sync_modules", wait=True, details=True)
    assert list(details["not_loaded"]) == ["modules.app", "modules.never"]
    assert details["newly_not_loaded"] == ["modules.app"]


@pytest.mark.one_line(3006)
def test_a_grains_module_that_stops_importing_has_lost_its_grains(resync, master, minion):
    master.write("_grains/elsewhere.py", "import only_on_other_machines")
    master.deploy("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
    minion.call("saltutil.sync_all", wait=True)
    master.write("_grains/rack.py", "import x\ndef rack(): return {'rack': 'r7'}")
    cause = "the grains could not be read: _grains/rack.py fails to import: No module named 'x'"
    assert cause in minion.fail("saltutil.sync_all", wait=True)
    assert minion.call("probe.grain", "rack") == "r7"
    minion.call("saltutil.sync_grains")
    until(lambda: minion.call("probe.grain", "rack") is None)
    # The loss was accepted, and the note that rack.py once gave that grain is no reason to refuse.
    details = minion.call("saltutil.sync_all", wait=True, details=True)
    assert details["not_loaded"]["grains.rack"] == "No module named 'x'"


@pytest.mark.skipif(SALT_RELEASE < (3008, 7), reason="no earlier Salt has these folders")
def test_the_modules_of_resources_are_tried(resync, master, minion):
    paths = ["_resources/box/states/tool.py", "_resources/modules/probe.py"]
    for path in paths:
        master.deploy(path, "def (")
    error = minion.fail("saltutil.sync_all", expect="resources.modules.probe")
    assert [word for word in error.split() if word.endswith(".py")] == paths
    for path in paths:
        master.write(path, "def works(): pass")
    details = minion.call("saltutil.sync_all", expect="resources.modules.probe", details=True)
    assert "not_loaded" not in details


@pytest.mark.one_line(3007)
def test_a_refusal_leaves_the_calling_run_its_code(resync, master, minion):
    master.deploy("_modules/app.py", "def main(): return helper()\ndef helper(): return 'old'")
    minion.call("saltutil.sync_modules", wait=True)
    renamed = "def main(): return other()\ndef other(): return 'new'\nPORT = undefined"
    states = {
        "before": run("app.main"),
        "push": edit(master.path("_modules/app.py"), renamed),
        "sync": {"saltutil.sync_modules": [{"wait": True}]},
        "after": run("app.main"),
    }
    master.deploy("run.sls", states)
    result = by_id(minion.begin("state.apply", "run").result().value)
    assert (result["sync"]["result"], returned(result["after"])) == (False, "old")


@pytest.mark.one_line(3007)
def test_a_file_that_cannot_be_written_keeps_the_others_out(resync, master, minion):
    master.write("_utils/kit.py", "OLD = 'old'")
    master.deploy("_modules/app.py", "from kit import OLD\ndef v(): return OLD")
    minion.call("saltutil.sync_all", wait=True)
    master.write("_utils/kit.py", "NEW = 'new'")
    master.write("_modules/app.py", "from kit import NEW\ndef v(): return NEW")
    assert "use sync_all" in minion.fail("saltutil.sync_utils", wait=True)

    # This makes the obstacle while it is on trial, and so after the plan.
    obstacle = minion.extmods / "utils/late.py"
    master.deploy("_utils/late.py", f"import os\nos.makedirs('{obstacle}/late.py', exist_ok=True)")
    try:
        assert "nothing was installed" in minion.fail("saltutil.sync_all", wait=True)
    finally:
        shutil.rmtree(obstacle)
    assert minion.call("app.v") == "old"


@pytest.mark.one_line(3006)
def test_the_old_files_come_back_if_the_daemon_keeps_its_data(resync, master, minion, tmp_path):
    answers = tmp_path / "answers"
    flaky_grain = tmp_path / "grain"

    def push(version):
        master.write("_utils/kit.py", f"V = {version}")
        master.write("_modules/app.py", f"import kit\ndef v(): return [kit.V, {version}]")
        grain = f"import kit\ndef g(): return {flaky(flaky_grain)} and {{'g': kit.V}} or 1 / 0"
        master.deploy("_grains/g.py", grain)

    def live():
        seen = minion.call(["app.v", "probe.grain", "probe.pillar"], [], ["g"], ["password"])
        return list(map(seen.get, ["app.v", "probe.grain", "probe.pillar"]))

    def source(on_failure):
        code = f"#!py\ndef run(): return {flaky(answers)} and {{'password': 'p'}} or {on_failure}"
        master.write("app.sls", code, tree="pillar")

    source("1 / 0")
    push(1)
    minion.call("saltutil.sync_all", wait=True)
    push(2)
    master.write("_states/added.py", "")
    for countdown, function in ((answers, "sync_all"), (flaky_grain, "sync_utils")):
        countdown.write_text("..")  # It answers the trial, and nobody after that.
        assert "nothing was installed" in minion.fail(f"saltutil.{function}", wait=True)
        countdown.unlink()
        assert live() == [[1, 1], 1, "p"]
        assert not (minion.extmods / "states/added.py").exists()

    # This source fails without an error, first for the daemon alone and then for the trial too.
    source("{}")
    arguments = {"expect": "I@password:*", "timeout": 2 * minion.ample_timeout()}
    answers.write_text("..")
    assert "still unmet: I@password:*" in minion.fail("saltutil.sync_all", **arguments)
    assert live() == [[1, 1], 1, "p"]


@pytest.mark.one_line(3006)
def test_the_ways_out_install_whatever_is_served(resync, master, minion):
    synced = minion.extmods / "modules/bad.py"
    master.deploy("_modules/bad.py", "first")
    assert minion.call("saltutil.sync_modules", wait=False) == ["modules.bad"]
    master.pillar(saltutil={"keep_last_good": False})
    minion.call("saltutil.refresh_pillar", wait=True)
    master.pillar(value="taken")
    master.write("_modules/bad.py", "second")
    error = minion.fail("saltutil.sync_all", wait=True)
    assert "_modules/bad.py raises NameError" in error and WAY_OUT not in error
    assert (synced.read_text(), minion.call("probe.pillar", "value")) == ("second", "taken")


@pytest.mark.one_line(3006)
def test_old_broken_files_and_odd_helpers_stop_no_push(master, own):
    for path, code in RELICS.items():
        master.write(path, code)
    master.write("_utils/once.py", ONCE)
    master.write("_utils/pack/__init__.py", "")
    master.write("_utils/pack/core.py", "def a(): return 'a'")
    master.write("_grains/gone.py", "def gone(): return {'gone': 1}")
    master.deploy("_grains/counted.py", "import once\ndef counted(): return {'counted': 1}")
    minion = own.minion(master)
    static = write(minion.conf / "grains", "role: web")
    minion.call("saltutil.refresh_grains")
    until(lambda: minion.call("match.compound", "G@counted:1 and G@role:web"))

    # No waiting call has yet seen where a grain comes from, and the broken one is not blamed.
    static.unlink()
    assert minion.call("saltutil.refresh_pillar", wait=True) is True
    master.path("_grains/gone.py").unlink()
    master.write("_utils/pack/__init__.py", "from .core import a")
    master.deploy("_modules/good.py", "import once, pack\ndef v(): return pack.a()")
    for note in minion.root.glob("cache/saltutil-wait-*"):
        note.unlink()
    relics = ["grains.relic", "modules.relic", "returners.relic", "utils.relic"]
    assert sorted(minion.call("saltutil.pending")["not_loaded"]) == relics
    details = minion.call("saltutil.sync_all", wait=True, details=True)
    assert sorted(details["not_loaded"]) == relics and "newly_not_loaded" not in details
    assert "broken before: _modules/relic.py has a syntax error on line 1" in minion.log()
    assert minion.call("good.v") == "a"
    static.write_text("role: db")
    minion.call("saltutil.refresh_grains")
    until(lambda: minion.call("probe.grain", "role") == "db")
    assert minion.call("match.compound", "G@counted:1 and not G@gone:1")
    assert minion.call("saltutil.pending", expect="grains.relic")["unmet"][0].startswith(
        "grains.rel"
    )

    master.write("_modules/relic.py", "print 'y'")
    master.write("_states/picky.py", "def __virtual__(): return undefined")
    master.deploy("_grains/new.py", "def new(): return 1 / 0")
    error = minion.fail("saltutil.sync_all", wait=True)
    named = [word for word in error.split() if word.endswith(".py")]
    assert named == ["_grains/new.py", "_modules/relic.py", "_states/picky.py"]
    assert "extmod_blacklist" in error


@pytest.mark.one_line(3007)
def test_random_pushes_go_live_or_change_nothing(resync, master, minion):
    pusher = Pusher(master, minion, seed=SALT_LINE)
    for _ in range(8):
        pusher.push()
    assert pusher.wrong == []
    assert pusher.counts["good"] and pusher.counts["bad"]

"""The sync loses nothing, and follows stock's rules for the master's pillar cache."""

import fcntl
import os

import pytest

from tests.lab import SALT_RELEASE, own_files, until


def modules(minion):
    return {path.name for path in (minion.extmods / "modules").glob("*.py")}


def test_an_unchanged_sync_lists_once_and_downloads_nothing(master, minion):
    before = master.requests()
    assert not any(minion.call("saltutil.sync_all", saltenv="base", refresh=False).values())
    used = master.requests() - before
    synced = len(list(minion.extmods.glob("*/*.py")))
    assert used == {"_file_list": 1, "_file_hash": synced, "_return": 1}


@pytest.mark.skipif(SALT_RELEASE < (3008, 7), reason="no earlier Salt warns of it")
def test_a_module_in_two_environments_is_warned_of(resync, master, minion):
    for env in ("base", "prod"):
        master.deploy("_modules/twice.py", f"ENV = {env!r}", env=env)
    minion.call("saltutil.sync_modules", saltenv="base,prod")
    assert "_modules/twice.py is in more than one of the saltenvs" in minion.log()


@pytest.mark.one_line(3007)
def test_a_mistyped_saltenv_deletes_nothing(doomed, minion):
    error = minion.fail("saltutil.sync_all", saltenv="bsae", wait=True)
    assert "does not serve saltenv 'bsae'; it has: base, prod" in error
    assert not any(minion.call("saltutil.sync_all", saltenv="base,bsae").values())
    assert "saltutil.sync_all deleted nothing" in minion.log()
    assert doomed.exists()
    minion.call("saltutil.sync_all")
    assert not doomed.exists()


@pytest.mark.one_line(3007)
def test_a_broken_pillar_deletes_nothing_by_the_top_file(doomed, master, minion):
    master.write("app.sls", "a: [b", tree="pillar")
    minion.call("saltutil.refresh_pillar")  # a waiting call would keep the good pillar
    until(lambda: minion.call("probe.pillar", "_errors"))
    master.pillar()
    minion.call("saltutil.sync_modules")
    error = minion.fail("saltutil.sync_modules", wait=True)
    assert "modules that look stale were kept: the pillar had errors" in error
    assert doomed.exists()
    minion.call("saltutil.sync_all", wait=True)
    assert not doomed.exists()


@pytest.mark.one_line(3006)
def test_a_broken_top_file_deletes_nothing_even_at_the_jobs_second_sync(doomed, master, minion):
    master.deploy("top.sls", "base: [")
    assert "the top file failed to render" in minion.fail("saltutil.sync_all", wait=True)
    sync = {"module.run": [{"saltutil.sync_modules": [{"refresh": False}]}]}
    master.deploy("run.sls", {"first": sync, "second": sync})
    minion.call("state.sls", "run")
    assert doomed.exists()


@pytest.mark.one_line(3007)
def test_a_local_error_spoils_only_its_own_module_type(resync, master, minion):
    master.deploy("_modules/blocked.py", "")
    master.deploy("_states/later.py", "")
    (minion.extmods / "modules/blocked.py").mkdir()
    result = minion.call("saltutil.sync_all", extmod_blacklist={"beacons": None, "states": None})
    assert (result["modules"], result["states"]) == ([], ["states.later"])
    assert "could not sync _modules" in minion.fail("saltutil.sync_all", wait=True)
    (minion.extmods / "modules/blocked.py").rmdir()


@pytest.mark.one_line(3007)
def test_editors_droppings_and_a_trailing_comma_do_no_harm(resync, master, minion):
    master.deploy("_modules/._tool.py", "\0\5")
    link = master.path("_modules/.#tool.py")
    link.symlink_to("nowhere")
    master.clear_list_cache()
    try:
        assert minion.call("saltutil.sync_modules", "base,", wait=True) == ["modules.._tool"]
    finally:
        link.unlink()


@pytest.mark.one_line(3007)
def test_a_syntax_error_fails_and_keeps_the_working_copy(resync, master, minion):
    master.deploy("_modules/tool.py", "def says(): return 'works'")
    minion.call("saltutil.sync_modules", wait=True)
    master.write("_modules/tool.py", "def says(:")
    cause = "_modules/tool.py has a syntax error on line 1"
    assert cause in minion.fail("saltutil.sync_modules", wait=True)
    assert minion.call("tool.says") == "works"
    assert minion.call("saltutil.sync_modules") == ["modules.tool"]
    assert minion.call("saltutil.sync_modules", wait=True) == []


@pytest.mark.file_roots
@pytest.mark.one_line(3006)
def test_the_override_does_not_delete_or_break_itself(resync, master, minion):
    (minion.extmods / "modules/_saltutil_dropped_by_the_next_release.py").touch()
    ours = modules(minion) - {"probe.py"}
    master.deploy("run.sls", {"nothing": {"test.nop": []}}, env="prod")
    master.deploy("top.sls", {"prod": {"*": ["run"]}}, env="prod")
    for args, kwargs in (
        (["saltutil.sync_all"], {"saltenv": "prod", "wait": True}),
        (["state.highstate"], {"saltenv": "prod"}),
        (["saltutil.sync_all"], {"saltenv": "base", "extmod_whitelist": "foo"}),
    ):
        minion.call(*args, **kwargs)
        assert modules(minion) == ours
        assert (minion.extmods / "states" / "saltutil_refresh.py").exists()
    master.write("_modules/saltutil.py", "def (")
    assert minion.call("saltutil.sync_modules", saltenv="base") == ["modules.probe"]
    assert minion.call("saltutil.refresh_pillar", wait=True) is True


@pytest.mark.file_roots
@pytest.mark.one_line(3007)
def test_clear_cache_spares_only_the_override(resync, master, minion):
    assert minion.call("saltutil.clear_cache") is True
    left = {path.name for path in minion.extmods.rglob("*.py")}
    assert left == {path.name for path in own_files()}
    assert minion.call("saltutil.sync_all", wait=True)["modules"] == ["modules.probe"]


@pytest.mark.one_line(3007)
def test_files_are_replaced_whole_even_within_one_second(resync, master, minion):
    master.deploy("_modules/tool.py", "def says(): return 1")
    minion.call("saltutil.sync_modules")
    synced = minion.extmods / "modules" / "tool.py"
    assert minion.call("tool.says") == 1
    synced.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(synced, 65534, 65534)
    before = synced.stat()
    with synced.open() as reader:
        master.write("_modules/tool.py", "def says(): return 2")
        minion.call("saltutil.sync_modules")
        assert reader.read() == "def says(): return 1"
    assert minion.call("tool.says") == 2
    assert (synced.stat().st_uid, synced.stat().st_mode) == (before.st_uid, before.st_mode)


@pytest.mark.one_line(3007)
def test_syncs_take_turns(resync, master, minion):
    for number in range(10):
        master.deploy(f"_modules/tool{number}.py", "x = 1\n" * 2000)
    lock = os.open(minion.extmods, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    jobs = [minion.begin("saltutil.sync_modules", wait=True, timeout=90) for _ in range(3)]
    assert "another sync" in minion.fail("saltutil.sync_modules", wait=True, timeout=2)
    assert "tool0.py" not in modules(minion)
    os.close(lock)
    assert sorted(len(job.value()) for job in jobs) == [0, 0, 10]
    assert {path.read_text() for path in minion.extmods.glob("modules/tool*.py")} == {
        "x = 1\n" * 2000
    }


@pytest.mark.one_line(3006)
def test_the_masters_pillar_cache_holds_no_waiting_call_back(own):
    master = own.master(pillar_cache=True)
    master.pillar(value=1)
    minion = own.minion(master)
    minion.call("saltutil.refresh_pillar", wait=True)
    cases = [
        ("refresh_grains", {}, True),
        ("sync_all", {}, True),
        ("refresh_pillar", {"clean_cache": False}, False),
        ("refresh_pillar", {}, True),
    ]
    for value, (function, kwargs, fresh) in enumerate(cases, 2):
        master.pillar(value=value)
        minion.call(f"saltutil.{function}", wait=True, **kwargs)
        assert (minion.call("probe.pillar", "value") == value) is fresh, (function, kwargs)
    master.pillar(value="for the job")
    assert minion.call("probe.around", "refresh_pillar", "value")["pillar"] == "for the job"

    read = {"module.run": [{"probe.pillar": ["value"]}]}
    master.deploy("run.sls", {"refresh": {"saltutil.refresh_pillar": []}, "read": read})
    assert "'probe.pillar': 'cli'" in str(
        minion.call("state.apply", "run", pillar={"value": "cli"})
    )

    gate = master.relay.hold()
    minion.call("saltutil.refresh_grains")
    gate.reached()
    master.pillar(value="shared")
    functions = ["saltutil.refresh_grains", "saltutil.refresh_pillar", "saltutil.sync_grains"]
    minion.call(functions, [], [], [])
    gate.open()
    until(lambda: minion.call("probe.pillar", "value") == "shared")

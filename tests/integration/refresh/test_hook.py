"""The hook comes, is upgraded and goes without a restart, and leaves nothing behind."""

import pytest

from tests.lab import REPO, own_files, until

CLEAN = {"wrapped": 4, "stacked": False, "schedule": []}


def files(minion):
    paths = (path for path in minion.root.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts and "proc" not in path.parts}


@pytest.mark.main
def test_first_call_after_sync_modules_and_after_a_restart(lab, master, own):
    minion = lab.minion(master).start()
    minion.call("saltutil.sync_modules")
    for value in ("first", "restarted"):
        assert minion.call("saltutil.hook_status")["hook"] is None
        before = files(minion)
        master.pillar(value=value)
        jobs = [minion.begin("saltutil.refresh_pillar", wait=True) for _ in range(3)]
        assert [job.value() for job in jobs] == [True] * 3
        assert minion.call("probe.pillar", "value") == value
        assert minion.call("probe.daemon") == CLEAN
        assert files(minion) == before
        if value == "first":
            minion.kill()
            minion.start()


@pytest.mark.one_line(3006)
def test_hook_status(master, minion):
    minion.call("saltutil.refresh_pillar", wait=True)
    status = minion.call("saltutil.hook_status")
    assert status["path"].endswith("saltutil.py")
    assert status["hook"] == {
        "release": status["release"],
        "protocol": 1,
        "pid": minion.daemon().pid,
    }
    last = status["masters"][master.host]["last_refresh"]
    assert (last["outcome"], last["cause"]) == ("fresh", None)
    assert last["time"].endswith("+00:00")


@pytest.mark.file_roots
@pytest.mark.one_line(3008)
def test_a_newer_release_takes_over(master, own):
    minion = own.minion(master)
    minion.call("saltutil.refresh_pillar", wait=True)
    status = minion.call("saltutil.hook_status")
    source = master.path("_modules/saltutil.py").read_text()
    for release in ("8.0.0", "9.0.0"):
        master.write("_modules/saltutil.py", source.replace(status["release"], release))
        minion.call("saltutil.sync_modules", wait=True)
        master.pillar(value=release)
        minion.call("saltutil.refresh_pillar", wait=True)
        assert minion.call("probe.pillar", "value") == release
        assert minion.call("saltutil.hook_status")["hook"] == {**status["hook"], "release": release}
    assert minion.call("probe.daemon") == CLEAN


@pytest.mark.file_roots
@pytest.mark.parametrize(
    "how",
    [
        pytest.param("remove", marks=pytest.mark.one_line(3006)),
        pytest.param("blacklist", marks=pytest.mark.one_line(3007)),
    ],
)
def test_uninstalling_restores_stock(master, own, how):
    minion = own.minion(master)
    minion.call("saltutil.refresh_pillar", wait=True)
    if how == "remove":
        for path in own_files():
            master.path(path.relative_to(REPO)).unlink()
        master.clear_list_cache()
        minion.call("saltutil.sync_all", wait=True)
    else:
        names = [".".join(path.relative_to(REPO).with_suffix("").parts[1:]) for path in own_files()]
        minion.call("saltutil.sync_all", extmod_blacklist=",".join(names))
    until(lambda: minion.call("probe.daemon")["wrapped"] == 0)
    assert list(minion.extmods.rglob("*saltutil*")) == []
    assert "not available" in minion.fail("saltutil.hook_status")
    master.pillar(value="stock")
    minion.call("saltutil.refresh_pillar", wait=True)
    until(lambda: minion.call("probe.pillar", "value") == "stock")


@pytest.mark.file_roots
@pytest.mark.one_line(3006)
def test_a_missing_or_broken_sibling_leaves_a_way_to_sync_the_fix(master, own):
    minion = own.minion(master)
    sibling = minion.extmods / "modules" / "_saltutil_overlay.py"
    sibling.unlink()
    assert minion.call("saltutil.refresh_pillar", wait=True) is True  # it has fetched the file
    served = master.path(f"_modules/{sibling.name}")
    source = served.read_text()
    for damage in (
        lambda: (served.unlink(), sibling.unlink()),
        lambda: sibling.write_text("def ("),
    ):
        damage()
        error = minion.fail("saltutil.refresh_pillar", wait=True)
        assert "saltutil.sync_modules wait=False" in error
        assert minion.call("saltutil.refresh_modules", **{"async": False}) is True
        master.deploy(f"_modules/{sibling.name}", source)
        mended = minion.call("saltutil.sync_modules", wait=False)
        assert mended in ([], ["modules._saltutil_overlay"]) and sibling.read_text() == source
        assert minion.call("saltutil.refresh_pillar", wait=True) is True


@pytest.mark.file_roots
@pytest.mark.one_line(3007)
def test_a_daemon_that_cannot_load_the_hook_fails_the_call(master, own):
    minion = own.minion(master)
    hook = minion.extmods / "modules" / "_saltutil_hook.py"
    hook.write_text("raise RuntimeError('not in this daemon')")
    error = minion.fail("saltutil.refresh_pillar", wait=True, timeout=0)
    assert "does not load the saltutil-wait hook" in error
    until(lambda: minion.call("probe.daemon") == {**CLEAN, "wrapped": 0})


@pytest.mark.one_line(3006)
def test_malformed_and_foreign_events_are_ignored_or_refused(master, minion):
    minion.call("saltutil.refresh_pillar", wait=True)
    events = [
        [{}, "saltutil_wait/request"],
        [{"id": 7}, "saltutil_wait/request"],
        [{"id": "a", "protocol": 1, "steps": "all"}, "saltutil_wait/request"],
        [{"id": "b", "protocol": 99, "steps": ["pillar_refresh"]}, "saltutil_wait/request"],
        [{"id": "c", "protocol": 1, "slot": "x"}, "saltutil_wait/suspect"],
        [{"id": "d", "proxy_target": "nobody"}, "saltutil_wait/request"],
        [{"id": None, "slot": []}, "saltutil_wait/done"],
    ]
    gate, before = master.relay.hold(), master.compiles()
    job = minion.begin("saltutil.refresh_pillar", wait=True)
    gate.reached()
    with minion.tap() as bus:
        minion.call(["event.fire"] * len(events), *events)
        until(lambda: b"speaks only protocol 1" in bus and b"does not know this kind" in bus)
    gate.open()
    assert job.value() is True
    assert master.compiles() - before == 1

"""Success means live, and everything else is a loud failure."""

import pytest

from tests.lab import SALT_LINE, until

SECRET = "s3cret-9f2c"


@pytest.mark.main(wine=True)
def test_new_pillar_is_live_and_matches_after_one_compile(master, minion):
    master.pillar(role="web")
    before = master.compiles()
    assert minion.call("saltutil.refresh_pillar", wait=True) is True
    assert master.compiles() - before == 1
    assert minion.matches("I", "role:web")
    assert minion.call("probe.pillar", "role") == "web"


@pytest.mark.main(wine=True)
def test_code_then_grains_then_pillar(resync, master, minion):
    master.deploy("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
    master.deploy("_modules/fresh.py", "def says(): return __pillar__['place']")
    master.write("app.sls", "place: in-{{ grains.get('rack') }}", tree="pillar")
    result = minion.call("saltutil.sync_all", wait=True)
    assert (result["grains"], result["modules"]) == (["grains.rack"], ["modules.fresh"])
    assert minion.matches("G", "rack:r7")
    assert minion.call("fresh.says") == "in-r7"


@pytest.mark.one_line(3006)
def test_refresh_grains_with_and_without_pillar(resync, master, minion):
    master.write("app.sls", "place: in-{{ grains.get('rack') }}", tree="pillar")
    (minion.conf / "grains").write_text("rack: r1")
    assert minion.call("saltutil.refresh_grains", wait=True, timeout=60) is True
    assert minion.matches("I", "place:in-r1")
    (minion.conf / "grains").write_text("rack: r2")
    assert minion.call("saltutil.refresh_grains", wait=True, refresh_pillar=False) is True
    assert minion.call("probe.grain", "rack") == "r2"
    assert minion.call("probe.pillar", "place") == "in-r1"


@pytest.mark.one_line(3008)
def test_grains_that_cannot_be_read_fail_the_call(resync, master, minion):
    static = minion.conf / "grains"
    static.write_text("role: db\nrack: r1: r2\n")
    error = minion.fail("saltutil.refresh_grains", wait=True)
    assert f"the grains could not be read: {static} is not valid YAML near line 2" in error
    static.write_text("role:db")
    assert "does not hold 'name: value' pairs" in minion.fail("probe.around", "refresh_grains", "a")
    static.write_text("role: db\nrole: web")  # which only 3008 accepts
    master.deploy("_grains/role.py", "def helper(key): return key")
    accepted = minion.begin("saltutil.sync_grains", wait=True).result().ok
    assert accepted == (minion.call("probe.grain", "role") == "web") == (SALT_LINE >= 3008)
    static.write_text("# none")
    master.write("_grains/role.py", "def role(): raise OSError('offline')")
    cause = "the custom grain role.role raised"
    assert cause in minion.fail("saltutil.sync_grains", wait=True)
    minion.call("saltutil.sync_grains", refresh=False)
    assert minion.call("saltutil.refresh_grains", wait=True) is True


@pytest.mark.one_line(3007)
def test_sync_without_refresh_only_copies(resync, master, minion):
    master.deploy("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
    before = master.compiles()
    result = minion.call("saltutil.sync_all", saltenv="base", wait=True, refresh=False)
    assert result["grains"] == ["grains.rack"]
    assert master.compiles() == before
    assert minion.call("probe.grain", "rack") is None


@pytest.mark.one_line(3008)
def test_without_wait_the_call_returns_first(master, minion):
    master.pillar(value="async")
    gate = master.relay.hold()
    assert minion.call("saltutil.refresh_pillar", wait="False") is True
    gate.reached()
    assert minion.call("probe.pillar", "value") != "async"
    gate.open()
    until(lambda: minion.call("probe.pillar", "value") == "async")


@pytest.mark.one_line(3006)
def test_timeout_fails_and_the_refresh_still_lands(master, minion):
    timeout = minion.ample_timeout()
    master.pillar(value="late")
    gate = master.relay.hold()
    error = minion.fail("saltutil.refresh_pillar", wait=True, timeout=timeout)
    assert f"timed out after {timeout} s waiting for" in error
    assert "may still land" in error
    gate.open()
    until(lambda: minion.call("probe.pillar", "value") == "late")
    assert minion.waiting() == 0


@pytest.mark.one_line(3007)
def test_render_error_fails_the_cli_module_run_and_salt_function(master, minion):
    call = {"saltutil.refresh_pillar": [{"wait": True}]}
    function = [{"name": "saltutil.refresh_pillar"}, {"tgt": minion.id}, {"kwarg": {"wait": True}}]
    pillar = str(master.path("app.sls", tree="pillar"))
    master.deploy("orchestrate.sls", {"refresh": {"salt.function": function}})
    master.deploy(
        "run.sls",
        {
            "break": {"file.managed": [{"name": pillar}, {"contents": "a: [b"}]},
            "refresh": {"module.run": [call]},
        },
    )
    cause = "the pillar failed to render: Rendering SLS"
    assert cause in minion.fail("state.apply", "run")
    cli = master.command("salt_main", minion.id, "saltutil.refresh_pillar", "wait=True")
    assert cause in cli.error()
    master.write("top.sls", {"base": {minion.id: ["app"]}}, tree="pillar")
    assert cause in master.command("salt_run", "state.orchestrate", "orchestrate").error()
    master.pillar()
    assert minion.call("saltutil.refresh_pillar", wait=True) is True


@pytest.mark.main
def test_an_earlier_refresh_does_not_answer_for_ours(master, minion):
    minion.call("saltutil.refresh_pillar", wait=True)
    master.pillar(value="old")
    earlier, ours = master.relay.hold(), master.relay.hold()
    minion.call("saltutil.refresh_pillar")
    earlier.reached()
    master.pillar(value="new")
    job = minion.begin("saltutil.refresh_pillar", wait=True)
    ours.reached()  # the hook gives up on the earlier one after its patience
    earlier.open()
    until(lambda: minion.call("probe.pillar", "value") == "old")
    assert minion.call("test.ping") and not job.done()
    ours.open()
    assert job.value() is True
    assert minion.call("probe.pillar", "value") == "new"


@pytest.mark.parametrize(
    "hooked",
    [pytest.param(True, marks=pytest.mark.one_line(3007)), False],
    ids=["queued", "before-the-hook"],
)
def test_an_older_slower_refresh_cannot_undo_ours(master, own, hooked):
    minion = own.minion(master)
    if hooked:
        minion.call("saltutil.refresh_pillar", wait=True)
    master.pillar(value="old")
    older = master.relay.hold()
    minion.call("saltutil.refresh_pillar")
    older.reached()
    master.pillar(value="new")
    assert minion.call("saltutil.refresh_pillar", wait=True) is True
    before = master.compiles()
    older.open()

    def settled():
        return (
            "dropped a late pillar" in minion.log() or minion.call("probe.pillar", "value") != "new"
        )

    until(settled)
    assert minion.call("probe.pillar", "value") == "new"
    until(lambda: master.compiles() > before, "the compile that repairs the master's caches")


@pytest.mark.file_roots
@pytest.mark.one_line(3008)
def test_callers_share_the_next_compile(master, own):
    minion = own.minion(master)
    # On a busy machine, the queue would give up on the first refresh before all have asked.
    with open(minion.extmods / "modules/_saltutil_daemon_connection.py", "a") as queue:
        queue.write("PATIENCE = 600")
    minion.call("saltutil.refresh_pillar", wait=True)
    gate, before = master.relay.hold(), master.compiles()
    minion.call("saltutil.refresh_pillar")
    gate.reached()
    master.pillar(value="shared")
    minion.call(["saltutil.refresh_pillar"] * 8, *[[]] * 8)
    job = minion.begin("saltutil.refresh_pillar", wait=True)
    until(lambda: job.done() or minion.waiting() == 10)
    gate.open()
    assert job.value() is True
    assert minion.call("probe.pillar", "value") == "shared"
    assert master.compiles() - before == 2  # Stock Salt: ten.


@pytest.mark.parametrize(
    "local",
    [
        pytest.param([], marks=pytest.mark.one_line(3007)),
        pytest.param(["--local"], marks=pytest.mark.one_line(3008)),
    ],
    ids=["remote", "local"],
)
def test_salt_call_without_a_daemon_succeeds(lab, master, own, local):
    minion = lab.minion(master)
    minion.salt_call("saltutil.sync_all").value()
    # With no limit, sitting the timeout out would never end.
    arguments = "saltutil.refresh_pillar", "wait=True", "timeout=0", "details=True"
    details = minion.salt_call(*local, *arguments).value()
    assert (details["return"], details["masters"]) == (True, {})


@pytest.mark.main(wine=True)
@pytest.mark.one_line(3006)
def test_salt_call_without_a_daemon_reports_a_broken_pillar(lab, master, own):
    minion = lab.minion(master)
    minion.salt_call("saltutil.sync_all").value()
    master.write("app.sls", "a: {{ grains.rack }}", tree="pillar")
    master.deploy("_modules/tool.py", "")
    assert "Rendering SLS 'app'" in minion.salt_call("saltutil.sync_all", "wait=1").error()
    master.deploy("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
    assert minion.salt_call("saltutil.sync_grains", "wait=1").value() == ["grains.rack"]


@pytest.mark.one_line(3008)
def test_bad_arguments_stop_before_anything_happens(master, minion):
    before = master.requests()
    assert "wait must be" in minion.fail("saltutil.sync_all", wait="maybe")
    assert "timeout must be" in minion.fail("saltutil.refresh_pillar", wait=True, timeout=-1)
    assert set(master.requests() - before) == {"_return"}


def test_no_pillar_value_reaches_a_bus_a_log_or_the_disk(own):
    master = own.master(pillar_safe_render_error=False)
    schedule = {"job": {"function": "test.echo", "args": [SECRET], "days": 9}}
    master.pillar(password=SECRET, schedule=schedule)
    minion = own.minion(master, log_level_logfile="debug")
    # As it starts, stock Salt logs the whole schedule at this level.
    (minion.root / "logs" / "minion.log").write_text("")
    with master.tap() as master_bus, minion.tap() as minion_bus:
        master.pillar(password=f"{SECRET}-2", schedule=schedule)
        kwargs = {"wait": True, "details": True, "notify_master": True}
        details = minion.call("saltutil.refresh_pillar", **kwargs)
        until(lambda: b"refresh/complete" in master_bus)
        assert SECRET.encode() not in minion_bus + master_bus
        master.write("app.sls", f"password: {SECRET}-3\nb: {{{{ nope }}}}", tree="pillar")
        error = minion.fail("saltutil.refresh_pillar", **kwargs)
        until(lambda: b"refresh/failed" in master_bus)
        # The master may store a return before it puts that on its bus.
        until(lambda: SECRET.encode() in master_bus, "the job's return")
    assert details["changed"]["pillar"] == ["password"]
    assert "Rendering SLS 'app' failed, render error" in error
    assert b"saltutil_wait/done" in minion_bus
    # The master's own error text is the exception, and only on its way to the caller.
    assert f"password: {SECRET}-3" in error
    # That is the hook's answer and the job's return, which later lines pass through the daemon.
    assert minion_bus.count(SECRET.encode()) <= 2 and master_bus.count(SECRET.encode()) == 1
    files = (path for path in minion.root.rglob("*") if path.is_file())
    assert [line for line in minion.log().splitlines() if SECRET in line] == []
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


@pytest.mark.one_line(3007)
def test_an_error_that_the_master_does_not_censor_is_not_repeated(route, own):
    master = route.master()
    stack = master.write("stack.cfg", "secrets.yml", tree="stack")
    master.write("secrets.yml", "password: good", tree="stack")
    master.configure(ext_pillar=[{"stack": str(stack)}])
    minion = own.minion(route.started(master))
    master.write("outer.sls", {"again": {"saltutil.apply": [{"mods": "inner"}]}})
    master.deploy("inner.sls", {"nothing": {"test.nop": []}})

    with master.tap() as master_bus, minion.tap() as minion_bus:
        # It breaks after the sync of saltutil.apply, and before the inner run compiles its own.
        start, trial, daemon = (master.relay.hold() for _ in range(3))
        start.open()
        trial.open()
        job = minion.begin("state.apply", "outer")
        daemon.reached()
        master.write("secrets.yml", "password: S3cret: x", tree="stack")
        daemon.open()
        errors = [job.error()]
        errors.append(minion.fail("saltutil.refresh_pillar", wait=True, notify_master=True))
        errors.append(minion.fail("saltutil.pending"))
        errors.append(str(minion.call("saltutil.hook_status")))
        until(lambda: b"refresh/failed" in master_bus)
    for error in errors:
        assert "Failed to load ext_pillar stack (details in the master's log)" in error
    assert "S3cret" in master.log()
    assert "S3cret" not in "".join([*errors, minion.log()])
    assert b"S3cret" not in master_bus + minion_bus

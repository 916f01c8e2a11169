"""No pillar value reaches an event, a log or a file."""

import pytest

from tests.lab import until

SECRET = "s3cret-9f2c"


def test_no_pillar_value_reaches_a_bus_a_log_or_the_disk(own):
    master = own.master(pillar_safe_render_error=False)
    # If the job ran, Salt itself would put its arguments on the bus.
    job = {"function": "test.echo", "args": [SECRET], "days": 9, "run_on_start": False}
    schedule = {"job": job}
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

"""A sync deletes what the master has dropped, but nothing on a doubt, and never the override."""

import pytest

from tests.lab import own_files, until
from tests.lab.modules import modules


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


@pytest.mark.one_line(3008)
def test_bystanders_fail_no_sync_and_stop_no_deleting(unusual):
    master = unusual.master
    master.write("_modules/test_tool.py", "")
    master.write("_modules/pack/__init__.py", "def says(): return 'works'")
    master.write("_modules/pack/templates/conf.py", "{% if x %}PORT = {{ port }}{% endif %}")
    master.path("_modules/dangling.py").symlink_to("nowhere")
    retired = master.deploy("_modules/retired.py", "")
    assert "modules.retired" in unusual.call("saltutil.sync_all", wait=True)["modules"]
    retired.unlink()
    assert "_modules/retired.py" in unusual.call("cp.list_master")
    assert unusual.call("saltutil.sync_all", wait=True, details=True)["removed"] == [
        "modules.retired"
    ]
    assert unusual.call("pack.says") == "works"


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

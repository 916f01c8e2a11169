"""Success means that the change has arrived, past the caches, and that its code loads."""

import pathlib
import shutil
import subprocess
import sysconfig

import pytest

from tests.lab import until
from tests.lab.daemons import write
from tests.lab.manual import example
from tests.lab.states import by_id, edit, only, returned, run

EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", "%s", -1};
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
"""


@pytest.mark.main(wine=True)
@pytest.mark.one_line(3007)
def test_a_match_is_repeated_until_it_holds(resync, master, minion):
    (minion.conf / "grains").write_text("role: web")
    master.pillar(tier="prod")
    conditions = ["G@role:web and I@tier:prod", "modules.probe"]
    before = master.compiles()
    assert minion.call("saltutil.refresh_grains", expect=conditions) is True
    assert master.compiles() - before == 2

    before = master.compiles()
    gate = master.relay.hold()
    job = minion.begin("saltutil.refresh_pillar", expect="I@db:host:*", details=True)
    gate.reached()
    master.pillar(tier="prod", db={"host": "db1"})
    gate.open()
    assert job.value()["changed"]["pillar"] == ["db"]
    assert master.compiles() - before == 3


@pytest.mark.one_line(3006)
def test_unmet_conditions_are_named_and_malformed_ones_refused(master, minion):
    master.pillar(db={"host": "s3cret"})
    conditions = ["I@db:host:*", "I@db:port:*", "modules.absent"]
    error = minion.fail(
        "saltutil.refresh_pillar", expect=conditions, timeout=minion.ample_timeout()
    )
    assert error.endswith("still unmet: modules.absent (not on the minion); I@db:port:*")
    before = master.requests()
    assert "needs wait=True" in minion.fail("saltutil.sync_all", expect="modules.a", wait=False)
    assert "is incomplete" in minion.fail("saltutil.sync_all", expect="I@a:b and")
    assert set(master.requests() - before) == {"_return"}


@pytest.mark.one_line(3008)
def test_expect_in_a_state_run_and_without_a_daemon(lab, master, minion, own):
    master.pillar()
    states = {
        "refresh": {"saltutil.refresh_pillar": [{"expect": "I@late:*"}]},
        "sync": {"saltutil.sync_modules": [{"expect": ["modules.probe", "I@cli:*"]}]},
        "read": run("probe.pillar", "late"),
    }
    master.deploy("run.sls", states)
    before = master.compiles()
    job = minion.begin("state.apply", "run", pillar={"cli": "given"})
    until(lambda: master.compiles() - before >= 3 and minion.waiting() == 0)
    master.pillar(late="here")
    assert returned(by_id(job.value())["read"]) == "here"

    alone = lab.minion(master)
    alone.salt_call("saltutil.sync_modules").value()
    gate = master.relay.hold()
    call = alone.salt_call("saltutil.refresh_pillar", "expect=I@later:*")
    gate.reached()
    master.pillar(later="here")
    gate.open()
    assert call.value() is True


@pytest.mark.one_line(3006)
def test_a_masterless_sync_sees_what_the_previous_state_wrote(route, own):
    tree = route.master()  # never started: it only lends its folders
    minion = route.local_minion(tree)
    states = {
        "write": edit(tree.path("_modules/fresh.py"), "def v(): return 'seen'"),
        "sync": {"saltutil.sync_modules": [{"wait": True}]},
        "use": run("fresh.v"),
    }
    tree.write("run.sls", states)
    minion.salt_call("saltutil.sync_all").value()
    assert returned(by_id(minion.salt_call("state.apply", "run").value())["use"]) == "seen"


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


@pytest.mark.one_line(3007)
def test_a_module_is_judged_by_the_new_grains_and_pillar(resync, master, minion):
    master.pillar(licence="yes")
    master.write("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
    virtual = "def __virtual__(): return 'rack' in __grains__ and 'licence' in __pillar__"
    master.deploy("_modules/racked.py", f"{virtual}\ndef v(): return 1")
    details = minion.call("saltutil.sync_all", expect="modules.racked", details=True)
    assert "not_loaded" not in details
    assert minion.call("racked.v") == 1


@pytest.mark.one_line(3007)
def test_what_was_seen_to_load_is_remembered_and_the_note_may_be_damaged(
    resync, master, minion, tmp_path
):
    loads = tmp_path / "loads"
    master.deploy("_returners/counted.py", f"open({str(loads)!r}, 'a').write(__name__ + ' ')")

    def trials():
        minion.call("saltutil.sync_returners", wait=True)
        return loads.read_text().count("trial")

    assert (trials(), trials()) == (1, 1)
    for note in (minion.root / "cache").glob("saltutil-wait-*.json"):
        note.write_text('{"damaged": 1')
    assert (trials(), trials()) == (2, 2)


@pytest.mark.one_line(3006)
def test_old_helpers_leave_the_process(resync, master, minion):
    grain = "import helper\nfrom kit import part\ndef g(): return {'g': [helper.V, part.V]}"
    master.write("_grains/g.py", grain)
    master.write("run.sls", {"nothing": {"test.nop": []}})
    master.write("top.sls", {"base": {"*": ["run"]}})

    def deploy(version):
        master.write("_utils/helper.py", f"V = {version}")
        master.deploy("_utils/kit/part.py", f"V = {version}")

    for version in (1, 2):
        deploy(version)
        minion.call("saltutil.sync_all", wait=True)
        assert minion.call("probe.grain", "g") == [version, version]
    deploy(3)
    minion.call("state.highstate")
    minion.call("saltutil.refresh_grains", wait=True)
    assert minion.call("probe.grain", "g") == [3, 3]


@pytest.mark.one_line(3007)
def test_a_replaced_c_extension_needs_a_restart(master, own, tmp_path):
    include = pathlib.Path(sysconfig.get_path("include"))
    if not shutil.which("cc") or not (include / "Python.h").exists():
        pytest.skip("needs a C compiler and Python's headers")

    def build(version):
        source = write(tmp_path / "native.c", EXTENSION % version)
        target = master.write("_utils/native.so", "")
        subprocess.run(["cc", "-shared", "-fPIC", f"-I{include}", source, "-o", target], check=True)
        master.clear_list_cache()

    master.write("_grains/g.py", "import native\ndef g(): return {'g': native.__doc__}")
    build("one")
    minion = own.minion(master)
    minion.call("saltutil.sync_all", wait=True)
    assert minion.call("probe.grain", "g") == "one"
    build("two")
    error = minion.fail("saltutil.sync_all", wait=True)
    assert "_utils/native.so in a running process: the minion needs a restart" in error


def test_later_jinja_in_the_same_file_sees_the_refresh(resync, master, minion):
    master.pillar(key="old", dropped="yes")
    master.deploy(
        "run.sls",
        f"""
        {{% set before = pillar['key'] %}}
        {{% do salt['file.write']('{master.path("app.sls", tree="pillar")}', 'key: new') %}}
        {{% do salt['file.write']('{minion.conf / "grains"}', 'key: grain') %}}
        {{% do salt['saltutil.refresh_pillar'](wait=True) %}}
        {{{{ [before, pillar['key'], grains['key'], 'dropped' in pillar] | join('-') }}}}:
          test.nop: []
        """,
    )
    assert only(minion.call("state.apply", "run"))["name"] == "old-new-grain-False"


@pytest.mark.one_line(3006)
def test_the_manuals_recipes(resync, master, minion):
    master.pillar(release="one", db={"host": "db1"})
    master.write("_modules/fresh.py", "")
    master.deploy("run.sls", example("jinja") + example("expect"))
    result = by_id(minion.call("state.apply", "run"))
    assert result["use"]["name"] == "one"
    assert result["ready"]["changes"] == {"modules": ["modules.fresh"]}


@pytest.mark.one_line(3007)
def test_no_daemon_needs_proof(master, minion):
    edited = minion.conf / "minion.d" / "edited.conf"
    master.pillar(value="reached")
    try:
        write(edited, {"hash_type": "sha512"})
        assert minion.salt_call("saltutil.refresh_pillar", "wait=True").value() is True
        write(edited, {"sock_dir": "elsewhere"})
        error = minion.salt_call("saltutil.refresh_pillar", "wait=True").error()
        other = "--local", "--id=other", "saltutil.refresh_pillar", "wait=True"
        assert minion.salt_call(*other).value() is True
    finally:
        edited.unlink()
    assert minion.call("probe.pillar", "value") == "reached"
    assert "its event bus is not where the configuration says" in error


@pytest.mark.one_line(3008)
def test_both_compile_at_once_and_the_master_targets_by_the_daemons(master, minion):
    master.deploy("run.sls", {"refresh": {"saltutil.refresh_pillar": []}})
    start, *gates = (master.relay.hold() for _ in range(3))
    start.open()
    before, job = master.compiles(), minion.begin("state.apply", "run")
    for gate in gates:
        gate.reached()
    master.relay.open_gates()
    job.value()
    assert master.compiles() - before == 3

    # This run's pillar is not the daemon's, which only the compiled result shows.
    master.write("app.sls", "asker: {{ 'job' if opts.saltenv else 'daemon' }}", tree="pillar")
    before = master.compiles()
    minion.call("state.apply", "run")
    assert master.compiles() - before == 4
    assert minion.matches("I", "asker:daemon")


def test_expect_takes_what_salt_matches_and_refuses_what_never_holds(master, minion):
    master.pillar(users={"ann": {"shell": "/bin/bash"}})
    assert minion.call("saltutil.refresh_pillar", expect="J@users:*:shell:/bin/.*sh") is True
    before = master.compiles()
    for condition, cause in [
        ("N@web", "only the master knows the nodegroup"),
        ("E@db.*", "only about the minion's id"),
        ("I@a:b or R@%web", "needs the range library"),
    ]:
        assert cause in minion.fail("saltutil.refresh_pillar", expect=condition)
    assert master.compiles() == before

"""A ``_utils`` module that a process has imported is imported anew when it has changed."""

import zipfile

import pytest

from tests.lab import until
from tests.lab.daemons import write
from tests.lab.manual import example
from tests.lab.pushes import ONCE
from tests.lab.states import by_id, returned, run

# Its value shows whether it has been imported again.
CONNECTION = "import uuid\nID = uuid.uuid4().hex"
OPTIONAL = """
try:
    import {} as library
except ImportError:
    library = None
def has(): return library is not None
"""


@pytest.mark.one_line(3007)
def test_a_helper_keeps_its_state_from_the_first_waiting_call_on(master, own):
    master.write("_utils/connection.py", CONNECTION)
    master.write("_utils/once.py", ONCE)
    master.write("_utils/rack.py", "NAME = str(1)")
    grain = "def g(): return {'rack': rack.NAME, 'connection': connection.ID}"
    master.deploy("_grains/g.py", f"import connection, once, rack\n{grain}")
    minion = own.minion(master)
    master.write("_utils/rack.py", "NAME = str(2)")
    minion.call("saltutil.sync_all", refresh=False)
    master.deploy("_modules/unrelated.py", "")
    # The job goes on, so all three look at their imports: the trial, the daemon and the job.
    assert minion.call("probe.around", "sync_all", "rack")["grain"] == "2"
    assert minion.call("probe.grain", "rack") == "2"

    connection = minion.call("probe.grain", "connection")
    master.write("_utils/rack.py", "NAME = str(3)")
    assert minion.call("probe.around", "sync_all", "connection")["grain"] == connection
    assert minion.call("match.compound", f"G@rack:3 and G@connection:{connection}")


@pytest.mark.one_line(3008)
def test_a_library_that_has_been_installed_since_is_seen(lab, master, own, tmp_path):
    calls = ["refresh_modules", "refresh_grains", "refresh_pillar", "sync_all"]
    master.write("_utils/connection.py", OPTIONAL.format("never_installed") + CONNECTION)
    master.write("_grains/kept.py", "import connection\ndef g(): return {'kept': connection.ID}")
    for call in calls:
        master.write(f"_utils/for_{call}.py", OPTIONAL.format(f"lib_{call}"))
        uses = f"from for_{call} import has\n"
        master.write(f"_grains/{call}.py", f"{uses}def g(): return {{{call!r}: has()}}")
        master.deploy(f"_modules/{call}.py", f"{uses}def v(): return has()")
    minion = lab.minion(master)
    minion.environment["PYTHONPATH"] = str(tmp_path)
    minion.start().deliver()
    assert minion.call("probe.grain", "refresh_modules") is False

    kept = set()
    for call in calls:
        # With its old time, the folder looks to Python as if its cached listing were still true.
        install = f"touch {tmp_path}/lib_{call}.py && touch -d @1000000000 {tmp_path}"
        states = {
            "before": {"test.nop": [{"unless": [{"fun": f"{call}.v"}]}]},
            "install": {"cmd.run": [{"name": install}]},
            "refresh": {"module.run": [{f"saltutil.{call}": [{"wait": True}]}]},
            "module": run(f"{call}.v"),
            "grain": run("probe.grain", call),
        }
        master.deploy("run.sls", states)
        result = by_id(minion.call("state.apply", "run"))
        assert result["before"]["comment"] == "Success!", call
        assert returned(result["module"]) is returned(result["grain"]) is True, call
        later = minion.call([f"{call}.v", "grains.item"], [], [call, "kept"])
        assert later[f"{call}.v"] is later["grains.item"][call] is True, call
        kept.add(later["grains.item"]["kept"])
    assert len(kept) == 1


def wheel_of_an_extension(folder):
    info = "saltext_acme-1.0.dist-info"
    files = {
        "acme_ext/__init__.py": "def dirs(): return {'modules': [__path__[0] + '/modules']}",
        "acme_ext/modules/acme.py": "def ping(): return 'pong'",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: saltext-acme\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[salt.loader]\nacme = acme_ext:dirs\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(folder / "saltext_acme-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)


@pytest.mark.one_line(3007)
def test_the_manuals_extension_is_used_in_the_run_that_installs_it(lab, master, own, tmp_path):
    wheel_of_an_extension(tmp_path)
    site = tmp_path / "site"
    site.mkdir()
    minion = lab.minion(master)
    minion.environment.update(PYTHONPATH=str(site), PIP_TARGET=str(site), PIP_NO_INDEX="1")
    # The lean lab reads the entry points only once.
    minion.environment.update(PIP_FIND_LINKS=str(tmp_path), LAB_LEAN="")
    master.deploy("run.sls", example("library"))
    result = by_id(minion.start().deliver().call("state.apply", "run"))
    assert returned(result["use it"]) == minion.call("acme.ping") == "pong"


@pytest.mark.one_line(3006)
def test_a_helper_that_a_plain_sync_has_replaced_names_the_restart(master, own):
    master.write("_utils/once.py", ONCE + "V = str(1)")
    master.deploy("_grains/g.py", "import once\ndef g(): return {'g': once.V}")
    minion = own.minion(master)
    master.write("_utils/once.py", ONCE + "V = str(2)")
    minion.call("saltutil.sync_all", refresh=False)
    for _ in range(2):
        error = minion.fail("saltutil.sync_all", wait=True)
        assert "_utils/once stays in use" in error
        assert "the minion needs a restart" in error


@pytest.mark.one_line(3007)
def test_a_helper_that_the_daemon_imported_is_reloaded(resync, master, minion):
    master.deploy("_grains/rack.py", "import racks\ndef rack(): return {'rack': racks.NAME}")
    for name in ("r1", "r2"):
        master.deploy("_utils/racks.py", f"NAME = {name!r}")
        minion.call("saltutil.sync_all", refresh=False)
        minion.call("saltutil.sync_all", wait=True)
        assert minion.call("probe.grain", "rack") == name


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


@pytest.mark.one_line(3008)
def test_helpers_that_are_reached_in_other_ways(resync, master, minion):
    master.pillar(token="s3cret")
    master.write("_utils/plug.py", "V = 1")
    master.write(
        "_utils/registry.py", "import importlib\nV = importlib.import_module('pl' + 'ug').V"
    )
    master.write("_utils/client.py", "KEYS = []\ndef ping(): raise OSError(KEYS)")
    master.write("_utils/kit/__init__.py", "")
    master.write("_utils/kit/lazy.py", "")
    grain = "def g(): return client.KEYS.append(__pillar__.get('token')) or {'g': registry.V}"
    master.deploy("_grains/g.py", f"import client, registry\n{grain}")
    minion.call("saltutil.sync_all", wait=True)
    master.write("_utils/plug.py", "V = 2")
    minion.call("saltutil.sync_all", wait=True)
    assert minion.call("probe.grain", "g") == 2

    master.write("_utils/kit/lazy.py", "def (")
    master.deploy("_modules/app.py", "import client\ndef __virtual__(): return client.ping()")
    error = minion.fail("saltutil.sync_all", wait=True)
    assert "_utils/kit/lazy.py has a syntax error" in error
    assert "_modules/app.py raises OSError on line 2" in error and "s3cret" not in error

    # The daemon has imported this helper, but nothing uses it any more.
    for path in ("_modules/app.py", "_grains/g.py"):
        master.path(path).unlink()
    master.deploy("_utils/client.py", "1 / 0")
    minion.call("saltutil.sync_all", refresh=False)
    assert "utils.client" in minion.call("saltutil.sync_all", wait=True, details=True)["not_loaded"]


@pytest.mark.one_line(3007)
def test_a_helper_that_runs_only_once_cannot_be_replaced_in_silence(master, own):
    master.write("_utils/once.py", ONCE)
    master.deploy("_grains/counted.py", "import once\ndef counted(): return {'counted': 1}")
    minion = own.minion(master)
    minion.call("saltutil.refresh_grains", wait=True)
    master.write("_utils/once.py", ONCE + "NEW = 1")
    assert "nothing was installed" in minion.fail("saltutil.sync_all", wait=True)
    minion.call("saltutil.sync_all", refresh=False)
    assert "the minion needs a restart" in minion.fail("saltutil.refresh_grains", wait=True)
    write(minion.conf / "grains", "role: db")
    minion.call("saltutil.refresh_grains")
    until(lambda: minion.call("match.compound", "G@counted:1 and G@role:db"))

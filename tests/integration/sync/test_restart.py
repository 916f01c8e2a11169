"""What only a restart can make live is named, and fails a call that expects it."""

import pathlib
import shutil
import subprocess
import sysconfig

import pytest

from tests.lab import REPO, until
from tests.lab.daemons import Command, write
from tests.lab.proxies import started_proxy
from tests.lab.states import by_id, edit, returned, run

ENGINE = "import time, pulse\ndef start():\n    time.sleep({})"
PROXY = """
    __proxyenabled__ = ["box"]
    MODEL = {!r}
    def init(opts): return True
    def initialized(): return True
    def shutdown(opts): pass
    def ping(): return MODEL
    """
EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", "%s", -1};
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
"""


@pytest.mark.main
@pytest.mark.one_line(3007)
def test_engines_and_log_handlers(lab, master, own):
    master.write("_utils/pulse.py", "")
    master.write("_engines/beat.py", ENGINE.format(1000))
    master.write("_engines/unused.py", ENGINE.format(1000))
    master.deploy("_log_handlers/audit.py", "def setup_handlers(): yield False")
    minion = lab.minion(master, engines=[{"heart": {"engine_module": "beat"}}])
    minion.salt_call("saltutil.sync_all").value()
    minion.start()

    def sync(**kwargs):
        return minion.call("saltutil.sync_all", wait=True, details=True, **kwargs)

    assert "needs_restart" not in sync(expect="engines.beat")
    master.write("_utils/pulse.py", "CHANGED = True")
    assert minion.call("saltutil.pending")["needs_restart"] == ["engines.beat"]
    master.write("_utils/pulse.py", "")

    master.write("_engines/beat.py", ENGINE.format(2000))
    master.write("_engines/unused.py", ENGINE.format(2000))
    master.write("_log_handlers/audit.py", "def setup_handlers(): yield None")
    unmet = minion.call("saltutil.pending", expect="engines.beat")["unmet"]
    assert unmet == ["engines.beat (the minion needs a restart)"]
    error = minion.fail("saltutil.sync_all", expect="engines.beat")
    assert "engines.beat only as it starts: the minion needs a restart" in error
    # The files are in place now, and the old engine still runs.
    assert "needs a restart" in minion.fail("saltutil.sync_all", expect="engines.beat")
    assert sync(expect="engines.unused")["needs_restart"] == ["engines.beat", "log_handlers.audit"]

    minion.kill()
    minion.start()
    assert "needs_restart" not in sync(expect="engines.beat")


@pytest.mark.one_line(3006)
def test_a_proxys_connection_module(lab, route, master, own):
    master.deploy("_proxy/box.py", PROXY.format("x1"))
    proxy = started_proxy(lab, route, "box", master, proxy={"proxytype": "box"})
    until(lambda: proxy.call("test.ping") == "x1")
    assert "needs_restart" not in proxy.call("saltutil.sync_all", details=True)
    master.write("_proxy/box.py", PROXY.format("x2"))
    for _ in range(2):
        assert proxy.call("saltutil.sync_all", details=True)["needs_restart"] == ["proxy.box"]
    assert proxy.call("test.ping") == "x1"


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


@pytest.mark.one_line(3008)
def test_a_waiting_sync_in_a_chroot_without_proc(lab, route, own, tmp_path):
    hide_proc = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*hide_proc, "true"], check=False).returncode:
        pytest.skip("needs the right to make namespaces")
    tree = route.master()  # never started: it only lends its folders
    minion = route.local_minion(tree)
    minion.salt_call("saltutil.sync_all").value()
    states = {
        "write": edit(tree.path("_modules/fresh.py"), "def v(): return 'seen'"),
        "sync": {"saltutil.sync_all": [{"wait": True}]},
        "use": run("fresh.v"),
    }
    tree.write("run.sls", states)
    salt_call = [lab.python, REPO / "tests/lab/launch.py", "salt_call", "-c", minion.conf]
    command = [*hide_proc, *salt_call, "--out=json", "--retcode-passthrough", "state.apply", "run"]
    # Salt itself starts without /proc only if it lacks psutil, as under chroot.apply.
    write(tmp_path / "psutil.py", "raise ImportError")
    # Without psutil, 3006 cannot import its modules in the order that the lean lab needs.
    result = Command(lab.start(command, {"PYTHONPATH": str(tmp_path), "LAB_LEAN": ""})).value()
    assert returned(by_id(result)["use"]) == "seen"

"""The grains are as a restart would read them, and only a source that has lost one is blamed."""

import json
import os
import shutil
import socket
import struct
import subprocess

import pytest

from tests.lab import until
from tests.lab.states import by_id, returned, run

OS_RELEASE = 'ID=debian\nNAME="Debian GNU/Linux"\nVERSION_ID="{0}"\nVERSION="{0} (v{0})"\n'
OF_THE_PROCESS = ("pid", "pythonpath", "disks", "ssds", "SSDs")


@pytest.fixture
def own_host(tmp_path):
    """A launcher that gives a daemon a host name and some files in /etc of its own."""
    unshare = ["unshare", "--uts", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs the right to make namespaces")
    # Both names resolve here, so that nothing asks a name server.
    hosts = f"127.0.0.1 {socket.gethostname()}\n127.0.0.1 renamed.example.com"
    (tmp_path / "hosts").write_text(hosts)
    (tmp_path / "os-release").write_text(OS_RELEASE.format(40))
    (tmp_path / "localtime").write_bytes(zone("AAA"))
    (tmp_path / "debian_version").write_text("")
    names = [path.name for path in tmp_path.iterdir() if os.path.exists(f"/etc/{path.name}")]
    mounts = "".join(f"mount --bind {tmp_path}/{name} /etc/{name} && " for name in names)
    return tmp_path, [*unshare, "sh", "-c", mounts + 'exec "$@"', "sh"]


def zone(name):
    """Build the file of a time zone that is UTC under a name of three letters."""
    return struct.pack(">4s16x6l lbb4s", b"TZif", 0, 0, 0, 0, 1, 4, 0, 0, 0, name.encode())


def test_core_grains_are_those_of_a_fresh_start(lab, master, own, own_host):
    etc, launcher = own_host
    minion = lab.minion(master)
    minion.launcher = launcher
    minion.start().deliver()
    minion.call("saltutil.refresh_grains", wait=True)
    before = minion.call("grains.items")

    (etc / "os-release").write_text(OS_RELEASE.format(41))
    (etc / "localtime").write_bytes(zone("BBB"))
    minion.call("cmd.run", "hostname renamed.example.com")
    minion.call("saltutil.refresh_grains", wait=True)
    live = minion.call("grains.items")
    assert (before["osrelease"], live["osrelease"]) == ("40", "41")
    assert live["nodename"] == live["fqdn"] == "renamed.example.com"

    read = f"{lab.python} -c 'import salt.scripts as s; s.salt_call()' -c {minion.conf} --local"
    fresh = json.loads(minion.call("cmd.run_stdout", f"{read} --out=json grains.items"))["local"]
    # A command gets another environment than the daemon that runs it.
    for grains in (live, fresh):
        grains["locale_info"] = grains["locale_info"]["timezone"]
    different = {name for name in live if live[name] != fresh.get(name, live[name])}
    assert different <= {*OF_THE_PROCESS, "cwd", "path", "systempath"}


@pytest.mark.one_line(3006)
def test_an_old_broken_source_is_not_blamed_for_a_grain_that_has_moved(master, own, tmp_path):
    facts = tmp_path / "facts"
    facts.write_text('{"rack": "r1"}')
    from_file = f"import json\ndef facts(): return json.load(open({str(facts)!r}))"
    master.deploy("_grains/first.py", from_file)
    minion = own.minion(master)
    minion.call("saltutil.refresh_grains", wait=True)

    # A plain sync breaks the first source, and the grain comes from another from then on.
    master.write("_grains/first.py", "def facts(): return 1 / 0")
    master.deploy("_grains/second.py", from_file + " | {'second': True}")
    minion.call("saltutil.sync_grains")
    until(lambda: minion.call("probe.grain", "second"))
    facts.write_text("{}")
    minion.call("saltutil.refresh_grains", wait=True)
    assert minion.call("probe.grain", "rack") is None

    facts.write_text("not JSON")
    assert "second.facts raised" in minion.fail("saltutil.refresh_grains", wait=True)


@pytest.mark.one_line(3008)
def test_any_grain_that_salt_accepts(resync, master, minion):
    grain = """
        import collections, enum
        class Tier(str, enum.Enum):
            GOLD = "gold"
        Size = enum.IntEnum("Size", "SMALL LARGE")
        def tier():
            return {"tier": Tier.GOLD, "sizes": collections.OrderedDict(disk=(Size.LARGE, 1.5))}
        """
    master.write("_grains/tier.py", grain)
    states = {
        "sync": {"saltutil.sync_grains": [{"wait": True}]},
        "refresh": {"saltutil.refresh_grains": [{"expect": "G@sizes:disk:1.5"}]},
        "read": run("probe.grain", "tier"),
    }
    master.deploy("run.sls", states)
    result = by_id(minion.call("state.apply", "run"))
    assert (result["refresh"]["changes"], returned(result["read"])) == ({}, "gold")


@pytest.mark.one_line(3008)
def test_a_grain_that_cannot_be_sent_is_named(resync, master, minion):
    master.deploy("_grains/odd.py", "def odd(): return {'handle': object()}")
    assert "the grain handle holds a value" in minion.fail("saltutil.sync_all", wait=True)

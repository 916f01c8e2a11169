"""After a waiting call, the master targets the resources that the minion has now."""

import pytest

from tests.lab import SALT_LINE, SALT_RELEASE

pytestmark = pytest.mark.skipif(SALT_LINE < 3008, reason="resources came with 3008")

RESOURCE = """
def discover(opts): {discover}
def init(opts): {init}
def initialized(): return True
def ping(): return True
def grains(): return dict(colour={colour})
"""


def deploy(master, kind, colour, discover=None, init="pass"):
    discover = discover or f"return list(__pillar__['resources'][{kind!r}])"
    code = RESOURCE.format(colour=colour, discover=discover, init=init)
    master.write(f"_resources/{kind}/modules/test.py", "def ping(): return True")
    master.deploy(f"_resources/{kind}/__init__.py", code)


def targeted(master, colour):
    matched = master.client.gather_minions(f"colour:{colour}", "grain")
    return sorted(name for name in matched if not name.startswith("minion"))


def test_resources_follow_code_and_pillar_and_a_fault_changes_none(master, own):
    master.pillar(resources={"box": {"box1": {}}, "can": {"can1": {}}, "cpus": 2})
    minion = own.minion(master)  # For cpus there is no module.
    deploy(master, "can", "'grey'")
    for colour in ("red", "blue"):
        deploy(master, "box", repr(colour))
        minion.call("saltutil.sync_all", wait=True)
        assert master.target("box1").matches("G", f"colour:{colour}")

    deploy(master, "box", "'green'")
    faults = [
        ({"colour": "1 / 0"}, "can.grains raised ZeroDivisionError"),
        ({"init": "1 / 0"}, "can.init raised ZeroDivisionError"),
        ({"discover": "return 1 / 0"}, "can.discover raised ZeroDivisionError"),
        ({"init": "pass\nimport x"}, "No module named 'x'"),
    ]
    if SALT_RELEASE >= (3008, 7):
        faults.append(({"discover": "yield 1 / 0"}, "what can.discover gives is broken"))
        faults.append(({"discover": "return [object()]"}, "what can.discover gives is broken"))
    for fault, cause in faults:
        deploy(master, "can", **{"colour": "'grey'", **fault})
        assert cause in minion.fail("saltutil.sync_resources", wait=True)
        assert (targeted(master, "blue"), targeted(master, "grey")) == (["box1"], ["can1"])
    deploy(master, "can", "1 / 0")
    assert "can.grains raised ZeroDivisionError" in minion.fail("saltutil.sync_all", wait=True)
    deploy(master, "can", "'grey'")
    minion.call("saltutil.sync_resources", wait=True)
    assert master.target("box1").matches("G", "colour:green")

    master.pillar(resources={"box": {"box2": {}}})
    minion.call("saltutil.refresh_pillar", wait=True)
    assert (targeted(master, "green"), targeted(master, "grey")) == (["box2"], [])
    assert master.target("box2").call("test.ping") is True

    master.pillar(resources={"cpus": 2})
    minion.call("saltutil.refresh_pillar", wait=True)
    assert targeted(master, "green") == []

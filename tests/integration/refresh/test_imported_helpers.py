"""A helper is imported anew if it has changed, and only then. Each daemon here has no hook yet."""

import pytest

from tests.lab.pushes import ONCE

COUNTER = """
import itertools
with open({!r}, "a") as log:
    log.write(".")
NUMBERS = itertools.count()
"""


def test_the_first_waiting_call_renews_only_what_has_changed(master, own, tmp_path):
    imports = tmp_path / "imports"
    master.write("_utils/counter.py", COUNTER.format(str(imports)))
    master.write("_utils/rack.py", "NAME = str(1)")
    master.deploy("_grains/g.py", "import counter, rack\ndef g(): return {'rack': rack.NAME}")
    minion = own.minion(master)
    master.write("_utils/rack.py", "NAME = str(2)")
    minion.call("saltutil.sync_all", refresh=False)
    master.deploy("_modules/unrelated.py", "")
    # The job goes on, so all three look at their imports: the trial, the daemon and the job.
    assert minion.call("probe.around", "sync_all", "rack")["grain"] == "2"
    assert minion.call("probe.grain", "rack") == "2"
    assert imports.read_text() == "."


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

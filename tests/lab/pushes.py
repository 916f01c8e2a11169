"""Random pushes of code, grains and pillar, and a model of what each must do to a minion.

The parts depend on each other: a module imports a helper, a grain indexes a pillar key, the pillar
uses another grain, and a ``__virtual__`` indexes both. So a push is good or bad only as a whole.
"""

import collections
import dataclasses
import random

# Each of these makes a push bad, whatever else is in it.
FAULTS = [
    "module raises",
    "module lacks an import",
    "module has a syntax error",
    "helper raises",
    "helper is renamed alone",
    "helper is retired",
    "grain raises",
    "grain lacks an import",
    "pillar is broken",
    "pillar lacks the grain's key",
    "pillar lacks the module's key",
    "__virtual__ exits",
]
EXTRA = {
    "absent": None,
    "works": "def v(): return 'works'",
    "declines": "def __virtual__(): return False\ndef v(): return 'works'",
    "lacks an import": "import no_such_library\ndef v(): return 'works'",
}
# A real tree has files like these: broken for years, and called by nobody. They make no push bad.
RELICS = {
    "_modules/relic.py": "print 'x'",
    "_returners/relic.py": "PORT = undefined",
    "_grains/relic.py": "def relic(): return {'relic': open('/only/on/other/hosts').read()}",
    "_utils/relic.py": "import sys\nsys.exit(1)",
}
# Salt's loader cannot take this helper on every line, and no process can run it twice.
ONCE = """
from __future__ import annotations
import builtins, dataclasses
assert not hasattr(builtins, "ran_once")
builtins.ran_once = True
@dataclasses.dataclass
class Counter:
    value: int = 0
"""
READS = {
    "app.v": [],
    "gated.v": [],
    "probe.grain": ["zone"],
    "probe.pillar": ["value"],
}


@dataclasses.dataclass(frozen=True)
class Tree:
    """What the master serves. Each number is the version of a part, or of a name."""

    module: int = 0
    helper: int = 0
    helper_name: int = 0
    rack: int = 0
    rack_name: int = 0
    value: int = 0
    zone: int = 0
    key_name: int = 0
    extra: str = "absent"
    fault: str | None = None

    @property
    def has_extra(self):
        return self.extra == "works"

    @property
    def has_bad_code(self):
        return self.fault is not None and not self.fault.startswith("pillar")

    def files(self):
        def when(fault, text):
            return f"{text}\n" if self.fault == fault else ""

        imported = f"NAME{self.helper_name}"
        defined = "RENAMED" if self.fault == "helper is renamed alone" else imported
        files = {
            **RELICS,
            "_utils/once.py": ONCE,
            "_utils/kit.py": when("helper raises", "1 / 0") + f"{defined} = {self.helper}",
            "_modules/app.py": (
                when("module raises", "PORT = undefined")
                + when("module lacks an import", "import jsno")
                + when("module has a syntax error", "def (")
                + f"from kit import {imported}\ndef v(): return [{self.module}, {imported}]"
            ),
            "_modules/gated.py": (
                "import sys\ndef __virtual__():\n"
                + when("__virtual__ exits", "    sys.exit(1)")
                + f"    return __pillar__['on{self.key_name}'] and "
                + f"bool(__grains__['rack{self.rack_name}'])\n"
                + f"def v(): return __grains__['rack{self.rack_name}']"
            ),
            "_grains/rack.py": (
                when("grain lacks an import", "import jsno")
                + "import once\ndef rack():\n"
                + when("grain raises", "    1 / 0")
                + f"    return {{'rack{self.rack_name}': 'r{self.rack}'}}"
            ),
            "_grains/zone.py": f"def zone(): return {{'zone': __pillar__['zone{self.key_name}']}}",
            "_modules/extra.py": EXTRA[self.extra],
        }
        if self.fault == "helper is retired":
            files["_utils/kit.py"] = None
        return files

    def pillar(self):
        lines = [f"value: {self.value}-{{{{ grains['rack{self.rack_name}'] }}}}"]
        if self.fault != "pillar lacks the grain's key":
            lines.append(f"zone{self.key_name}: z{self.zone}")
        if self.fault != "pillar lacks the module's key":
            lines.append(f"on{self.key_name}: true")
        if self.fault == "pillar is broken":
            lines.append("a: [b")
        return "\n".join(lines)

    def answers(self):
        """Return what ``READS`` give once this tree is live."""
        return {
            "app.v": [self.module, self.helper],
            "gated.v": f"r{self.rack}",
            "probe.grain": f"z{self.zone}",
            "probe.pillar": f"{self.value}-r{self.rack}",
        }

    def is_good_after(self, live):
        loses_extra = live.has_extra and self.extra == "lacks an import"
        return self.fault is None and not loses_extra


class Pushes:
    """Draws pushes, and serves them. Its user sets ``live`` to each that has gone live."""

    def __init__(self, master, luck):
        self.master = master
        self.live = Tree()
        self._luck = luck
        self._faults = []
        self._served = {}
        self.serve(self.live)

    def next_tree(self):
        numbers = [field.name for field in dataclasses.fields(Tree) if field.type is int]
        edited = self._luck.sample(numbers, self._luck.randint(1, 4))
        changes = {name: getattr(self.live, name) + 1 for name in edited}
        if self._luck.random() < 0.4:
            changes["extra"] = self._luck.choice(list(EXTRA))
        if self._luck.random() < 0.5:
            # Without putting back, so that a short run meets as many kinds as it can.
            self._faults = self._faults or self._luck.sample(FAULTS, len(FAULTS))
            changes["fault"] = self._faults.pop()
        return dataclasses.replace(self.live, **changes)

    def serve(self, tree):
        for path, text in tree.files().items():
            if text is None:
                self.master.path(path).unlink(missing_ok=True)
            elif text != self._served.get(path):
                self.master.write(path, text)
        self._served = tree.files()
        self.master.write("app.sls", tree.pillar(), tree="pillar")
        self.master.clear_list_cache()


class Pusher:
    """Pushes to one minion. It counts good and bad pushes, and keeps those that went wrong."""

    def __init__(self, master, minion, seed):
        self.master = master
        self.minion = minion
        self.counts = collections.Counter()
        self.wrong = []
        self._luck = random.Random(seed)
        self._pushes = Pushes(master, self._luck)
        minion.call("saltutil.sync_all", refresh=False)
        minion.call("saltutil.sync_all", wait=True, timeout=120)

    def push(self):
        tree = self._pushes.next_tree()
        good = tree.is_good_after(self._pushes.live)
        touches_extra = tree.extra != self._pushes.live.extra
        self._pushes.serve(tree)
        files = self._on_disk()
        predicted = self.minion.begin("saltutil.pending", timeout=120).result()
        problems = []
        if self._on_disk() != files:
            problems.append("pending changed a file")
        if predicted.ok != good:
            problems.append(f"pending said {predicted.value}")

        details, seen_by_job = self._sync()
        succeeded = isinstance(details, dict)
        if succeeded != good:
            problems.append(f"the call said {details}")
        if succeeded:
            self._pushes.live = tree
        elif self._on_disk() != files:
            problems.append("a refusal changed a file")
        if succeeded and predicted.ok and _changes(details) != _changes(predicted.value):
            problems.append(f"pending said {predicted.value}, and the call {details}")
        seen_by_next_job = self._read([], [])
        for seen in filter(None, (seen_by_job, seen_by_next_job)):
            if seen != self._pushes.live.answers():
                problems.append(f"a job saw {seen}, and not {self._pushes.live.answers()}")
        # Only now and then: to find a function missing, Salt loads every module that it has.
        if (
            touches_extra
            and self.minion.begin("extra.v").result().ok != self._pushes.live.has_extra
        ):
            problems.append(f"extra.v is not as it would be if it {self._pushes.live.extra}")

        self.counts["good" if good else "bad"] += 1
        if problems:
            self.wrong.append((tree, problems))

    def _sync(self):
        """Sync, half of the time in a job that goes on. Return the result, and what that saw."""
        arguments = {"wait": True, "details": True, "timeout": 120}
        if self._luck.random() < 0.5:
            return self.minion.begin("saltutil.sync_all", **arguments).result().value, None
        seen = self._read(["saltutil.sync_all"], [[{**arguments, "__kwarg__": True}]])
        return seen.pop("saltutil.sync_all"), seen

    def _read(self, functions, arguments):
        job = self.minion.begin([*functions, *READS], *arguments, *READS.values())
        return job.result().value

    def _on_disk(self):
        paths = (path for path in self.minion.extmods.rglob("*") if path.is_file())
        return {path: path.read_bytes() for path in paths if "__pycache__" not in path.parts}


def _changes(result):
    """Bring the results of ``pending`` and of ``details`` into one shape."""
    changes = result.get("changed", result)
    modules = result.get("modules") or [*result.get("synced", ()), *result.get("removed", ())]
    return changes["pillar"], changes["grains"], sorted(modules), result.get("newly_not_loaded")

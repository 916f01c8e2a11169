"""Random pushes with other actors between the push and its rollout, and a model of the verdict.

A history is one minion's way from a push to the rollout's verdict on it. Each minion draws its own
actors, so one push makes several histories. Every second minion has ``saltutil.keep_last_good``.
"""

import collections
import dataclasses
import random

from .daemons import REPO
from .fleet import installer, rollout
from .pushes import READS, Pushes

# What may happen on one minion, and on the master for some of them.
ON_A_MINION = {
    "highstate": ("state.highstate", {}),
    "plain sync": ("saltutil.sync_all", {}),
    "dry run": ("saltutil.pending", {"timeout": 120}),
}
ON_THE_MASTER = ("dry run", "try", "stock sync", "revert")


class Histories:
    """One master and its minions. It counts the histories, and keeps those that went wrong."""

    def __init__(self, lab, minions, seed):
        self.counts = collections.Counter()
        self.wrong = []
        self._luck = random.Random(seed)
        self._master = master = lab.master(relay=False)
        master.write("_modules/probe.py", (REPO / "tests/lab/probe.py").read_text())
        master.write("top.sls", {"base": {"*": ["site"]}})
        master.write("site.sls", {"nothing": {"test.nop": []}})
        self._pushes = Pushes(master, self._luck)
        master.start()
        self._minions = []
        for number in range(minions):
            guard = {"saltutil.keep_last_good": True, "saltutil.timeout": 120}
            self._minions.append(lab.minion(master, **guard if number % 2 else {}).launch())
        installer(master)
        for minion in self._minions:
            minion.ready()
        # Otherwise the master would refuse most bad pushes before any minion is asked.
        self._master_judges(False)
        self._roll_out().value()

    def push(self):
        """Push, let the actors come first, and roll out."""
        pushes = self._pushes
        tree = pushes.next_tree()
        pushes.serve(tree)
        self._master_judges(self._luck.random() < 0.3)
        done = {minion.id: [] for minion in self._minions}
        problems = {minion.id: [] for minion in self._minions}
        actor = self._luck.choice([*ON_THE_MASTER, None, None, None])

        self._act_on_minions(tree, done, problems)
        if actor == "revert":
            tree = pushes.live
            pushes.serve(tree)
        elif actor == "stock sync":
            self._master.command("salt_run", "saltutil.sync_all").value()
        elif actor:
            self._check_verdict(tree, actor == "dry run", problems)
        if actor:
            for steps in done.values():
                steps.append(f"{actor} by the master")
            self._act_on_minions(tree, done, problems)
        good = self._check_verdict(tree, False, problems)

        for minion in self._minions:
            self.counts["good" if good else "bad"] += 1
            self.counts.update(set(done[minion.id]))
            if problems[minion.id]:
                self.wrong.append((tree, minion.id, done[minion.id], problems[minion.id]))

    def _master_judges(self, judges):
        """A rollout reads the master's configuration anew."""
        self._master.configure(**{"saltutil.keep_last_good": judges})

    def _roll_out(self, *arguments):
        return rollout(self._master, "*", *arguments)

    def _act_on_minions(self, tree, done, problems):
        jobs = {}
        for minion in self._minions:
            if actor := self._luck.choice([*ON_A_MINION, "highstate", None]):
                function, arguments = ON_A_MINION[actor]
                jobs[minion] = minion.begin(function, **arguments)
                done[minion.id].append(actor)
        for minion, job in jobs.items():
            job.result()
            problems[minion.id] += self._holds_bad_code(minion, tree)

    def _check_verdict(self, tree, dry_run, problems):
        """Roll out, and compare with the model. Tell whether the push is good."""
        good = tree.is_good_after(self._pushes.live)
        result = self._roll_out(f"test={dry_run}").result().value
        passed = result["pending" if dry_run else "live"]
        if good and not dry_run:
            self._pushes.live = tree
        for minion in self._minions:
            # A master that refuses the push tries no minion.
            refused = minion.id in result["failed"] or (result["error"] and not good)
            if (minion.id in passed, bool(refused)) != (good, not good):
                problems[minion.id].append(f"test={dry_run} said {result['summary']}")
            problems[minion.id] += self._holds_bad_code(minion, tree)
        if good and not dry_run:
            jobs = {minion: minion.begin([*READS], *READS.values()) for minion in self._minions}
            for minion, job in jobs.items():
                if (seen := job.result().value) != tree.answers():
                    problems[minion.id].append(f"a job saw {seen}, and not {tree.answers()}")
        return good

    def _holds_bad_code(self, minion, tree):
        """Name the files of a bad push that a guarded minion has taken."""
        if not minion.config.get("saltutil.keep_last_good") or not tree.has_bad_code:
            return []
        sound = dataclasses.replace(tree, fault=None).files()
        bad = {path: text for path, text in tree.files().items() if text != sound[path]}
        held = {path: minion.extmods / path.removeprefix("_") for path in bad}
        texts = {path: file.read_text() if file.exists() else None for path, file in held.items()}
        return [f"it is guarded, and holds {path}" for path in bad if texts[path] == bad[path]]

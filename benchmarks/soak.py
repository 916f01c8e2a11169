"""Check the promise at volume: ``python -m benchmarks.soak``.

The part ``pushes`` makes random pushes, and compares what each does with a model. The part
``histories`` rolls such pushes out, after a highstate or another actor has met them first.

The parts ``ours`` and ``stock`` make calls under faults, with and without the override.
Concurrent callers raise a counter in pillar and make waiting calls, among stock-style refreshes,
random pillar delays, broken pillars, broken grains and master restarts. After a success, the daemon
must never hold a value older than the one written before that call began. No call may leave it with
a broken pillar or without a grain, or outlive its timeout by over a second. No module may be lost.
"""

import argparse
import collections
import concurrent.futures
import itertools
import json
import pathlib
import random
import sys
import threading
import time

import salt.version
from salt.exceptions import SaltClientError

from tests.lab import Lab, own_files, until
from tests.lab.daemons import write
from tests.lab.histories import Histories
from tests.lab.pushes import Pusher
from tests.lab.routes import Route

PUSHERS = 3  # Each has a master and a minion. A push is partly spent waiting.
SITES, MINIONS = 2, 4  # For the histories. One push makes one for each minion of its site.
CALLERS, RESTARTS, MAX_SECONDS = 5, 4, 1800
PILLAR = """#!py
import random, time
def run():
    value = int(open({!r}).read())
    luck = random.Random(value)
    time.sleep(luck.choices([0, 0.3, 1.5, 6], [60, 30, 8, 2])[0] * luck.uniform(0.8, 1.2))
    if value % 100 in range(30, 35):
        raise ValueError("a broken pillar")
    return {{"counter": value}}
"""
BROKEN_GRAINS = range(80, 85)


class Soak:
    def __init__(self, lab, ours, total):
        self.folder, self.ours, self.total = lab.root, ours, total
        self.give_up = time.monotonic() + MAX_SECONDS
        self.counter, self.turn = itertools.count(1), threading.Lock()
        write(lab.root / "counter", "0")
        self.master = lab.master(relay=False, worker_threads=8)
        self.master.write("app.sls", PILLAR.format(str(lab.root / "counter")), tree="pillar")
        witness = pathlib.Path(__file__).with_name("soak_witness.py").read_text()
        for kind in ("executors", "beacons"):
            write(lab.root / "code" / kind / "witness.py", witness)
        self.master.write("_modules/canary.py", "")
        if ours:
            self.master.serve(own_files())
        self.minion = lab.minion(
            self.master.start(),
            soak=str(lab.root),
            module_dirs=[str(lab.root / "code")],
            module_executors=["witness"],
            beacons={"witness": [{"interval": 1}]},
            # Or the refreshes that do not wait would take the broken data, as stock's do.
            saltutil={"keep_last_good": True},
        )
        write(self.minion.conf / "grains", "colour: teal")
        self.minion.start().deliver()
        until(lambda: self.read("held"), "the witness")
        self.began = time.time()

    def read(self, name):
        return [json.loads(line) for line in self.text(name).split("\n")[:-1]]

    def going(self):
        return self.text("calls").count("\n") < self.total and time.monotonic() < self.give_up

    def caller(self, seed):
        luck = random.Random(seed)
        while self.going():
            timeout = luck.choice([2, 10, 10, 20])
            try:
                with self.turn:
                    value = next(self.counter)
                    write(self.folder / "counter", str(value))
                    broken = value % 100 in BROKEN_GRAINS
                    write(self.minion.conf / "grains", "colour: " + "[" * broken + "teal")
                    if luck.random() < 0.2:
                        self.minion.begin("event.fire", {}, "pillar_refresh")
                    function = "saltutil.refresh_pillar"
                    if luck.random() < 0.1:
                        if self.ours:
                            function = "saltutil.sync_all"
                        else:  # stock's cannot wait
                            self.minion.begin("saltutil.sync_all")
                    job = self.minion.begin(function, wait=True, timeout=timeout)
            except SaltClientError as exc:
                print(f"  a publish failed: {exc}", file=sys.stderr)
                continue
            # A job that is published while the minion reconnects never starts.
            lost = time.monotonic() + timeout + 5
            while job.jid not in self.text("calls") and time.monotonic() < lost:
                time.sleep(0.05)

    def text(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def run(self):
        with concurrent.futures.ThreadPoolExecutor(CALLERS) as pool:
            callers = [pool.submit(self.caller, seed) for seed in range(CALLERS)]
            for restart in range(1, RESTARTS + 1):
                due = self.total * restart // (RESTARTS + 1)
                while self.going() and self.text("calls").count("\n") < due:
                    time.sleep(0.5)
                with self.turn:
                    self.master.kill()
                    self.master.start()
                    self.minion.answers()
            for caller in callers:
                caller.result()
        time.sleep(10)  # for any late refresh to land
        return self.read("calls")[: self.total], [
            span for span in self.read("held") if span["since"] > self.began
        ]


def judge(calls, held):
    """Return the counts that describe the run, and those that must be zero."""

    def stale(call):
        # Broken data is counted apart, or one broken pillar would undo every earlier success.
        later = (span for span in held if span["until"] > call["end"] and span["whole"])
        return any(span["value"] < call["floor"] for span in later)

    def damaged(call):
        during = (s for s in held if s["until"] > call["start"] and s["since"] < call["end"])
        return not all(span["whole"] for span in during)

    successes, failures = ([call for call in calls if call["ok"] is ok] for ok in (True, False))
    counts = {
        "calls": len(calls),
        "succeeded": len(successes),
        "timed out": sum(call["end"] - call["start"] >= call["timeout"] for call in failures),
    }
    wholeness = itertools.groupby(span["whole"] for span in held)
    faults = {
        "successes that were stale or undone": sum(map(stale, successes)),
        "times that the minion took broken data": sum(not whole for whole, _ in wholeness),
        "successes while the minion held broken data": sum(map(damaged, successes)),
        "failures while the minion held broken data": sum(map(damaged, failures)),
        "overruns": sum(call["end"] - call["start"] > call["timeout"] + 1 for call in calls),
        "modules lost": sum(a["module"] > b["module"] for a, b in itertools.pairwise(held)),
    }
    return counts, faults


def calls_under_faults(ours, total):
    with Lab(lean=False) as lab:
        calls, held = Soak(lab, ours, total).run()
    counts, faults = judge(calls, held)
    kept = len(calls) == total and counts["succeeded"] and not any(faults.values())
    return {**counts, **faults}, kept or not ours


def random_pushes(total):
    def push_all(pusher, share):
        for _ in share:
            pusher.push()

    with Lab() as lab:
        route = Route("file_roots", lab)
        pushers = []
        for seed in range(PUSHERS):
            master = route.started(route.master())
            pushers.append(Pusher(master, lab.minion(master).start().deliver(), seed))
        shares = [range(first, total, PUSHERS) for first in range(PUSHERS)]
        with concurrent.futures.ThreadPoolExecutor(PUSHERS) as pool:
            list(pool.map(push_all, pushers, shares))
    counts = sum((pusher.counts for pusher in pushers), collections.Counter())
    wrong = [each for pusher in pushers for each in pusher.wrong]
    for tree, problems in wrong:
        print(tree, *problems, sep="\n  ", file=sys.stderr)
    return {
        "good pushes": counts["good"],
        "bad pushes": counts["bad"],
        "wrong": len(wrong),
    }, not wrong


def random_histories(total):
    def run_site(seed):
        with Lab() as lab:
            site = Histories(lab, MINIONS, seed)
            for _ in range(seed * MINIONS, total, SITES * MINIONS):
                known = len(site.wrong)
                site.push()
                for history in site.wrong[known:]:
                    print(*history, sep="\n  ", file=sys.stderr, flush=True)
        return site

    with concurrent.futures.ThreadPoolExecutor(SITES) as pool:
        sites = list(pool.map(run_site, range(SITES)))
    counts = sum((site.counts for site in sites), collections.Counter())
    wrong = sum(len(site.wrong) for site in sites)
    return {**dict(sorted(counts.items())), "wrong": wrong}, not wrong


def main():
    parts = {
        "pushes": random_pushes,
        "histories": random_histories,
        "ours": lambda total: calls_under_faults(True, total),
        "stock": lambda total: calls_under_faults(False, total),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000, help="or pushes, or histories")
    parser.add_argument("--only", action="append", choices=parts)
    options = parser.parse_args()
    status = 0
    for name in options.only or parts:
        counts, kept = parts[name](options.calls)
        print(f"Salt {salt.version.__version__}, {name}")
        for what, count in counts.items():
            print(f"{count:6} {what}", flush=True)
        if not kept:
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())

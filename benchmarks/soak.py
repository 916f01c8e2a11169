"""Check the promise at volume, with and without the override: ``python -m benchmarks.soak``.

Concurrent callers raise a counter in pillar and make waiting calls, among stock-style refreshes,
random pillar delays and master restarts. After a success, the daemon must never hold a value older
than the one written before that call began; and no call may outlive its timeout by over a second.
"""

import argparse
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

CALLERS, RESTARTS, MAX_SECONDS = 5, 4, 1800
PILLAR = """#!py
import random, time
def run():
    value = int(open({!r}).read())
    luck = random.Random(value)
    time.sleep(luck.choices([0, 0.3, 1.5, 6], [60, 30, 8, 2])[0] * luck.uniform(0.8, 1.2))
    return {{"counter": value}}
"""


class Soak:
    def __init__(self, lab, ours, total):
        self.folder, self.total = lab.root, total
        self.give_up = time.monotonic() + MAX_SECONDS
        self.counter, self.turn = itertools.count(1), threading.Lock()
        write(lab.root / "counter", "0")
        self.master = lab.master(relay=False, worker_threads=8)
        self.master.write("app.sls", PILLAR.format(str(lab.root / "counter")), tree="pillar")
        witness = pathlib.Path(__file__).with_name("soak_witness.py").read_text()
        for kind in ("executors", "beacons"):
            write(lab.root / "code" / kind / "witness.py", witness)
        if ours:
            self.master.serve(own_files())
        self.minion = lab.minion(
            self.master.start(),
            soak=str(lab.root),
            module_dirs=[str(lab.root / "code")],
            module_executors=["witness"],
            beacons={"witness": [{"interval": 1}]},
        ).start()
        self.minion.call("saltutil.sync_all")
        until(lambda: self.read("held"), "the witness")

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
                    write(self.folder / "counter", str(next(self.counter)))
                    if luck.random() < 0.2:
                        self.minion.begin("event.fire", {}, "pillar_refresh")
                    job = self.minion.begin("saltutil.refresh_pillar", wait=True, timeout=timeout)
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
        return self.read("calls")[: self.total], self.read("held")


def judge(calls, held):
    """Return the counts of successes, of successes that were stale or undone, and of overruns."""
    successes = [call for call in calls if call["ok"]]
    broken = sum(
        any(span["until"] > call["end"] and span["value"] < call["floor"] for span in held)
        for call in successes
    )
    return len(successes), broken, sum(c["end"] - c["start"] > c["timeout"] + 1 for c in calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--only", choices=["stock", "ours"])
    options = parser.parse_args()
    kept = True
    for side in [options.only] if options.only else ["ours", "stock"]:
        with Lab(lean=False) as lab:
            calls, held = Soak(lab, side == "ours", options.calls).run()
        successes, broken, overruns = judge(calls, held)
        print(
            f"Salt {salt.version.__version__}, {side}: {len(calls)} calls, {successes} succeeded, "
            f"{broken} of those were stale or undone, {overruns} outlived the timeout",
            flush=True,
        )
        if side == "ours":
            kept = len(calls) == options.calls and successes > 0 and not broken and not overruns
    return 0 if kept else 1


if __name__ == "__main__":
    sys.exit(main())

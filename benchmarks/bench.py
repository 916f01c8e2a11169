"""Measure saltutil-wait against stock Salt on real daemons: ``python -m benchmarks.bench``.

Each side has a master and a minion of its own, with the same files but for the override. Timed
jobs alternate between the sides, from the publish until the return is in the job cache. With
``--beside``, an earlier release of ours takes stock's place.
"""

import argparse
import concurrent.futures
import contextlib
import itertools
import math
import os
import platform
import statistics
import time

import psutil
import salt.config
import salt.version

from tests.lab import REPO, SALT_LINE, Lab, own_files, until
from tests.lab.routes import RELEASES, files_of
from tests.lab.states import only

MODULE = "def number():\n    return {}\n" + "# padding\n" * 200
LOAD_TIME = """
import time
def measure():
    start = time.perf_counter()
    __salt__["saltutil.find_job"]("0")
    return time.perf_counter() - start
"""
WITNESS = """
import resource
def peak_memory():
    __salt__["saltutil.sync_all"](refresh=False)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
def value():
    return __pillar__["value"]
"""
COUNT_READS = """
def count():
    with open({!r}, "a") as log:
        log.write(".")
"""
CLOCK = "import time\ndef clock(): return {'now': time.time()}"
SLOW_PILLAR = """#!py
import time
def run():
    value = open({!r}).read()
    time.sleep(2)
    return {{"value": int(value)}}
"""
WAITING = {"wait": True, "timeout": 300}
STOCK = "stock"
OURS = "ours"
HELPER = "".join(f"def f{n}(x):\n    y = x + {n}\n    return [y, str(y)]\n\n" for n in range(500))
RECORDS = """#!py
def run():
    def user(n):
        return {"uid": n, "shell": "/bin/bash", "home": f"/home/u{n}", "groups": ["staff", "dev"]}
    return {"users": {f"u{n}": user(n) for n in range(%d)}}
"""


def row(work, stock, ours, target, note=""):
    print(f"| {work:<44} | {stock:>19} | {ours:>19} | {target:<22} | {note}", flush=True)


def end_old_jobs(minion):
    """Kill the processes of the jobs that have returned.

    On 3007 each lingers for a minute, and stalls the daemon for 10 ms of every second. The
    benchmark would time the backlog that it has made itself.
    """
    for process in minion.daemon().children():
        with contextlib.suppress(psutil.NoSuchProcess):  # it has ended by itself
            process.kill()


def install(master, release):
    """Give a master that has not started ``OURS``, one of ``RELEASES``, or nothing."""
    if release == OURS:
        lists = REPO / "_fileserver/saltutil_lists.py"
        master.serve([*own_files(), lists])
        master.put_by_hand(f"fileserver/{lists.name}", lists.read_text())
    elif release != STOCK:
        for path, text in files_of(release).items():
            master.write(path, text)


class Side:
    def __init__(self, lab, release):
        self.release = release
        self.master = lab.master(relay=False, worker_threads=8)
        self.reads = lab.root / f"reads-{release}"
        self.master.write("top.sls", {"base": {"*": ["nothing"]}})
        self.master.write("_modules/load_time.py", LOAD_TIME)
        self.master.write("_modules/witness.py", WITNESS)
        self.master.write("_grains/reads.py", COUNT_READS.format(str(self.reads)))
        self.master.pillar(value=0)
        install(self.master, release)
        self.minion = lab.minion(self.master.start(), log_level_logfile="info").start()
        self.modules(50)

    def unless_stock(self, arguments):
        return {} if self.release == STOCK else dict(arguments)

    def modules(self, count, unrelated=0):
        """Serve *count* modules, the three above among them, and sync them."""
        for path in self.master.path("_modules").glob("m[0-9]*.py"):
            path.unlink()
        for number in range(count - 3):
            self.master.write(f"_modules/m{number}.py", MODULE.format(number))
        for number in range(unrelated):
            path = self.master.path(f"files/{number // 100}/{number}.conf")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        self.master.clear_list_cache()
        self.minion.call("saltutil.sync_all", refresh=False)
        self.minion.call("saltutil.refresh_modules", **{"async": False})
        self.minion.call("saltutil.refresh_pillar", wait=True)

    def timed(self, fun, kwargs, backlog=False):
        """Return a job's seconds, master requests and grains reads, once its refresh is over."""
        before, reads = self.master.requests(), self.reads.stat().st_size
        result = self.minion.begin(fun, **kwargs).result()
        assert result.ok, result.value
        if kwargs.get("refresh", True):
            until(lambda: self.master.compiles() > before["_pillar"])
        if SALT_LINE == 3007 and not backlog:
            end_old_jobs(self.minion)
        time.sleep(0.3)
        used = self.master.requests() - before
        return result.seconds, used.total(), self.reads.stat().st_size - reads, used["_pillar"]


def compare(sides, rounds, work, target, fun, ours_only=(), backlog=False, **kwargs):
    samples = [
        [side.timed(fun, kwargs | side.unless_stock(ours_only), backlog) for side in sides]
        for _ in range(rounds)
    ]
    stock, ours = (
        [statistics.median(column) for column in zip(*side, strict=True)]
        for side in zip(*samples, strict=True)
    )
    cells = (f"{seconds:.3f} s, {requests:.0f} req" for seconds, requests, *_ in (stock, ours))
    counts = f"grains reads {stock[2]:.0f}/{ours[2]:.0f}, compiles {stock[3]:.0f}/{ours[3]:.0f}"
    row(work, *cells, target, f"ratio {ours[0] / stock[0]:.2f}; {counts}")


def speed(sides, rounds):
    sync, target = "saltutil.sync_all", f"ratio <= {0.33 if SALT_LINE >= 3008 else 0.5}"
    compare(sides, rounds, "sync_all, 50 modules", target, sync)
    compare(sides, rounds, "  refresh=False", target, sync, refresh=False)
    compare(sides, rounds, "  saltenv=base refresh=False", "", sync, saltenv="base", refresh=False)
    target = f"ratio <= {0.4 if SALT_LINE >= 3008 else 0.7}"
    compare(sides, rounds, "  ours with wait=True, stock without", target, sync, {"wait": True})
    refresh = "saltutil.refresh_pillar"
    # One call varies by more than the two sides differ, so this takes many rounds.
    compare(sides, 9 * rounds, "refresh_pillar wait=True", "ratio <= 1.10", refresh, wait=True)
    if SALT_LINE == 3007:
        compare(sides, 9 * rounds, "  with a backlog of jobs", "", refresh, backlog=True, wait=True)
    loads = [[side.minion.call("load_time.measure") for side in sides] for _ in range(9 * rounds)]
    stock, ours = (statistics.median(side) * 1000 for side in zip(*loads, strict=True))
    row("load saltutil for find_job", f"{stock:.1f} ms", f"{ours:.1f} ms", "<= stock + 10 ms")


def waiting_row(sides, work, target, measure, rounds):
    """Time what stock cannot do. *measure* takes a side, and returns seconds and a count."""
    able = [side for side in sides if side.release != STOCK]
    samples = [[measure(side) for side in able] for _ in range(rounds)]
    cells = [""] * (len(sides) - len(able))
    for side in zip(*samples, strict=True):
        seconds, compiles = map(statistics.median, zip(*side, strict=True))
        cells.append(f"{seconds:.3f} s, {compiles:.0f} comp")
    row(work, *cells, target)


def pushes(sides, rounds):
    numbers = itertools.count(1000)

    def new_pillar(side):
        side.master.pillar(value=next(numbers))
        seconds, _, _, compiles = side.timed("saltutil.sync_all", {"wait": True})
        return seconds, compiles

    def new_module(side):
        side.master.write("_modules/m0.py", MODULE.format(next(numbers)))
        return new_pillar(side)

    waiting_row(sides, "sync_all wait=True, new pillar", "1 compile", new_pillar, rounds)
    waiting_row(sides, "sync_all wait=True, a changed module", "<= 2 compiles", new_module, rounds)
    for side in sides:
        side.master.pillar(value=0)
        side.modules(50)


def scale(sides, rounds):
    for work, shape in (("50", [50]), ("500", [500]), ("50 + 20,000 files", [50, 20000])):
        for side in sides:
            side.modules(*shape)
        if shape != [50]:
            compare(sides, rounds // 3 or 1, f"sync_all, {work}", "ratio <= 1", "saltutil.sync_all")
        peaks = (f"{side.minion.call('witness.peak_memory'):.0f} MB" for side in sides)
        row(f"  peak memory of the job, {work}", *peaks, "")


def burst(sides, _):
    cells = []
    for side in sides:
        counter = side.master.write("counter", "0")
        side.master.write("app.sls", SLOW_PILLAR.format(str(counter)), tree="pillar")
        before, jobs = side.master.compiles(), []
        for value in range(1, 13):
            side.master.write("counter", str(value))
            jobs.append(side.minion.begin("saltutil.refresh_pillar", wait=True))

        def stale(value, job, minion=side.minion):
            assert job.value()
            return minion.call("witness.value") < value

        with concurrent.futures.ThreadPoolExecutor(12) as pool:
            count = sum(pool.map(stale, range(1, 13), jobs))
        time.sleep(10)  # stock's callers return before their own refreshes have ended
        cells.append(f"{side.master.compiles() - before}, {count}")
        side.master.pillar(value=0)
    row("12 callers, 2 s pillar: compiles, stale", *cells, "<= 3, 0")


def leaks(sides, _):
    def usage(side, refreshes):
        for _ in range(refreshes):
            side.minion.call("saltutil.refresh_pillar", wait=True)
        # On 3007 a job's process, and the daemon's pipes to it, linger for about a minute.
        daemon = side.minion.daemon()
        until(lambda: not daemon.children(), "the jobs to exit", 200, 1)
        time.sleep(2)
        return daemon.memory_info().rss / 2**20, daemon.num_fds()

    def measure(side):
        return usage(side, 1), usage(side, 500)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = list(pool.map(measure, sides))
    memory = (f"{a[0]:.1f} -> {b[0]:.1f} MB" for a, b in results)
    row("daemon memory over 500 refreshes", *memory, "<= stock + 5 MB")
    row("daemon descriptors", *(f"{a[1]} -> {b[1]}" for a, b in results), "flat")


def states(sides, rounds):
    def lone_call(side):
        seconds, _, _, compiles = side.timed("saltutil.refresh_pillar", {"wait": True}, True)
        return seconds, compiles

    def state(side):
        before = side.master.compiles()
        took = only(side.minion.call("state.apply", "refresh"))["duration"]
        return took / 1000, side.master.compiles() - before

    for side in sides:
        side.master.deploy("refresh.sls", {"refresh": {"saltutil.refresh_pillar": []}})
        counter = side.master.write("counter", "0")
        side.master.write("app.sls", SLOW_PILLAR.format(str(counter)), tree="pillar")
    few = rounds // 2 or 1
    waiting_row(sides, "refresh_pillar wait=True, 2 s pillar", "", lone_call, few)
    waiting_row(sides, "the refresh state, 2 s pillar", "<= 1.25 of a lone call", state, few)

    for side in sides:
        side.master.pillar(value=0)
    waiting_row(sides, "the refresh state", "", state, rounds)
    for side in sides:
        side.master.deploy("_grains/clock.py", CLOCK)
        side.modules(50)
    waiting_row(sides, "the refresh state, a volatile grain", "no second more", state, rounds)
    for side in sides:
        side.master.path("_grains/clock.py").unlink()
        side.modules(50)

    def set_grain(side, value):
        side.master.deploy("grain.sls", {"rack": {"grains.present": [{"value": value}]}})
        took = only(side.minion.call("state.apply", "grain"))["duration"]
        time.sleep(1)  # for stock's refresh to end
        return took

    for side in sides:
        side.master.pillar(value=0, saltutil={"wait": True})
    samples = [[set_grain(side, f"r{number}") for side in sides] for number in range(rounds)]
    cells = (f"{statistics.median(side):.0f} ms" for side in zip(*samples, strict=True))
    row("grains.present with saltutil.wait", *cells, "")
    for side in sides:
        side.master.pillar(value=0)
        side.minion.call("saltutil.refresh_pillar", wait=True)


def large_files(sides, _):
    for megabytes in (50, 500):
        cells = []
        for side in sides:
            path = side.master.deploy("_modules/large.zip", "")
            with path.open("wb") as file:
                file.writelines(os.urandom(1 << 20) for _ in range(megabytes))
            cells.append(f"{side.minion.call('witness.peak_memory'):.0f} MB")
            assert (side.minion.extmods / "modules/large.zip").stat().st_size == megabytes << 20
            path.unlink()
            side.modules(50)
        row(f"peak memory of the job, a {megabytes} MB zip", *cells, "<= stock + 10 MB")


def many_helpers(sides, rounds):
    """Push one small module to a minion whose daemon has imported 100 helpers of 2,000 lines."""
    names = [f"big{number}" for number in range(100)]
    files = {f"_utils/{name}.py": HELPER for name in names}
    files["_grains/big.py"] = f"import {', '.join(names)}\ndef big(): return {{'big': True}}"
    for side in sides:
        for path, text in files.items():
            side.master.write(path, text)
        side.modules(50)
        assert side.minion.call("grains.get", "big")

    compare_waiting(sides, rounds // 2 or 1, "a push beside 100 helpers", "processor <= 3")
    for side in sides:
        for path in files:
            side.master.path(path).unlink()
        side.modules(50)


def large_pillar(sides, rounds):
    """Sync with a pillar of 135,000 small records, which is 10 MB on the wire."""
    for side in sides:
        side.master.write("app.sls", RECORDS % 135_000, tree="pillar")
        side.minion.call("saltutil.refresh_pillar", wait=True, timeout=300)

    compare_waiting(sides, rounds // 2 or 1, "a push, 10 MB pillar", "near 2 compiles")
    compare_waiting(sides, rounds // 2 or 1, "no change, 10 MB pillar", "", push=False)
    for side in sides:
        side.master.pillar(value=0)
        side.modules(50)


def compare_waiting(sides, rounds, work, target, push=True):
    """Set a waiting ``sync_all`` beside stock's plain one with its refresh, in processor time."""

    def cost(side, arguments):
        daemons = side.minion, side.master
        before = [*map(processor_seconds, daemons), own_seconds(side.minion)]
        side.minion.call("saltutil.sync_all", **arguments)
        until_idle(daemons)
        after = [*map(processor_seconds, daemons), own_seconds(side.minion)]
        if SALT_LINE == 3007:
            end_old_jobs(side.minion)
        return [late - early for early, late in zip(before, after, strict=True)]

    samples = [], []
    for number in range(rounds):
        for side, taken in zip(sides, samples, strict=True):
            until_idle([side.minion, side.master])
            if push:
                side.master.write("_modules/m0.py", MODULE.format(1000 + number))
            taken.append(cost(side, side.unless_stock(WAITING)))
    for index, part in enumerate(("minion", "master", "daemon alone")):
        stock, ours = (statistics.median(each[index] for each in side) for side in samples)
        note = f"ratio {ours / stock:.2f}; our first {samples[1][0][index]:.2f} s"
        row(f"{work}: {part}", f"{stock:.2f} s", f"{ours:.2f} s", "" if index else target, note)


def until_idle(daemons):
    """Stock's refresh goes on after its job has returned, and nothing tells when it has ended."""

    def is_idle():
        before = sum(map(processor_seconds, daemons))
        time.sleep(0.5)
        return sum(map(processor_seconds, daemons)) - before < 0.05

    until(is_idle, "the daemons to rest")


def own_seconds(minion):
    """Return the processor time of the daemon's own process, whose loop can do nothing else."""
    return sum(minion.daemon().cpu_times()[:2])


def highstate(sides, rounds):
    """Time a plain highstate on a tree with no custom module but ours, as most fleets have."""
    lab = sides[0].master.lab
    workers = salt.config.DEFAULT_MASTER_OPTS["worker_threads"]

    def cost(master, minion):
        before = [processor_seconds(each) for each in (master, minion)]
        minion.call("state.highstate")
        time.sleep(0.2)  # for the job's process to end, and the master to publish its return
        after = [processor_seconds(each) for each in (master, minion)]
        if SALT_LINE == 3007:
            end_old_jobs(minion)
            until(lambda: not minion.daemon().children(), "the daemon to reap its jobs")
        return [late - early for early, late in zip(before, after, strict=True)]

    pairs = {}
    for side in (sides[0].release, OURS):
        master = lab.master(relay=False, worker_threads=workers)
        master.write("top.sls", {"base": {"*": ["site"]}})
        master.write("site.sls", {"nothing": {"test.nop": []}})
        install(master, side)
        pairs[side] = master, lab.minion(master.start()).start()
        # A worker's first compile costs more than its later ones.
        for _ in range(2 * workers):
            cost(*pairs[side])

    # One highstate varies by a fifth, which is more than the sides differ, so this takes many
    # rounds. The machine's speed drifts, so the sides take turns, and also at going first.
    samples = {side: [] for side in pairs}
    order = list(pairs)
    for _ in range(30 * rounds):
        order.reverse()
        for side in order:
            samples[side].append(cost(*pairs[side]))
    for index, (name, target) in enumerate((("master", "ratio <= 1.00"), ("minion", ""))):
        stock = [each[index] for each in samples[sides[0].release]]
        ours = [each[index] for each in samples[OURS]]
        cells = (f"{statistics.mean(side):.3f} s" for side in (stock, ours))
        row(f"plain highstate, processor of the {name}", *cells, target, mean_ratio(ours, stock))
    for daemon in itertools.chain(*pairs.values()):
        daemon.kill()


def mean_ratio(ours, stock):
    """Give the ratio of the means of paired samples, and its standard error.

    The kernel counts in steps of 10 ms, which a mean evens out and a median does not.
    """
    ratio = statistics.mean(ours) / statistics.mean(stock)
    residuals = [one - ratio * other for one, other in zip(ours, stock, strict=True)]
    error = statistics.stdev(residuals) / math.sqrt(len(stock)) / statistics.mean(stock)
    return f"ratio {ratio:.3f}, standard error {error:.3f}"


def processor_seconds(daemon):
    """Add up a daemon's processes, and those of its children that have ended."""
    leader = psutil.Process(daemon.process.pid)
    seconds = 0
    for process in (leader, *leader.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):  # a job that has just ended
            seconds += sum(process.cpu_times()[:4])
    return seconds


def main():
    everything = (speed, highstate, pushes, states, burst, large_files, leaks, scale)
    known = {part.__name__: part for part in (*everything, many_helpers, large_pillar)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", action="append", choices=known)
    parser.add_argument("--beside", default=STOCK, choices=[STOCK, *RELEASES])
    options = parser.parse_args()
    parts = options.only or known
    print(
        f"Salt {salt.version.__version__}, Python {platform.python_version()},",
        os.cpu_count(),
        "cores",
    )
    row("Work", options.beside, "saltutil-wait", "Target beside stock")
    with Lab(lean=False) as lab:
        sides = [Side(lab, release) for release in (options.beside, OURS)]
        for name in parts:
            known[name](sides, options.rounds)


if __name__ == "__main__":
    main()

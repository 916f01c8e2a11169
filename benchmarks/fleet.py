"""Measure ``saltutil.rollout`` beside the orchestration: ``python -m benchmarks.fleet``.

The real part has one master with gitfs, git_pillar and salt-tower, 50 modules and two
environments. Each round pushes a commit and times the whole ``salt-run``; the ways take turns.
The floor is what the master's workers spend on a ping and a waiting ``refresh_pillar``. The
simulated part times the runner's own decisions and report, with no daemon. With ``--beside``, the
runner takes turns with that of an earlier release, which has a fleet of its own.
"""

import argparse
import os
import platform
import random
import statistics
import time
import tracemalloc
import uuid

import psutil
import salt.version

from _runners._saltutil_rollout.report import line
from tests.lab import REPO, Lab
from tests.lab.fleet import Fleet, rollout
from tests.lab.routes import RELEASES
from tests.lab.simulation import (
    PING,
    TWO_ENVIRONMENTS,
    Answer,
    SimulatedBus,
    details,
    result,
    simulate,
)

MODULE = "def number():\n    return {}\n" + "# padding\n" * 200
RELEASE = "def says(): return dict(module='{}', pillar=__pillar__['release'])"
# For each kind of push, the most that the runner may take: of the floor's processor time, and at
# 16 minions of the orchestration's time.
TARGETS = {"pillar": (1.6, 0.65), "module": (2.6, 1.0)}


def row(*cells):
    print("| " + " | ".join(f"{cell:>14}" for cell in cells) + " |", flush=True)


def worker_seconds(master):
    family = psutil.Process(master.process.pid).children()
    family += [grandchild for child in family for grandchild in child.children()]
    workers = [process for process in family if "MWorker" in " ".join(process.cmdline())]
    assert workers, "no process is named as a worker; is setproctitle installed?"
    return sum(sum(process.cpu_times()[:4]) for process in workers)


def push(fleet, kind, name):
    """Push a commit that changes pillar, and for "module" a module too. Return its hash."""
    files = {"pillar/app.sls": {"release": name}}
    if kind == "module":
        files["salt/_modules/release.py"] = RELEASE.format(name)
    return fleet.push(files)


def floor(fleet, commit):
    for call in (["test.ping"], ["saltutil.refresh_pillar", "wait=True"]):
        result = fleet.master.command("salt_main", "--static", "--timeout=120", "*", *call).result()
        assert result.ok, result.value
    return result


def orchestration(fleet, commit):
    arguments = "state.orchestrate", "push_to_live", f"pillar={{commit: '{commit}'}}"
    return fleet.master.command("salt_run", *arguments).result()


def runner(fleet, commit):
    return rollout(fleet.master, "*", f"commit={commit}").result()


def timed(fleet, way, kind, name):
    """Push and roll out. Return the seconds, the compiles and the workers' processor time."""
    if way is floor:
        commit = push(fleet, "pillar", name)
        fleet.master.command("salt_run", "git_pillar.update").value()
    else:
        commit = push(fleet, kind, name)
    compiles = fleet.master.compiles()
    processor = worker_seconds(fleet.master)
    result = way(fleet, commit)
    processor = worker_seconds(fleet.master) - processor
    compiles = fleet.master.compiles() - compiles
    assert result.ok, result.value
    for job in [minion.begin("release.says") for minion in fleet.minions]:
        assert job.value()["pillar"] == job.value()[kind] == name
    return result.seconds, compiles, processor


def medians(rivals, kind, rounds):
    """Let *rivals*, each a fleet and a way, take turns."""
    samples = {rival: [] for rival in rivals}
    for _ in range(rounds):
        for rival in rivals:
            samples[rival].append(timed(*rival, kind, f"release-{uuid.uuid4().hex}"))
    return [list(map(statistics.median, zip(*samples[each], strict=True))) for each in rivals]


def new_fleet(lab, name, release=None):
    fleet = Fleet(lab, name, runner=True, release=release, worker_threads=5)
    modules = {f"salt/_modules/m{number}.py": MODULE.format(number) for number in range(49)}
    fleet.push({**modules, "salt/_modules/release.py": RELEASE.format("first")})
    return fleet


def grow_to(fleet, count):
    fleet.grow(count - len(fleet.minions), pillarenv="base")
    rollout(fleet.master, "*").value()  # No way pays for a first sync or the hook.


def beside(release, counts, rounds):
    with Lab(lean=False) as lab:
        fleets = [new_fleet(lab, "new"), new_fleet(lab, "old", release)]
        print(f"Each cell is this release / {release}.")
        row("Minions", "Push", "Seconds", "Compiles", "Workers' CPU, s")
        for count in sorted(counts):
            for fleet in fleets:
                grow_to(fleet, count)
            for kind in TARGETS:
                new, old = medians([(fleet, runner) for fleet in fleets], kind, rounds or 3)
                pairs = zip(new, old, strict=True)
                row(count, kind, *(f"{a:.3g} / {b:.3g} = {a / b:.2f}" for a, b in pairs))


def real(counts, rounds):
    with Lab(lean=False) as lab:
        fleet = new_fleet(lab, "fleet")
        empty = [fleet.master.command("salt_run", "test.arg").result() for _ in range(3)]
        fleet.push({"salt/push_to_live.sls": (REPO / "benchmarks/push_to_live.sls").read_text()})
        print(f"An empty salt-run takes {statistics.median(each.seconds for each in empty):.2f} s")
        print("Seconds and compiles are runner / orchestration. Workers' CPU is runner / floor.")
        row("Minions", "Push", "Seconds", "Ratio (target)", "Compiles", "CPU, s", "Ratio (target)")
        for count in sorted(counts):
            grow_to(fleet, count)
            # A small fleet is quick to measure, and its times vary the most.
            repeats = rounds or (3 if count < 16 else 2)
            ((_, _, least),) = medians([(fleet, floor)], "pillar", repeats)
            for kind, (of_floor, of_time) in TARGETS.items():
                new, old = medians([(fleet, runner), (fleet, orchestration)], kind, repeats)
                row(
                    count,
                    kind,
                    f"{new[0]:.3g} / {old[0]:.3g}",
                    f"{new[0] / old[0]:.2f}" + (f" ({of_time})" if count == 16 else ""),
                    f"{new[1]:g} / {old[1]:g}",
                    f"{new[2]:.3g} / {least:.3g}",
                    f"{new[2] / least:.2f} ({of_floor})",
                )


def simulated_rollout(count):
    """Roll out to minions that take 1 to 5 s, of which 1% are down and 1% fail."""
    chance = random.Random(1)

    def answer(minion, call):
        if call == PING:
            return None if minion.endswith("00") else Answer(True, seconds=chance.random())
        if minion.endswith("01"):
            return Answer("ERROR: the pillar failed to render", ok=False)
        changed = details() if "refresh" in call.kwargs else details(["release"])
        return Answer(changed, seconds=chance.uniform(1, 5))

    bus = SimulatedBus([f"minion{number:06}" for number in range(count)], answer)

    def show(minion, outcome, fleet):
        line(minion, outcome, fleet.plans.get(minion))

    fleet = simulate(bus, TWO_ENVIRONMENTS, show)
    assert len(result(fleet.window.final_outcomes(), fleet.plans)["live"]) == count * 98 // 100


def simulated(counts):
    row("Simulated", "CPU, s", "Per minion, us", "Peak memory, MB", "Per minion, kB")
    for count in counts:
        seconds = []
        for _ in range(3):
            start = time.process_time()
            simulated_rollout(count)
            seconds.append(time.process_time() - start)
        tracemalloc.start()
        simulated_rollout(count)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        took = statistics.median(seconds)
        figures = took, took / count * 1e6, peak / 1e6, peak / count / 1e3
        row(count, *(f"{figure:.3g}" for figure in figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minions", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, help="default: 3, and 2 from 16 minions")
    parser.add_argument("--only", choices=["real", "simulated"])
    parser.add_argument("--beside", choices=RELEASES)
    options = parser.parse_args()
    versions = f"Salt {salt.version.__version__}, Python {platform.python_version()}"
    print(f"{versions}, {os.cpu_count()} cores")
    if options.beside:
        beside(options.beside, options.minions, options.rounds)
        return
    if options.only != "real":
        simulated([100, 1000, 10000])
    if options.only != "simulated":
        real(options.minions, options.rounds)


if __name__ == "__main__":
    main()

"""Measure ``saltutil.rollout`` beside the orchestration: ``python -m benchmarks.fleet``.

The real part has one master with gitfs, git_pillar and salt-tower, and 50 modules. Each round
pushes a commit that adds a module and changes pillar, and times the whole ``salt-run``; the two
ways take turns. The simulated part times the runner's own decisions and report, with no daemon.
"""

import argparse
import os
import platform
import random
import statistics
import time
import tracemalloc

import psutil
import salt.version

from _runners import _rollout_report as report
from tests.lab import Lab
from tests.lab.fleet import Fleet, rollout
from tests.lab.simulation import TWO_ENVIRONMENTS, Answer, SimulatedBus, details, simulate

MODULE = "def number():\n    return {}\n" + "# padding\n" * 200


def row(*cells):
    print("| " + " | ".join(f"{cell:>16}" for cell in cells) + " |", flush=True)


def processor_seconds(master):
    family = psutil.Process(master.process.pid).children(recursive=True)
    return sum(sum(process.cpu_times()[:4]) for process in family)


def timed(fleet, name, start):
    """Push, roll out, and return the seconds, the compiles and the master's processor time."""
    # Drop the last round's module, so that there are as many in every round.
    for path in fleet.work.glob("salt/_modules/release_*.py"):
        path.unlink()
    commit = fleet.release(name)
    compiles, processor = fleet.master.compiles(), processor_seconds(fleet.master)
    result = start(commit).result()
    used = fleet.master.compiles() - compiles, processor_seconds(fleet.master) - processor
    assert result.ok, result.value
    jobs = [minion.begin(f"{name}.says") for minion in fleet.minions]
    assert all(job.value()[0] == name for job in jobs)
    return result.seconds, *used


def real(counts, rounds):
    with Lab(lean=False) as lab:
        fleet = Fleet(lab, "fleet", runner=True, worker_threads=5)
        fleet.push({f"salt/_modules/m{n}.py": MODULE.format(n) for n in range(49)})
        ways = {
            "orchestration": lambda commit: fleet.roll_out(f"{{commit: '{commit}'}}"),
            "runner": lambda commit: rollout(fleet.master, "*", f"commit={commit}"),
        }
        empty = [fleet.master.command("salt_run", "test.arg").result() for _ in range(3)]
        print(f"An empty salt-run takes {statistics.median(each.seconds for each in empty):.2f} s")
        print("Pairs are runner / orchestration. The target for one minion is a ratio of 0.65.")
        row("Minions", "Seconds", "Ratio", "Compiles", "Master CPU, s")
        for count in sorted(counts):
            fleet.grow(count - len(fleet.minions), pillarenv="base")
            rollout(fleet.master, "*").value()  # Neither way pays for a first sync or the hook.
            samples = {way: [] for way in ways}
            # A small fleet is quick to measure, and its times vary the most.
            for number in range(rounds or (7 if count == 1 else 3 if count < 16 else 2)):
                for way, start in ways.items():
                    samples[way].append(timed(fleet, f"release_{way}_{count}_{number}", start))
            old, new = (
                [statistics.median(column) for column in zip(*samples[way], strict=True)]
                for way in ways
            )
            pairs = [f"{a:.3g} / {b:.3g}" for a, b in zip(new, old, strict=True)]
            row(count, pairs[0], f"{new[0] / old[0]:.2f}", *pairs[1:])


def simulated_rollout(count):
    """Roll out to minions that take 1 to 5 s, of which 1% are down and 1% fail."""
    chance = random.Random(1)

    def answer(minion, function, arguments):
        if function == "test.ping":
            return None if minion.endswith("00") else Answer(True, seconds=chance.random())
        if minion.endswith("01"):
            return Answer("ERROR: the pillar failed to render", ok=False)
        changed = details(["release"], ["modules.new"]) if "refresh" not in arguments else details()
        return Answer(changed, seconds=chance.uniform(1, 5))

    bus = SimulatedBus([f"minion{number:06}" for number in range(count)], answer)
    fleet = simulate(bus, TWO_ENVIRONMENTS, lambda minion, outcome, _: report.line(minion, outcome))
    result = report.result(fleet.window.final_outcomes())
    assert len(result["live"]) == count * 98 // 100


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
    parser.add_argument("--minions", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--rounds", type=int, help="default: 7 for one minion, fewer for more")
    parser.add_argument("--only", choices=["real", "simulated"])
    options = parser.parse_args()
    versions = f"Salt {salt.version.__version__}, Python {platform.python_version()}"
    print(f"{versions}, {os.cpu_count()} cores")
    if options.only != "real":
        simulated([100, 1000, 10000])
    if options.only != "simulated":
        real(options.minions, options.rounds)


if __name__ == "__main__":
    main()

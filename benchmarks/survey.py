"""Time every function and state once, to find the worst gap: ``python -m benchmarks.survey``.

Each figure is the processor time of the minion's processes, from the publish until the daemon
rests. So stock's includes the refresh that it does not wait for.
"""

import argparse
import itertools
import time

from tests.lab import SALT_LINE, Lab

from .bench import OURS, STOCK, WAITING, Side, end_old_jobs, processor_seconds, until_idle

# Each module imports a helper, and calls the next by a name that no file has.
CALLER = """
import helper{helper}

__virtualname__ = "link{number}"

def __virtual__():
    return __virtualname__

def number():
    return {version}

def ask_the_next():
    return __salt__["link{next}.number"]() + helper{helper}.VALUE
"""
VERSIONS = itertools.count()
MASTERLESS_ONLY = ("saltutil.sync_pillar", "saltutil.sync_tops", "saltutil.sync_wrapper")
STATES = ("refresh_pillar", "refresh_grains", "refresh_modules", "apply")


def push(side, count):
    """Serve a new version of each of *count* modules."""
    version = next(VERSIONS)
    for number in range(count):
        following = (number + 1) % count
        text = CALLER.format(number=number, helper=number // 10, version=version, next=following)
        side.master.write(f"_modules/chain{number}.py", text)
        side.master.write(f"_utils/helper{number // 10}.py", "VALUE = 1")
    side.master.clear_list_cache()


def cost(side, function, *arguments, **keywords):
    before = processor_seconds(side.minion)
    side.minion.call(function, *arguments, **keywords)
    until_idle([side.minion])
    seconds = processor_seconds(side.minion) - before
    if SALT_LINE == 3007:
        end_old_jobs(side.minion)
    return seconds


def row(work, stock, *ours):
    cells = [f"{seconds:6.2f} s = {seconds / stock:4.2f}" for seconds in ours]
    print(f"| {work:<36} | {stock:6.2f} s | " + " | ".join(cells), flush=True)


def functions(stock, ours):
    offered = ours.minion.call("sys.list_functions", "saltutil")
    for function in sorted({*offered} - {*MASTERLESS_ONLY}):
        if function.startswith(("saltutil.refresh_", "saltutil.sync_")):
            plain = [cost(side, function) for side in (stock, ours)]
            row(function, *plain, cost(ours, function, **WAITING))
    for function in ("saltutil.running", "saltutil.list_extmods", "state.highstate"):
        row(function, cost(stock, function), cost(ours, function))
    nearest = {"saltutil.pending": "saltutil.sync_all", "saltutil.hook_status": "saltutil.running"}
    for function, other in nearest.items():
        row(f"{function} (~)", cost(stock, other), cost(ours, function))


def states(stock, ours):
    """Set each of our states beside the same work in ``module.run``, which does not wait."""
    for name in STATES:
        function = "sync_all" if name == "apply" else name
        stock.master.deploy("one.sls", {"one": {"module.run": [{f"saltutil.{function}": []}]}})
        ours.master.deploy("one.sls", {"one": {f"saltutil.{name}": []}})
        row(f"the state {name} (~)", *(cost(side, "state.sls", "one") for side in (stock, ours)))


def pushes(stock, ours, count):
    def taking(side, function, **keywords):
        push(side, count)
        return cost(side, function, **keywords)

    sync = "saltutil.sync_all"
    plain = [taking(side, sync) for side in (stock, ours)]
    row("sync_all, every module changed", *plain, taking(ours, sync, **WAITING))

    plain = [taking(side, "state.highstate") for side in (stock, ours)]
    ours.master.pillar(value=0, saltutil={"keep_last_good": True, "timeout": 300})
    ours.minion.call("saltutil.refresh_pillar", wait=True)
    row("highstate, every module changed", *plain, taking(ours, "state.highstate"))
    ours.master.pillar(value=0)
    ours.minion.call("saltutil.refresh_pillar", wait=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", type=int, nargs="+", default=[10, 1000])
    parser.add_argument("--only-pushes", action="store_true")
    options = parser.parse_args()
    print("Stock, ours, and ours waiting or guarded. (~) is beside the nearest work of stock's.")
    with Lab(lean=False) as lab:
        stock, ours = (Side(lab, release) for release in (STOCK, OURS))
        for side in (stock, ours):
            side.master.write("nothing.sls", {"nothing": {"test.nop": []}})
        for count in sorted(options.modules):
            print(f"{count} modules that call each other, and a _utils module for each ten")
            for side in (stock, ours):
                push(side, count)
                side.modules(3)
            time.sleep(2)  # A waiting sync reads a younger file at every call.
            ours.minion.call("saltutil.sync_all", **WAITING)
            if not options.only_pushes:
                functions(stock, ours)
                states(stock, ours)
            pushes(stock, ours, count)


if __name__ == "__main__":
    main()

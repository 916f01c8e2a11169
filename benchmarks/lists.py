"""Measure what fresh file lists cost a master: ``python -m benchmarks.lists``.

Ten parallel jobs on one minion ask for the list 100 times each. That stands for 1,000 minions.
"""

from tests.lab import REPO, Lab

from .bench import processor_seconds

JOBS = 10
REQUESTS = 100
# A file server module that is never used. Loading it makes the worker count the lists it saves.
COUNT_LISTS = """
import salt.fileserver

def __virtual__():
    if not hasattr(salt.fileserver, "uncounted"):
        salt.fileserver.uncounted = salt.fileserver.write_file_list_cache
        salt.fileserver.write_file_list_cache = _count
    return False

def _count(opts, *args):
    with open(opts["cachedir"] + "/lists-built", "a") as log:
        log.write(".")
    salt.fileserver.uncounted(opts, *args)
"""
# These are the requests of a plain sync and of a waiting one.
LISTER = """
import time
import salt.fileclient

def ask(count, fresh, wanted):
    channel = salt.fileclient.get_file_client(__opts__).channel
    load = {"cmd": "_file_list", "saltenv": "base", "prefix": "_"}
    slowest = 0
    for _ in range(count):
        start = time.monotonic()
        if fresh:
            channel.send({"cmd": "_file_envs", "sources": True})
            load["fsbackend"] = ["roots.fresh", "roots"]
        assert wanted in channel.send(dict(load))
        slowest = max(slowest, time.monotonic() - start)
    return slowest
"""


def large_master(lab):
    master = lab.master(relay=False, fileserver_list_cache_time=300, worker_threads=5)
    for number in range(20_000):
        path = master.path(f"files/{number // 20}/{number}.sls")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    for number in range(50):
        master.write(f"_modules/m{number}.py", "")
    master.write("_modules/lister.py", LISTER)
    ours = REPO / "_fileserver/saltutil_lists.py"
    master.put_by_hand(f"fileserver/{ours.name}", ours.read_text())
    master.put_by_hand("fileserver/a_roots_count.py", COUNT_LISTS)
    return master.start()


def measure(minion, work, fresh, wanted="_modules/lister.py"):
    built = minion.master.root / "cache/lists-built"
    seconds, lists = processor_seconds(minion.master), built.stat().st_size
    jobs = [minion.begin("lister.ask", REQUESTS, fresh, wanted) for _ in range(JOBS)]
    slowest = max(job.value() for job in jobs)
    seconds = processor_seconds(minion.master) - seconds
    lists = built.stat().st_size - lists
    print(f"{work}: {lists} lists built, {seconds:.1f} s on the master, slowest {slowest:.2f} s")


def main():
    with Lab() as lab:
        minion = lab.minion(large_master(lab)).start().deliver()
        minion.call("lister.ask", 20, True, "_modules/lister.py")
        measure(minion, "As stock asks", fresh=False)
        measure(minion, "Fresh, nothing changed", fresh=True)
        minion.master.write("_modules/new.py", "")
        measure(minion, "Fresh, a module added", fresh=True, wanted="_modules/new.py")


if __name__ == "__main__":
    main()

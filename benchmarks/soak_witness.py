"""The soak's witness inside the minion, loaded both as an executor and as a beacon.

It writes to files, so that nothing is lost while the master is down.
"""

import gc
import json
import pathlib
import threading
import time

import salt.minion


def _note(folder, name, **fields):
    with open(pathlib.Path(folder, name), "a") as log:
        log.write(json.dumps(fields) + "\n")


def execute(opts, data, func, args, kwargs):
    """Run a job; for a waiting call, note the counter before it, its time and its outcome."""
    if not kwargs.get("wait"):
        return func(*args, **kwargs)
    floor = int(pathlib.Path(opts["soak"], "counter").read_text())
    start, ok = time.time(), False
    try:
        result = func(*args, **kwargs)
        ok = bool(result)
        return result
    finally:
        call = dict(jid=data["jid"], floor=floor, start=start, end=time.time(), ok=ok)
        _note(opts["soak"], "calls", timeout=kwargs["timeout"], **call)


def validate(config):
    return True, "Valid"


def beacon(config):
    """Start, once, a thread in the daemon that notes what it held, and when."""
    if not any(thread.name == "witness" for thread in threading.enumerate()):
        (minion,) = (each for each in gc.get_objects() if type(each) is salt.minion.Minion)
        threading.Thread(target=_watch, args=[minion], name="witness", daemon=True).start()
    return []


def _watch(minion):
    module = pathlib.Path(minion.opts["extension_modules"], "modules", "canary.py")
    held, since, seen = None, time.time(), 0
    while True:
        now, pillar, grains = time.time(), minion.opts["pillar"], minion.opts["grains"]
        # Salt empties the grains for as long as it reads them, and runs nothing else meanwhile.
        whole = "_errors" not in pillar and ("colour" in grains or "id" not in grains)
        state = {"value": pillar.get("counter", -1), "whole": whole, "module": module.exists()}
        if held is not None and (state != held or now - since > 1):
            _note(minion.opts["soak"], "held", **held, since=since, until=seen)
            since = now
        held, seen = state, now
        time.sleep(0.002)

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
    """Start, once, a thread in the daemon that notes until when it held each value."""
    if not any(thread.name == "witness" for thread in threading.enumerate()):
        (minion,) = (each for each in gc.get_objects() if type(each) is salt.minion.Minion)
        threading.Thread(target=_watch, args=[minion], name="witness", daemon=True).start()
    return []


def _watch(minion):
    held, seen, noted = None, 0, 0
    while True:
        now = time.time()
        value = minion.opts["pillar"].get("counter", -1)
        if held is not None and (value != held or now - noted > 1):
            _note(minion.opts["soak"], "held", value=held, until=seen)
            noted = now
        held, seen = value, now
        time.sleep(0.002)

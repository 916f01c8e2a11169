"""Run a Salt command: ``launch.py salt_minion -c DIR``.

LAB_REQUESTS names a file that gets one line for each minion request that a master serves.
LAB_SPAWN makes a minion start its jobs the way that it does on Windows and macOS.
LAB_LEAN spares Salt some work whose result cannot change while a test runs.
"""

import multiprocessing
import os
import signal
import sys

import salt.scripts
import salt.utils.platform

if os.environ.get("LAB_LEAN"):
    import lean

    lean.spare_needless_work()

if os.environ.get("LAB_SPAWN"):
    multiprocessing.set_start_method("spawn", force=True)
    salt.utils.platform.spawning_platform = lambda: True
    # Each spawned process must run this file again: on Python 3.14, importing salt.scripts goes
    # back to forking. Under any other name, that module takes this one's place as __main__.
    salt.scripts.__name__ = "__main__"


def count_requests(path):
    import salt.master

    run_func = salt.master.AESFuncs.run_func

    def counting(self, func, load):
        with open(path, "a") as log:
            log.write(f"{func}\n")
        return run_func(self, func, load)

    salt.master.AESFuncs.run_func = counting


if __name__ == "__main__":
    # salt-factories starts a daemon in the caller's session, and the lab signals whole groups.
    if sys.platform != "win32" and os.getsid(0) != os.getpid():
        os.setsid()
    # A background shell job ignores Ctrl-C, and nohup ignores SIGHUP. Their children would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
    command = sys.argv.pop(1)
    sys.argv[0] = command.replace("_main", "").replace("_", "-")
    if command == "salt_master":
        count_requests(os.environ["LAB_REQUESTS"])
    getattr(salt.scripts, command)()

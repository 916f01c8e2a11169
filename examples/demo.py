"""Show stock Salt and saltutil-wait side by side, on a throwaway master and minion.

Needs only Salt. Everything lives in a temporary folder and listens on 127.0.0.1.
"""

import contextlib
import getpass
import itertools
import json
import os
import pathlib
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time

import psutil

REPO = pathlib.Path(__file__).resolve().parent.parent
SLOW = """#!py
import time
def run():
    time.sleep(4)
    return {{"release": "{}"}}
"""
# Each case: its title, the pillar to switch to, and the arguments of saltutil.refresh_pillar.
CASES = [
    ("Slow pillar, timeout too short", SLOW.format("two"), ["wait=True", "timeout=1"]),
    ("Pillar that does not render", "release: [two", ["wait=True"]),
    ("Slow pillar, enough time", SLOW.format("two"), ["wait=True"]),
]
STATES = """
edit:
  file.managed: [{{name: {root}/pillar/app.sls}}, {{contents: "release: two"}}]
refresh:
  module.run: [{{saltutil.refresh_pillar: [{{wait: True}}]}}]
use:
  file.managed: [{{name: {root}/release}}, {{contents_pillar: release}}]
"""


class Site:
    def __init__(self, root, cleanup):
        self.root, self._cleanup = root, cleanup

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def command(self, script, *args):
        code = f"import sys, salt.scripts; sys.argv[0] = 'salt'; salt.scripts.{script}()"
        return [sys.executable, "-c", code, "-c", str(self.root / "conf"), *args]

    def start(self):
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            publish_port, ret_port = a.getsockname()[1], b.getsockname()[1]
        common = {"user": getpass.getuser(), "enable_fqdns_grains": False}
        master = {
            "interface": "127.0.0.1",
            "publish_port": publish_port,
            "ret_port": ret_port,
            "auto_accept": True,
            "worker_threads": 8,
            "file_roots": {"base": [str(self.root / "states")]},
            "pillar_roots": {"base": [str(self.root / "pillar")]},
        }
        minion = {"id": "demo", "master": "127.0.0.1", "master_port": ret_port}
        minion.update(acceptance_wait_time=1, mine_enabled=False)
        self.write("pillar/top.sls", "base: {'*': [app]}")
        self.write("pillar/app.sls", "release: one")
        self.write("states/run.sls", STATES.format(root=self.root))
        # Salt 3008 masks pillar.get in a job's return.
        self.write("states/_modules/demo.py", "def release(): return __pillar__.get('release')")
        for role, config in (("master", master), ("minion", minion)):
            own = {"root_dir": str(self.root / role), "sock_dir": "run"}
            self.write(f"conf/{role}", json.dumps({**common, **config, **own}))
            daemon = subprocess.Popen(
                self.command(f"salt_{role}", "--log-level=quiet"),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._cleanup.callback(stop, daemon)
        give_up = time.monotonic() + 180
        while self.salt("--timeout=2", "test.ping") != (0, True):
            if time.monotonic() > give_up:
                sys.exit("The master and minion did not come up.")

    def salt(self, *args):
        """Run the salt command; return its exit code and the minion's answer."""
        done = subprocess.run(
            self.command("salt_main", "--out=json", "demo", *args),
            capture_output=True,
            text=True,
        )
        try:
            return done.returncode, json.loads(done.stdout)["demo"]
        except (ValueError, KeyError, TypeError):
            return done.returncode, done.stdout + done.stderr

    def reset(self):
        self.write("pillar/app.sls", "release: one")
        self.salt("saltutil.refresh_pillar", "wait=True")

    def install(self):
        """Deliver the modules in the state tree."""
        clear = self.command("salt_run", "fileserver.clear_file_list_cache")
        subprocess.run(clear, check=True, capture_output=True)
        self.salt("saltutil.sync_modules")

    def add_module(self, name, *args):
        """Add a module just after a sync, while the master still has its list of files cached."""
        self.install()
        self.write(f"states/_modules/{name}.py", "def says(): return 'hello'")
        code, _ = self.salt("saltutil.sync_all", *args)
        answer = self.salt(f"{name}.says")[1]
        return [" ".join(["sync_all", *args]), f"exit code: {code}", f"next job gets: {answer}"]

    def run_cases(self):
        self.install()
        for _, pillar, args in CASES:
            self.reset()
            self.write("pillar/app.sls", pillar)
            code, answer = self.salt("saltutil.refresh_pillar", *args)
            yield [f"returns: {answer}", f"exit code: {code}", f"next job reads: {self.read()}"]
            while pillar.startswith("#!py") and self.read() != "two":
                time.sleep(0.5)  # let the slow refresh land before the next case
        self.reset()
        self.salt("state.apply", "run")
        yield [f"the next state writes: {(self.root / 'release').read_text().strip()}"]

    def read(self):
        return self.salt("demo.release")[1]


def stop(daemon):
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        family = psutil.Process(daemon.pid).children(recursive=True)
        os.killpg(daemon.pid, signal.SIGKILL)
        psutil.wait_procs(family, timeout=2)
    daemon.wait()


def show(title, left, right):
    print(f"\n{title}")
    for ours, theirs in zip(["stock Salt", *left], ["saltutil-wait", *right], strict=True):
        for a, b in itertools.zip_longest(textwrap.wrap(ours, 30), textwrap.wrap(theirs, 44)):
            print(f"  {a or '':30} | {b or ''}")


def main():
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with contextlib.ExitStack() as cleanup:
        root = pathlib.Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="demo")))
        try:
            site = Site(root, cleanup)
            print(f"Starting a master and a minion in {root} ...", flush=True)
            site.start()
            print("Changing the pillar from 'one' to 'two' with stock Salt ...", flush=True)
            stock = [*site.run_cases(), site.add_module("first")]
            print("And again with saltutil-wait ...", flush=True)
            shutil.copytree(REPO / "_modules", root / "states/_modules", dirs_exist_ok=True)
            ours = [*site.run_cases(), site.add_module("second", "expect=modules.second")]
        finally:
            # A second Ctrl-C must not stop the cleanup.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    titles = [f"{title}: saltutil.refresh_pillar {' '.join(args)}" for title, _, args in CASES]
    titles += ["Edit, refresh and use in one state run", "Add a module, sync and use it"]
    for row in zip(titles, stock, ours, strict=True):
        show(*row)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Interrupted; nothing is left running.")

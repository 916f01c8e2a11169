"""Masters and minions, which salt-factories lays out and starts.

They run with Salt's defaults, except where a comment here or in a test gives a reason.
"""

import collections
import contextlib
import errno
import itertools
import json
import math
import os
import pathlib
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from typing import Any, NamedTuple

import psutil
import salt.client
import salt.config
import salt.payload
import salt.utils.jid
import salt.utils.minions
import salt.version
import yaml
from saltfactories.bases import SaltDaemon
from saltfactories.daemons.master import SaltMaster
from saltfactories.daemons.minion import SaltMinion

from .packaged import USER, give, library_path, readable_python
from .relay import Relay
from .wine import windows_path

HERE = pathlib.Path(__file__).parent
REPO = HERE.parent.parent
SALT_LINE = salt.version.__saltstack_version__.major
SALT_RELEASE = (SALT_LINE, salt.version.__saltstack_version__.minor)


def _all_but(kind, *used):
    names = {path.stem for path in pathlib.Path(salt.__file__).parent.glob(f"{kind}/[!_]*.py")}
    return sorted(names.difference(used))


UNUSED_GRAINS = _all_but("grains", "core", "extra", "minion_process", "opts", "resources")
UNUSED_RUNNERS = _all_but(
    "runners", "fileserver", "git_pillar", "jobs", "saltutil", "state", "test"
)

# What is taken from salt-factories' configuration: where things are, and a log format that names
# the process. The rest changes how Salt behaves; it turns the file list cache off, for one.
_LAYOUT = re.compile(
    r"id|interface|cachedir|log_fmt_.*|.*(_dir|_roots|_file|pidfile)|(api|key)_logfile"
)


def _layout(factory, root, name):
    config = factory.default_config(root, name)
    return {key: value for key, value in config.items() if _LAYOUT.fullmatch(key)}


def _bound(kind, port):
    """Return a socket that is bound to *port*, or None if the port is taken."""
    sock = socket.socket(type=kind)
    try:
        sock.bind(("127.0.0.1", port))
    except OSError as exc:
        sock.close()
        if exc.errno != errno.EADDRINUSE:
            raise
        return None
    return sock


def _free_ports():
    """Yield ports that no other lab takes, even while their daemon is down.

    A process claims a block by holding the UDP port at its start, which the kernel frees however
    the process ends. The blocks lie below the range that outgoing connections use.
    """
    with contextlib.ExitStack() as claims:
        for first in range(16000, 32700, 100):
            if claim := _bound(socket.SOCK_DGRAM, first):
                claims.enter_context(claim)
                for port in range(first, first + 100):
                    if trial := _bound(socket.SOCK_STREAM, port):
                        trial.close()
                        yield port
        raise RuntimeError("every block of ports is taken")


_ports, _choosing = _free_ports(), threading.Lock()


def free_port():
    with _choosing:
        return next(_ports)


def listening(host, port):
    with socket.socket() as sock:
        return sock.connect_ex((host, port)) == 0


def accepting(path):
    with socket.socket(socket.AF_UNIX) as sock:
        return sock.connect_ex(str(path)) == 0


def own_files():
    return [*REPO.glob("_modules/**/*.py"), *REPO.glob("_states/**/*.py")]


def until(condition, what="the condition", seconds=150, every=0.02):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"gave up waiting for {what}"
        time.sleep(every)
    return value


def written(path):
    """Wait until another process has written *path*, and return its text."""
    return until(lambda: path.exists() and path.read_text(), path.name)


def write(path, content):
    """Write atomically, and with a new mtime: the master caches hashes by it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(textwrap.dedent(text))
    os.chmod(file.name, 0o644)
    os.utime(file.name, ns=(time.time_ns(),) * 2)
    os.replace(file.name, path)
    return path


class Result(NamedTuple):
    ok: bool
    value: Any
    seconds: float


class Job:
    """A published job. Its return is read from the job cache, which outlives any listener."""

    def __init__(self, master, minion_id, fun, args, kwargs, target=None):
        self._start = time.monotonic()
        tgt_type, tgt = target or ("list", [minion_id])
        with master.publishing:
            published = master.client.run_job(
                tgt, fun, list(args), tgt_type, kwarg=kwargs or None, timeout=60, listen=False
            )
        jobs = os.path.join(master.opts["cachedir"], "jobs")
        folder = salt.utils.jid.jid_dir(published["jid"], jobs, master.opts["hash_type"])
        self.targeted = published["minions"]
        self.jid, self._file = published["jid"], pathlib.Path(folder, minion_id, "return.p")

    def done(self):
        return self._file.exists()

    def result(self):
        until(self.done, f"job {self.jid}", every=0.005)
        seconds = time.monotonic() - self._start
        load = salt.payload.loads(self._file.read_bytes())
        codes = load.get("retcode", 0)
        ok = not any(codes.values()) if isinstance(codes, dict) else not codes
        return Result(ok, load["return"], seconds)

    def value(self):
        result = self.result()
        assert result.ok, result.value
        return result.value

    def error(self):
        result = self.result()
        assert not result.ok, f"the job succeeded with {result.value!r}"
        return str(result.value)


class Command:
    """A running Salt command line."""

    def __init__(self, process):
        self.process, self._start = process, time.monotonic()

    def result(self):
        out, err = self.process.communicate(timeout=180)
        try:
            value = json.loads(out)
        except ValueError:
            value = out + err
        if isinstance(value, dict) and list(value) == ["local"]:
            value = value["local"]
        return Result(self.process.returncode == 0, value, time.monotonic() - self._start)

    value, error = Job.value, Job.error


class _Factory(SaltDaemon):
    """Runs a daemon, under a launcher such as ``setpriv`` if it has one.

    The factories for each role would start a minion without its supervising process, which users
    do have, and accept keys only through an event listener that needs pytest.
    """

    launcher = ()

    def cmdline(self, *args):
        return [*self.launcher, *super().cmdline(*args)]


class Daemon:
    def __init__(self, lab, name, config_name, config):
        self.lab, self.id, self.root = lab, name, lab.root / name
        self.conf, self.process = self.root / "conf", None
        self.config = {
            "enable_fqdns_grains": False,  # it waits for DNS at every refresh
            "disable_grains": UNUSED_GRAINS if lab.lean else [],
            **config,
        }
        self._config_file = self.conf / config_name
        self.environment, self.arguments, self.launcher = {}, [], []
        self.interpreter = None  # In place of the lab's.
        self.configure()

    def configure(self, **changes):
        self.config.update(changes)
        write(self._config_file, {key: self.local(value) for key, value in self.config.items()})

    def local(self, value):
        """Spell a path of the lab as this daemon's system does."""
        return value

    def command(self, script, *args, **environment):
        environment = {**self.environment, **environment}
        return Command(self.lab.spawn(script, f"-c{self.conf}", "--out=json", *args, **environment))

    def launch(self):
        """Start the daemon, and leave the waiting to ``ready``."""
        # No check_ports: on stopping, the factory would kill whoever listens on them, and two
        # masters share theirs.
        factory = _Factory(
            config=self.config,
            python_executable=str(self.interpreter or self.lab.python),
            script_name=str(HERE / "launch.py"),
            base_script_args=[self.script],
            cwd=self.lab.root,
            start_timeout=150,
            max_start_attempts=1,
            slow_stop=False,
        )
        # Set afterwards, or the factory turns bytecode off.
        factory.environ = {**self.lab.environment, **self.environment}
        factory.launcher = self.launcher
        factory.start("--log-level=warning", *self.arguments)
        self.process = factory
        return self

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process is not None:
            _kill_family(self.process.pid)
            self.process.terminate()
            self.process = None
            for pidfile in self.root.glob("run/**/*.pid"):
                pidfile.unlink()

    def log(self):
        return "".join(path.read_text() for path in self.root.glob("logs/*.log"))

    @contextlib.contextmanager
    def tap(self):
        """Collect the raw bytes of this daemon's event bus."""
        heard = bytearray()
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(str(next(self.root.glob("run/*/*_event_*pub.ipc"))))

            def listen():
                while chunk := sock.recv(1 << 16):
                    heard.extend(chunk)

            listener = threading.Thread(target=listen)
            listener.start()
            try:
                yield heard
            finally:
                sock.shutdown(socket.SHUT_RDWR)
                listener.join()

    def _running(self):
        if not self.process.is_running():
            factory = self.process
            self.kill()
            raise AssertionError(f"{self.id} stopped: {factory.terminate()}")
        return True


class Master(Daemon):
    script = "salt_master"
    _PORTS = (
        *("publish_port", "ret_port", "tcp_master_pub_port", "tcp_master_pull_port"),
        *("tcp_master_publish_pull", "tcp_master_workers"),
    )

    def __init__(self, lab, name, relay, config):
        config = {
            **_layout(SaltMaster, lab.root / name, name),
            "open_mode": True,  # nobody is there to accept keys
            "worker_threads": 2 if lab.lean else 3,  # each costs processor time to start
            "grains_cache": lab.lean,  # or each worker reads the master's own grains many times
            "disable_runners": UNUSED_RUNNERS if lab.lean else [],  # each salt-run imports them all
            "log_level_logfile": "warning",
            **{key: free_port() for key in self._PORTS},
            **({"user": lab.user} if lab.user else {}),
            **config,
        }
        super().__init__(lab, name, "master", config)
        self.opts = salt.config.client_config(str(self._config_file))
        self.client, self.publishing = None, threading.Lock()
        self.environment["LAB_REQUESTS"] = str(self.root / "requests")
        host, self.port = config["interface"], config["ret_port"]
        self.relay = Relay((host, free_port()), (host, self.port)) if relay else None
        self.host = host
        self.name = f"{host}:{self.relay.address[1] if relay else self.port}"
        self.extmods = pathlib.Path(self.opts["extension_modules"])
        if lab.user and config["user"] == lab.user:
            lab.lend_key(self.root / "pki", "master")
            (self.root / "requests").touch()
            # As the packages do. The configuration and the trees stay root's.
            for name in ("cache/proc", "logs", "run"):
                (self.root / name).mkdir(parents=True, exist_ok=True)
            self.extmods.mkdir(parents=True, exist_ok=True)
            for name in ("cache", "logs", "pki", "run", "requests", "var"):
                give(self.root / name, lab.user)
        self.write("top.sls", {"base": {"*": ["app"]}}, tree="pillar")
        self.pillar()

    def path(self, relative="", env="base", tree="state"):
        return self.root / f"{tree}-tree" / env / relative

    def write(self, relative, content, **where):
        """Only write. For up to 20 s, the master may leave a new file out of its lists."""
        return write(self.path(relative, **where), content)

    def put_by_hand(self, relative, content):
        """Write a module into the master's own ``extension_modules``, as the master's user."""
        path = write(self.extmods / relative, content)
        give(path.parent, self.lab.user)
        return path

    def clear_list_cache(self):
        """Do what the ``fileserver.clear_file_list_cache`` runner does, without its start-up."""
        lists = self.root / "cache" / "file_lists"
        if self.process is not None:
            # A worker that holds this lock is about to save a list that it began earlier.
            until(lambda: not any(lists.glob("*/*.w")), f"{self.id} to finish listing its files")
        for path in lists.glob("*/*.p"):
            path.unlink(missing_ok=True)

    def deploy(self, relative, content, **where):
        """Write a file and clear the list cache, as the README tells an operator to."""
        path = self.write(relative, content, **where)
        self.clear_list_cache()
        return path

    def pillar(self, **values):
        self.write("app.sls", values, tree="pillar")

    def edit_refresh_use(self, out, refresh=None):
        """Serve ``run.sls``: set pillar's ``value`` to "edited", refresh, and write it to *out*."""
        pillar = str(self.path("app.sls", tree="pillar"))
        states = {
            "edit": {"file.managed": [{"name": pillar}, {"contents": "value: edited"}]},
            "refresh": refresh or {"saltutil.refresh_pillar": []},
            "use": {"file.managed": [{"name": str(out)}, {"contents_pillar": "value"}]},
        }
        self.deploy("run.sls", states)

    def serve(self, paths):
        for path in paths:
            self.write(path.relative_to(REPO), path.read_text())
        self.clear_list_cache()

    def requests(self):
        log = self.root / "requests"
        return collections.Counter(log.read_text().split() if log.exists() else [])

    def target(self, minion_id):
        return Target(self, minion_id)

    def compiles(self):
        return self.requests()["_pillar"]

    def launch(self):
        self.lab.lend_key(self.root / "pki", "master")
        return super().launch()

    def ready(self):
        ports = self.port, self.config["publish_port"]
        until(
            lambda: self._running() and all(listening(self.host, port) for port in ports), self.id
        )
        if SALT_LINE >= 3008 and self.config.get("transport") == "tcp":
            # A request that comes before its workers listen can wedge such a master for good.
            workers = self.root / "run/master/workers-default.ipc"
            until(lambda: accepting(workers), f"the workers of {self.id}")
        with self.publishing:
            if self.client is not None:
                self.client.destroy()
            # A new one after each start, which changes the key that it reads.
            self.client = salt.client.LocalClient(mopts=self.opts)
            # The ports open before the workers serve them.
            self.client.pub("nobody", "test.ping", timeout=90)
        if self.relay:
            self.relay.start()
        return self

    def start(self):
        return self.launch().ready()

    def kill(self):
        super().kill()
        if self.relay:
            self.relay.stop()


class Target:
    """A minion id, as reached through one master."""

    def __init__(self, master, minion_id):
        self.master, self.id = master, minion_id

    def begin(self, fun, *args, **kwargs):
        return Job(self.master, self.id, fun, args, kwargs)

    def call(self, fun, *args, **kwargs):
        return self.begin(fun, *args, **kwargs).value()

    def fail(self, fun, *args, **kwargs):
        return self.begin(fun, *args, **kwargs).error()

    def matches(self, tgt_type, tgt):
        """Tell, by a real publish, whether the master and the daemon both accept a target."""
        job = Job(self.master, self.id, "test.ping", (), {}, ("compound", f"{tgt_type}@{tgt}"))
        return self.id in job.targeted and job.value()

    def is_found_by(self, target, tgt_type="grain"):
        """Tell whether the master alone, as for ``mine.get``, finds this minion."""
        check = salt.utils.minions.CkMinions(self.master.opts).check_minions
        return self.id in check(target, tgt_type, greedy=False)["minions"]

    def ample_timeout(self):
        """Time a healthy refresh, for a test that has to get some way before its call times out."""
        result = self.begin("saltutil.refresh_pillar", wait=True).result()
        assert result.ok, result.value
        return math.ceil(2 + 4 * result.seconds)

    def waiting(self):
        """Count the requests that the hook holds."""
        masters = self.call("saltutil.hook_status")["masters"]
        return sum(each["waiting"] for each in masters.values())

    def answers(self):
        """Ping until it answers: a publish is lost on a minion that has not subscribed yet."""
        until((self.master.root / "pki" / "minions" / self.id).exists, f"the key of {self.id}")
        pings = []

        def answered():
            pings.append(self.begin("test.ping"))
            # Longer each time, or the pings would pile up on a minion that is merely slow.
            give_up = time.monotonic() + 1.5 * len(pings)
            until(lambda: any(ping.done() for ping in pings) or time.monotonic() > give_up)
            return any(ping.done() for ping in pings)

        until(answered, f"{self.id} to answer")


class Minion(Daemon, Target):
    script = "salt_minion"

    def __init__(self, lab, name, masters, config, config_name="minion"):
        self.master, self.masters = masters[0], masters
        names = [master.name for master in masters]
        config = {
            **_layout(SaltMinion, lab.root / name, name),
            "master": names if len(names) > 1 else masters[0].host,
            "master_port": int(names[0].rpartition(":")[2]),
            # Salt's liveness check looks for this port, and reconnects for ever if it is wrong.
            "publish_port": masters[0].config["publish_port"],
            "transport": masters[0].config.get("transport", "zeromq"),
            "log_level_logfile": "info",  # the level at which it says that it is ready
            "mine_enabled": False,  # its job would add to the requests that tests count
            # Tests restart masters, and by default a minion takes 10 s or more to come back.
            "acceptance_wait_time": 0.5,
            "acceptance_wait_time_max": 5,
            "recon_default": 100,
            "recon_max": 500,
            "tcp_pub_port": free_port(),
            "tcp_pull_port": free_port(),
            **config,
        }
        Daemon.__init__(self, lab, name, config_name, config)
        lab.lend_key(self.root / "pki", "minion")
        self.extmods = self.root / "cache" / "extmods"
        self.configure(extension_modules=str(self.extmods))
        self._starts = 0

    def via(self, master):
        return master.target(self.id)

    def deliver(self):
        """Run the first sync, and let its refresh end so that no gate can catch it."""
        arguments = [[{"refresh": False, "__kwarg__": True}], [True]]
        self.call(["saltutil.sync_all", "saltutil.refresh_pillar"], *arguments)
        return self

    def salt_call(self, *args):
        return self.command("salt_call", "--retcode-passthrough", *args)

    def launch(self):
        self._starts = self._connections()
        return super().launch()

    def _connections(self):
        return self.log().count("Minion is ready to receive requests")

    def ready(self, masters=None):
        masters = masters or self.masters
        wanted = self._starts + len(masters)
        until(lambda: self._running() and self._connections() >= wanted, self.id, every=0.1)
        for master in masters:
            self.via(master).answers()
        return self

    def start(self):
        return self.launch().ready()

    def daemon(self):
        recorded = json.loads(next(self.root.glob("run/**/*.pid")).read_text())
        return psutil.Process(recorded["pid"] if isinstance(recorded, dict) else recorded)


class WindowsMinion(Minion):
    """A minion under Wine. Only one runs at a time: ending it ends all that Wine runs."""

    def __init__(self, lab, name, masters, config):
        config = {
            "verify_env": False,  # it sets ACLs, which Wine does not keep
            "saltutil.timeout": 300,  # each new process takes many seconds
            **config,
        }
        super().__init__(lab, name, masters, config)
        for option in ("pki_dir", "sock_dir", "cachedir", "log_file", "pidfile"):
            path = self.root / self.config[option]
            folder = path if option.endswith("dir") else path.parent
            folder.mkdir(parents=True, exist_ok=True)
        self.configure(pki_dir=str(self.root / "pki"))

    def local(self, value):
        if isinstance(value, str | pathlib.Path) and str(value).startswith("/"):
            return windows_path(value)
        return value

    def python(self, *arguments):
        """Start the minion's Python."""
        wine = self.lab.wine
        return self.lab.start([*wine.python, *map(self.local, arguments)], wine.environment)

    def command(self, script, *args):
        return Command(
            self.python(HERE / "launch.py", script, "-c", self.conf, "--out=json", *args)
        )

    def launch(self):
        self._starts = self._connections()
        # Python does not start here if its output is a file, so it is a pipe that stays quiet.
        quiet = "--log-level=quiet"
        self.process = self.python(HERE / "launch.py", self.script, "-c", self.conf, quiet)
        return self

    def kill(self):
        if self.process is not None:
            self.lab.wine.stop()
            self.lab.end(self.process)
            self.process = None
            for pidfile in self.root.glob("run/**/*.pid"):
                pidfile.unlink()

    def _running(self):
        assert self.process.poll() is None, f"{self.id} stopped: {self.process.communicate()}"
        return True


class Lab:
    """Owns a temporary folder and every process started in it.

    Unless *lean* is off, its daemons leave out what costs processor time and no test needs.
    With a *wine*, its minions are Windows minions. With *packaged*, its masters are not root.
    """

    def __init__(self, python=sys.executable, lean=True, wine=None, packaged=False):
        # Short, because the path of a Unix socket is limited to about 100 bytes.
        self.root = pathlib.Path(tempfile.mkdtemp(prefix="lab")).resolve()
        self.root.chmod(0o755)
        self.user = USER if packaged else None  # Of its masters, if that is another than ours.
        self.python = readable_python() if self.user else python
        self.lean = lean
        self.wine = wine
        self.environment = {
            **os.environ,
            "LAB_LEAN": "1" if lean else "",
            "PYTHONDONTWRITEBYTECODE": "",  # stale bytecode is a real fault
            **({"LD_LIBRARY_PATH": library_path()} if self.user else {}),
        }
        self.daemons, self._processes, self._keys = [], [], {}
        self._numbers = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for daemon in self.daemons:
            daemon.kill()
        for process in self._processes.copy():
            self.end(process)
        shutil.rmtree(self.root)

    def master(self, relay=True, **config):
        self.daemons.append(Master(self, f"master{next(self._numbers)}", relay, config))
        return self.daemons[-1]

    def minion(self, *masters, **config):
        kind = WindowsMinion if self.wine else Minion
        self.daemons.append(kind(self, f"minion{next(self._numbers)}", masters, config))
        return self.daemons[-1]

    def proxy(self, name, master, **config):
        proxy = Minion(self, name, [master], {"append_minionid_config_dirs": [], **config}, "proxy")
        proxy.script, proxy.arguments = "salt_proxy", [f"--proxyid={name}"]
        self.daemons.append(proxy)
        return proxy

    def spawn(self, script, *args, output=subprocess.PIPE, **environment):
        """Start a Salt command. salt-factories' own would block until it ends."""
        return self.start([self.python, HERE / "launch.py", script, *args], environment, output)

    def start(self, command, environment, output=subprocess.PIPE):
        process = subprocess.Popen(
            list(map(str, command)),
            env={**self.environment, **environment},
            cwd=self.root,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            text=True,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def end(self, process):
        """Kill a process that this lab started, and its whole session."""
        self._processes.remove(process)
        if process.returncode is None:
            _kill_family(process.pid)
            process.communicate()

    def lend_key(self, folder, role):
        """One key pair per role: two masters must share theirs, and making one takes time."""
        from cryptography.hazmat.primitives import serialization as form
        from cryptography.hazmat.primitives.asymmetric import rsa

        if role not in self._keys:
            key = rsa.generate_private_key(65537, 2048)
            pem = form.Encoding.PEM
            self._keys[role] = {
                "pem": key.private_bytes(
                    pem, form.PrivateFormat.TraditionalOpenSSL, form.NoEncryption()
                ),
                "pub": key.public_key().public_bytes(pem, form.PublicFormat.SubjectPublicKeyInfo),
            }
        folder.mkdir(parents=True, exist_ok=True)
        for suffix, content in self._keys[role].items():
            if not (folder / f"{role}.{suffix}").exists():
                (folder / f"{role}.{suffix}").write_bytes(content)


def _kill_family(pid):
    """Kill a process, its descendants and its group.

    salt-factories finds only descendants, and so misses the jobs of a daemon that has died.
    """
    family = []
    with contextlib.suppress(psutil.NoSuchProcess):
        leader = psutil.Process(pid)
        family = [leader, *leader.children(recursive=True)]
    with contextlib.suppress(ProcessLookupError):  # the group is empty, or not formed yet
        os.killpg(pid, signal.SIGKILL)
    until(lambda: not [each for each in family if _lives(each)], "processes to end")


def _lives(process):
    try:
        process.kill()
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

"""A Windows CPython with Salt in it, which Wine runs.

Salt itself is not changed. Two of its libraries are, where Wine lacks what they ask for.
"""

import os
import pathlib
import shutil
import subprocess
import sys

import salt.version

NEEDED = {
    "wine": "Wine, 64-bit. On Debian or Ubuntu: apt-get install wine wine64",
    "micromamba": "micromamba, which fetches Python for Windows: see https://mamba.readthedocs.io",
}

# The oldest that each of Salt's lines has wheels for.
PYTHON = "3.11" if salt.version.__saltstack_version__.major >= 3008 else "3.10"

OVERRIDES = """
certifi  # A package mirror may lag behind Salt's floor.
pythonnet; sys_platform == "none"  # It needs .NET.
timelib; sys_platform == "none"  # It has no wheel.
cryptography==42.0.5  # Newer wheels need bcryptprimitives.dll, which Wine 8 lacks.
pyopenssl==24.1.0  # The one that goes with it.
"""

# Wine cannot tell psutil a process's name.
PSUTIL = '\nProcess.name = lambda self: "python.exe"\n'

# Wine's WMI raises, and Salt's core grains need these answers.
WMI = """
from types import SimpleNamespace as Row

ROWS = {
    "Win32_ComputerSystem": [Row(Manufacturer="Wine", Model="Wine")],
    "Win32_OperatingSystem": [
        Row(
            Caption="Microsoft Windows 10 Pro",
            ProductType=1,
            Version="10.0.18362",
            Manufacturer="Microsoft Corporation",
            ServicePackMajorVersion=0,
        )
    ],
}


class x_wmi(Exception):
    pass


class WMI:
    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args, **kwargs: ROWS.get(name, [])
"""


def missing():
    """Say what has to be installed first, one program a line."""
    return [advice for program, advice in NEEDED.items() if not shutil.which(program)]


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


class Wine:
    """Builds the running release of Salt for Windows, once, below *home*."""

    def __init__(self, home):
        home = pathlib.Path(home).resolve()
        self._root = home / f"salt-{salt.version.__version__}"
        self.python = ["wine", str(self._root / "python.exe")]
        self.environment = {
            "WINEPREFIX": str(home / "prefix"),
            "WINEDEBUG": "-all",
            # No prompts for .NET and a browser. And Microsoft's C runtime, which comes with this
            # Python: Wine's own does not enforce msvcrt.locking.
            "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n,b",
            "WINEPATH": ";".join(map(windows_path, (self._root, self._root / "Library/bin"))),
            "PYTHONPATH": "",
            # Each job is a new process, and would compile Salt again.
            "PYTHONDONTWRITEBYTECODE": "",
            "UV_COMPILE_BYTECODE": "0",  # That would be for the Python of this machine.
        }
        complete = self._root / "complete"
        if not complete.exists():
            self._build()
            complete.touch()

    def stop(self):
        """End every process of this prefix, and no other. They leave their process group."""
        # The exit code only says whether anything was running.
        subprocess.run(["wineserver", "--kill"], env={**os.environ, **self.environment})
        subprocess.run(["wineserver", "--wait"], env={**os.environ, **self.environment})

    def _build(self):
        root = self._root
        site = root / "Lib/site-packages"
        shutil.rmtree(root, ignore_errors=True)
        self._run(
            *("micromamba", "create", "--quiet", "--yes", "--prefix", root, "--platform=win-64"),
            *("--override-channels", "--channel=conda-forge", f"python={PYTHON}"),
        )
        # pip has landed in the Unix layout, which would hide Lib from Wine. The link is for
        # Python 3.10, which spells it so: Wine is slow to search for another case.
        shutil.rmtree(root / "lib")
        (root / "lib").symlink_to("Lib")

        overrides = root / "overrides.txt"
        overrides.write_text(OVERRIDES)
        self._run(
            *(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", site),
            *("--python-platform=windows", f"--python-version={PYTHON}", "--override", overrides),
            f"salt=={salt.version.__version__}",
        )
        for library in root.glob("Library/bin/libcrypto-*.dll"):
            shutil.copy(library, root)  # Salt looks for it on sys.path.
        with open(site / "psutil/__init__.py", "a") as psutil:
            psutil.write(PSUTIL)
        (site / "wmi.py").write_text(WMI)

        # This makes the prefix, and shows a broken build before a daemon would.
        self._run(*self.python, "-c", "import salt.minion")
        self.stop()

    def _run(self, *command):
        done = subprocess.run(
            list(map(str, command)),
            env={**os.environ, **self.environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr

"""Make this process forget what it has read about the machine, as a restart would.

Salt's core grains ask Python and the ``distro`` library, and those look only once in a process. So
a new host name, an upgrade of the system or another time zone would not show in a running daemon.
"""

from __future__ import annotations

import contextlib
import glob
import os
import platform
import socket
import sys
import time

import salt.utils.network

_RELEASE_FILES = ("/etc/*[-_]release", "/etc/*[-_]version", "/usr/lib/os-release")
# The release files, as they were when this process last forgot them.
_seen: set[tuple[str, int, int]] | None = None


def forget_host() -> None:
    """Learning these again starts commands, so that is done only where something has changed."""
    global _seen
    # For the nodename grain. The others from uname change only with a reboot.
    if platform.node() != socket.gethostname():
        vars(platform)["_uname_cache"] = None
    # For fqdn and its addresses. The C library may have read resolv.conf only once.
    salt.utils.network.refresh_dns()
    if sys.platform != "win32":
        time.tzset()  # For the time zone in locale_info.
    release_files = _release_files()
    if release_files != _seen:
        _forget_release()
        _seen = release_files


def _release_files() -> set[tuple[str, int, int]]:
    files = set()
    for pattern in _RELEASE_FILES:
        for path in glob.glob(pattern):
            with contextlib.suppress(FileNotFoundError):  # It is a dangling link.
                status = os.stat(path)
                files.add((path, status.st_ino, status.st_ctime_ns))
    return files


def _forget_release() -> None:
    """This is for os, osrelease, oscodename, the lsb_distrib grains, and those made from them."""
    vars(platform)["_os_release_cache"] = None
    distro = sys.modules.get("distro")
    if distro is not None:
        # Its functions all ask one object, in whichever file this release has them.
        distro.name.__globals__["_distro"] = distro.LinuxDistribution()

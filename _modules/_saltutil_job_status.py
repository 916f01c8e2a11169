"""What ``saltutil.hook_status`` reports. It installs no hook, and refreshes nothing."""

from __future__ import annotations

import contextlib

from ._saltutil_core_data import Opts
from ._saltutil_core_deadline import Deadline
from ._saltutil_job_wait import find_daemon
from ._saltutil_sync_refusal import refusal_status

_TIMEOUT = 5


def status(opts: Opts) -> dict[str, object]:
    return {**_daemon_status(opts), **refusal_status(opts)}


def _daemon_status(opts: Opts) -> dict[str, object]:
    try:
        daemon = find_daemon(opts, Deadline(_TIMEOUT), in_daemon=False)
        if daemon is None:
            return {"daemon": "not running"}
        with contextlib.closing(daemon):
            hello = daemon.handshake.probe()
    except TimeoutError:
        return {"daemon": "not answering"}
    if hello is None:
        return {"daemon": "running"}
    idle: dict[str, object] = {"last_refresh": None, "waiting": 0, "kept": {}}
    masters = dict.fromkeys(hello["absent"], idle)
    for master in hello["masters"]:
        masters[master["name"]] = {key: master.get(key, value) for key, value in idle.items()}
    hook = {key: hello.get(key) for key in ("release", "protocol", "pid")}
    return {"daemon": "running", "hook": hook, "masters": masters}

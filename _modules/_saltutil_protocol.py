"""What a job and the hook say to each other on the minion's event bus.

1. The job subscribes, and makes sure of the hook. On a daemon without it, the ``INSTALL_*`` events
   are ordinary Salt events that make it load ``saltutil.py``, which installs the hook. The hook
   swallows them, so sending them again does no harm. Only ``INSTALL_LOAD`` from another build
   means something to it: that it is to make way.
2. The job sends ``PROBE``. The hook answers with ``HELLO``, which lists the master connections.
   A daemon without the hook answers with ``STOCK_ANSWER``.
3. The job sends a ``REQUEST``. The hook sends one ``DONE`` per master connection, on every
   exit, once a refresh that began after the request has ended.
4. The job may send ``SUSPECT`` to spare later calls the wait for a master that stayed silent.
5. A job that stops waiting sends ``WITHDRAW``, so that what it asked for binds nobody else.

The hook can be older or newer than the job, so tags and keys never change, and a key that is
optional here may be missing. Messages hold names, causes and keyed digests, never pillar values.
Only ``detail`` can quote one, and only if the master has ``pillar_safe_render_error: False``.
Salt matches tags by prefix: the tags that start with one of Salt's own do so on purpose, and no
other tag may.
"""

from __future__ import annotations

import hashlib
import pathlib
from typing import NamedTuple, TypedDict

from ._saltutil_data import Changes, EventData, GrainSources, Opts, Snapshot
from ._saltutil_errors import FaultKind

VERSION = 1

INSTALL_RELOAD = "module_refresh/saltutil_wait"
INSTALL_ENTRY = "manage_schedule/saltutil_wait/entry"
INSTALL_LOAD = "manage_schedule/saltutil_wait/load"
PROBE = "manage_schedule/saltutil_wait/probe"
REQUEST = "saltutil_wait/request"
SUSPECT = "saltutil_wait/suspect"
WITHDRAW = "saltutil_wait/withdraw"
TO_HOOK = (INSTALL_RELOAD, INSTALL_ENTRY, INSTALL_LOAD, PROBE, REQUEST, SUSPECT, WITHDRAW)

HELLO = "saltutil_wait/hello"
DONE = "saltutil_wait/done"
STOCK_ANSWER = "/salt/minion/minion_schedule_job_status_complete"
TO_JOB = (HELLO, DONE, STOCK_ANSWER)

# INSTALL_ENTRY adds an inert schedule entry whose name starts with this. The hook removes it.
ENTRY_PREFIX = "__saltutil_wait_"

# The steps that a request can ask for are the tags of Salt's own refresh events.
PILLAR = "pillar_refresh"
MODULES = "module_refresh"
BEACONS = "beacons_refresh"
MATCHERS = "matchers_refresh"
RESOURCES = "resource_refresh"
STEPS = (PILLAR, MODULES, BEACONS, MATCHERS, RESOURCES)

FRESH = "fresh"
FAILED = "failed"
UNREACHABLE = "unreachable"

MASTERLESS = (
    "the daemon is masterless (master_type: disable), and Salt never refreshes the pillar of such "
    "a daemon"
)


class Outcome(NamedTuple):
    """How a refresh ended on one master connection."""

    outcome: str
    cause: str | None = None
    # The cause with the master's own render-error text. Only a waiting caller may see it.
    detail: str | None = None
    unchanged: bool = False  # It has failed before any of the code, grains or pillar went live.
    unmet: tuple[str, ...] = ()  # The matches of expect that it has failed for.
    kind: FaultKind = "other"


class Request(TypedDict, total=False):
    steps: list[str]
    clean_cache: bool
    force_refresh: bool  # The grains are what the caller wants, so the grains cache will not do.
    new_code: bool
    keep: bool  # A broken pillar or broken grains must not replace good ones.
    # The call waits only by the option, so the very errors of the held pillar are no failure.
    lenient: bool
    # The matches of expect, which new grains and pillar must meet to go live. The name of this key
    # has nothing to do with a guarded minion.
    guards: list[str]
    grain_sources: GrainSources  # Of the live grains, in case the hook has not seen those read.
    # The call is a side effect of one such as grains.setval. So the refresh is not staged: the code
    # and the grains go live whatever becomes of the pillar.
    at_once: bool
    resend_grains: bool  # Nothing is to change. The master is to get the live grains again.
    same_grains: bool  # It means "undo": the job has put the old files back.
    installed_at: float  # With same_grains: the monotonic time at which the new ones came.
    expect: list[str]  # Compound matches, to be judged after the refresh.
    details: bool  # The answer is to name the keys that changed.
    fingerprint: bool  # The answer is to have a digest of the whole pillar.
    # Nobody waits. If it names a function, the hook is to tell the master when that has ended.
    notify: str | None


class _Done(TypedDict):
    slot: int  # The index of the connection in the hello's list.
    name: str
    outcome: str
    cause: str | None
    changed: Changes


class Done(_Done, total=False):
    detail: str | None
    dropped: Changes  # Those of the changed keys that are gone.
    unmet: list[str]
    unchanged: bool
    kind: FaultKind
    fingerprint: str


class _MasterStatus(TypedDict):
    name: str
    uri: str
    suspect: bool
    last_refresh: dict[str, str | None] | None
    waiting: int


class MasterStatus(_MasterStatus, total=False):
    kept: dict[str, dict[str, str]]
    snapshot: Snapshot  # Only if the probe asked for it.


class _Hello(TypedDict):
    protocol: int
    release: str
    pid: int
    masters: list[MasterStatus]
    absent: list[str]  # The configured masters that have never answered.


class Hello(_Hello, total=False):
    build: str | None
    is_current: bool  # False if a newer build is waiting, because this hook is busy.


def compiles(request: Request) -> bool:
    return PILLAR in request["steps"]


def reads_grains(request: Request) -> bool:
    return compiles(request) or MODULES in request["steps"]


def is_awaited(request: Request) -> bool:
    """Tell whether a job waits for the answer. One that only wants the master told does not."""
    return "notify" not in request


def stamped(data: EventData, message_id: str) -> EventData:
    return {**data, "id": message_id, "protocol": VERSION}


def master_event(minion_id: str, function: str, cause: str | None) -> EventData:
    """Build the ``notify_master`` event, as the payload of Salt's ``fire_master``."""
    ending = "failed" if cause else "complete"
    return {
        "tag": f"salt/minion/{minion_id}/refresh/{ending}",
        "data": {"id": minion_id, "fun": function, "result": not cause, "cause": cause},
        "events": None,
        "pretag": None,
    }


def digest_key(opts: Opts, message_id: str) -> bytes:
    """Derive a key that the job and the daemon both know, and other readers of the bus do not.

    Without it, a digest of a weak password could be guessed.
    """
    private = pathlib.Path(opts["pki_dir"], "minion.pem")
    secret = private.read_bytes() if private.is_file() else b""
    return hashlib.sha256(secret + message_id.encode()).digest()

"""What a job and the hook say to each other on the minion's event bus.

1. The job subscribes, then knocks. On a daemon without the hook the three ``KNOCK_*`` events
   are ordinary Salt events that make it load ``saltutil.py``, which installs the hook. The
   hook swallows them. Knocking again does no harm. A job that knows of the hook leaves it out.
2. The job sends ``PROBE``. The hook answers with ``HELLO``, which lists the master connections;
   a daemon without it answers with ``STOCK_ANSWER``.
3. The job sends one ``REQUEST``. The hook sends one ``DONE`` per master connection, on every
   exit, once a refresh that began after the request has ended.
4. The job may send ``SUSPECT`` to spare later calls the wait for a master that stayed silent.

Messages are plain dicts with an ``id`` and a ``protocol``, because the hook can be older or newer
than the job. They hold names and causes, never pillar values. Salt matches tags by prefix: the
tags that start with one of Salt's own do so on purpose, and no other tag may.
"""

from __future__ import annotations

from typing import Any

Message = dict[str, Any]

VERSION = 1

KNOCK_RELOAD = "module_refresh/saltutil_wait"
KNOCK_ENTRY = "manage_schedule/saltutil_wait/entry"
KNOCK_LOAD = "manage_schedule/saltutil_wait/load"
PROBE = "manage_schedule/saltutil_wait/probe"
REQUEST = "saltutil_wait/request"
SUSPECT = "saltutil_wait/suspect"
TO_HOOK = (KNOCK_RELOAD, KNOCK_ENTRY, KNOCK_LOAD, PROBE, REQUEST, SUSPECT)

HELLO = "saltutil_wait/hello"
DONE = "saltutil_wait/done"
STOCK_ANSWER = "/salt/minion/minion_schedule_job_status_complete"
TO_JOB = (HELLO, DONE, STOCK_ANSWER)

# The name of the inert schedule entry that a knock adds, and the hook removes, starts with this.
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


def master_event(minion_id: str, function: str, cause: str | None) -> Message:
    """Build the ``notify_master`` event, as the payload of Salt's ``fire_master``."""
    return {
        "tag": f"salt/minion/{minion_id}/refresh/{'failed' if cause else 'complete'}",
        "data": {"id": minion_id, "fun": function, "result": not cause, "cause": cause},
        "events": None,
        "pretag": None,
    }

"""Make sure that the daemon has the hook, and of this very build.

The daemon never imports a custom execution module by itself; only the jobs that it forks do. But
before it runs a scheduled job, it looks that job's function up. So the job fires Salt's ordinary
events for a disabled, dry-run schedule entry that names ``saltutil.refresh_pillar``. The lookup
loads ``saltutil.py`` inside the daemon, and that file installs the hook as it loads.

Each round ends with a probe, which is a ``schedule.job_status`` event. The hook answers it with a
hello, and a daemon without the hook with Salt's own reply. So neither case has to time out.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable
from typing import cast

from salt.exceptions import CommandExecutionError

from . import _saltutil_core_protocol as protocol
from ._saltutil_core_data import EventData, Opts, Snapshot
from ._saltutil_core_deadline import TICK, Deadline
from ._saltutil_core_protocol import Hello
from ._saltutil_salt_bus import Event, Listener, Sender
from ._saltutil_salt_minion import digest_key, installed_hook

# One round of events installs the hook and the next one finds it. The first two rounds do without
# a module refresh, which would reread the grains unguarded. The last one allows for a race.
_ROUNDS = 5
_FIRST_WITH_RELOAD = 2
_MAX_SILENCE = 4.0
_SILENT_DAEMON = (
    "the minion daemon, which runs but does not answer: it is frozen, busy, or not yet connected "
    "to a master"
)


class Handshake:
    hello: Hello  # The hook's, once ensure_hook has returned.

    def __init__(self, opts: Opts, deadline: Deadline, listener: Listener, sender: Sender) -> None:
        self.loop_is_blocked = False
        self._opts = opts
        self._deadline = deadline
        self._listener = listener
        self._sender = sender
        self._hooked = False
        self._is_watching_loop = False
        self._id = uuid.uuid4().hex
        self._entry = protocol.ENTRY_PREFIX + self._id

    @property
    def snapshot_key(self) -> bytes:
        """Return the key of the digests in the latest snapshot."""
        return digest_key(self._opts, self._id)

    def probe(self, snapshot: bool = False) -> Hello | None:
        """Return the hook's hello, or None from a daemon without the hook."""
        self._id = uuid.uuid4().hex  # A late answer to an earlier probe must not count.
        self._send(self._probe_event(snapshot))
        return self._greeting(self._deadline.left, None)

    def watch_loop(self, heard: EventData) -> None:
        """Probe again just before a timeout, to tell a blocked daemon from a slow master."""
        if heard.get("id") == self._id:
            self.loop_is_blocked = False
        elif not self._is_watching_loop and self._deadline.left <= 3 * TICK:
            self._is_watching_loop = True
            self.loop_is_blocked = self._send(self._probe_event())

    def snapshot(self, master: str) -> Snapshot | None:
        """Return what the daemon holds from *master*, or None if it has no hook that tells."""
        try:
            hello = self.probe(snapshot=True)
        except TimeoutError:
            raise self._deadline.expired("the minion daemon, which does not answer") from None
        if hello is None or not _is_up_to_date(hello):  # Another build may digest in another way.
            return None
        named = [each for each in hello["masters"] if each["name"] == master]
        connection = (named or hello["masters"])[0]
        return connection.get("snapshot")

    def ensure_hook(
        self, before_reload: Callable[[], None] | None = None, of_any_build: bool = False
    ) -> None:
        """Return once the hook has said hello, installing it if need be."""
        if self._hooked:
            return
        # The daemon drops all events until it is connected, so each round may have to be repeated.
        round_: int | None = 0
        # If this job was forked from a daemon with this very hook, the probe alone will do.
        if getattr(installed_hook(), "build", None) == __package__:
            round_ = None
        silence = 1.0
        waiting_for = _SILENT_DAEMON
        while self._deadline.left:
            self._send(*self._install_events(round_), self._probe_event())
            try:
                hello = self._greeting(silence, round_)
            except TimeoutError:  # It is busy, or not ready yet and dropping events.
                silence = min(silence * 2, _MAX_SILENCE)
                continue
            if hello is not None and (of_any_build or _is_up_to_date(hello)):
                return self._accept(hello)
            if hello is not None:
                # It would ignore whatever this job asks that is new to it. Once its own callers
                # have their answers, the same events make it give way.
                waiting_for = f"the busy hook of release {hello.get('release')} to give way"
                round_ = 0
                time.sleep(self._deadline.tick)
                continue
            round_ = 0 if round_ is None else round_ + 1
            try:
                if round_ == _FIRST_WITH_RELOAD and before_reload is not None:
                    before_reload()
                elif round_ == _ROUNDS:
                    raise CommandExecutionError(
                        "the minion daemon does not load the saltutil-wait hook. Run "
                        "'saltutil.sync_modules wait=False' on it, check that whitelist_modules "
                        "allows saltutil, and see the minion log"
                    )
            except CommandExecutionError:
                self._remove_entry()
                raise
        raise self._deadline.expired(waiting_for)

    def master_address(self) -> dict[str, str]:
        """Return the options that name one of the daemon's masters: a live one, if it can tell."""
        master = min(self.hello["masters"], key=lambda each: each["suspect"])
        return {"master": master["name"], "master_uri": master["uri"]}

    def _greeting(self, seconds: float, round_: int | None) -> Hello | None:
        until = time.monotonic() + seconds
        while (left := min(until - time.monotonic(), self._deadline.tick)) > 0:
            tag, data = self._listener.read(left) or ("", {})
            if tag == protocol.HELLO and data.get("id") == self._id:
                return cast(Hello, data)
            if tag == protocol.STOCK_ANSWER and self._is_our_entry(data.get("data"), round_):
                return None
        raise TimeoutError

    def _is_our_entry(self, entry: object, round_: int | None) -> bool:
        """Salt echoes the entry that the probe names, which tells its answer from others'."""
        if not isinstance(entry, dict):
            return False
        if round_ is None:  # No entry was added, so none comes back.
            return "name" not in entry
        return entry.get("name") == self._entry and entry.get("knock") == round_

    def _accept(self, hello: Hello) -> None:
        if hello.get("protocol") != protocol.VERSION:
            raise CommandExecutionError(
                f"the daemon's hook (release {hello.get('release')}) speaks protocol "
                f"{hello.get('protocol')} and this job speaks {protocol.VERSION}; run the call "
                "again, and restart the minion if that does not help"
            )
        self.hello = hello
        self._hooked = True
        self._listener.watch(hello["pid"])

    def _remove_entry(self) -> None:
        # Salt's delete publishes the whole schedule. If pillar has one, the inert entry stays.
        if not (self._opts.get("pillar") or {}).get("schedule"):
            delete = {"func": "delete", "name": self._entry, "persist": False}
            self._send((protocol.INSTALL_ENTRY, delete))

    def _install_events(self, round_: int | None) -> list[Event]:
        if round_ is None:
            return []
        # To check that the entry's function exists, the daemon loads saltutil.py; being a dry
        # run, the entry starts nothing. Unlike "add", "reload" does not publish the schedule.
        entry = {
            "name": self._entry,
            "knock": round_,  # Salt echoes it, which tells this round's answer from an older one.
            "function": "saltutil.refresh_pillar",
            "enabled": False,
            "dry_run": True,
            "jid_include": False,
        }
        events: list[Event] = []
        if round_ >= _FIRST_WITH_RELOAD:
            events.append((protocol.INSTALL_RELOAD, {}))
        add = {"func": "reload", "schedule": {self._entry: entry}}
        load = {"func": "run_job", "name": self._entry, "build": __package__}
        return [*events, (protocol.INSTALL_ENTRY, add), (protocol.INSTALL_LOAD, load)]

    def _probe_event(self, snapshot: bool = False) -> Event:
        probe = {"func": "job_status", "name": self._entry, "fire_event": True}
        return protocol.PROBE, {**probe, "snapshot": snapshot}

    def _send(self, *events: Event) -> bool:
        return self._sender.send(self._id, *events)


def _is_up_to_date(hello: Hello) -> bool:
    """The files on disk may be newer than this job's, if another sync has just replaced them."""
    return hello.get("build") == __package__ or hello.get("is_current", False)

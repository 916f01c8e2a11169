"""How a job waits: listen, make sure of the hook, fire, block.

Stock Salt fires an event and returns, and the minion daemon refreshes some time later. We fire a
request with an id, and block until a hook inside the daemon answers that very request::

    job                                    minion daemon
     | 1. open the listener                     |
     | 2. PROBE ------------------------------> |  (loads the hook, if it has none)
     |    <------------------------------ HELLO |
     | 3. REQUEST, with an id ----------------> |
     | 4. block, until the timeout              |  refreshes grains, modules and pillar
     |    <---- DONE, with that id, for each master

The listener comes first because the bus keeps nothing: an answer that is sent before we listen is
lost.

``_saltutil_daemon_hook.py`` tells the daemon's half, and ``_saltutil_job_handshake.py`` how the
hook gets into the daemon. ``_saltutil_job_steps.py`` has what a call does before and after this
wait, such as trying and installing new modules.
"""

from __future__ import annotations

import uuid
from typing import cast

from salt.exceptions import CommandExecutionError

from . import _saltutil_core_protocol as protocol
from ._saltutil_core_data import Opts
from ._saltutil_core_deadline import Deadline, Timeout
from ._saltutil_core_protocol import Done, Request
from ._saltutil_job_handshake import Handshake
from ._saltutil_job_masters import Answers
from ._saltutil_salt_bus import Listener, NoDaemon, Sender
from ._saltutil_salt_minion import digest_key
from ._saltutil_salt_overlay import copy_opts


class Daemon:
    """The minion daemon, as one call talks to it. Raises ``NoDaemon`` if none runs."""

    def __init__(self, opts: Opts, deadline: Deadline) -> None:
        self._opts = copy_opts(opts)
        self._deadline = deadline
        self._request_id = ""
        self.may_still_land = False  # Some connection has not answered the latest request.

        # 1. Open the listener, before anything is fired.
        self.listener = Listener(self._opts, deadline)
        self._sender = Sender(self._opts)
        self.handshake = Handshake(self._opts, deadline, self.listener, self._sender)

    def refresh(self, request: Request, origin: str | None) -> list[Done]:
        """Return once the daemon has refreshed, or raise. *origin* is the job's master."""
        # 2. Make sure of the hook. Without it, nobody would answer.
        self.handshake.ensure_hook()
        self.fire(request)
        return self.block(origin)

    def fire(self, request: Request) -> None:
        # 3. Fire, under a new id, so that a late answer to an earlier request does not count.
        self._withdraw()
        self._request_id = uuid.uuid4().hex
        if not self._sender.send(self._request_id, (protocol.REQUEST, request)):
            self.listener.check()
            raise CommandExecutionError("the minion daemon does not take events")
        self.may_still_land = protocol.is_awaited(request)

    def block(self, origin: str | None) -> list[Done]:
        # 4. Block until each master connection has answered, or the time is up.
        answers = Answers(self.handshake.hello, origin)
        while answers.awaited:
            tag, data = self.listener.read(self._deadline.tick) or ("", {})
            if tag == protocol.DONE and data.get("id") == self._request_id:
                self.may_still_land = len(answers.awaited) > 1
                answers.add(cast(Done, data))  # This raises if the refresh has failed.
                continue
            self.handshake.watch_loop(data)
            # Probing a master takes time, so not while events wait: one may be its answer.
            if not tag or not self._deadline.left:
                self._skip_dead_masters(answers)
            if answers.awaited and not self._deadline.left:
                raise self._timeout(answers)
        return answers.all()

    def close(self) -> None:
        self._withdraw()
        self._sender.close()
        self.listener.close()

    @property
    def has_been_asked(self) -> bool:
        return bool(self._request_id)

    @property
    def fingerprint_key(self) -> bytes:
        """Return the key of the digests in the answers to the latest request."""
        return digest_key(self._opts, self._request_id)

    def _withdraw(self) -> None:
        """Tell the hook that nobody waits any more, or our conditions would bind other callers."""
        if self.may_still_land:
            self._sender.send(self._request_id, (protocol.WITHDRAW, {}))
        self.may_still_land = False

    def _skip_dead_masters(self, answers: Answers) -> None:
        for index in answers.skip_dead_masters(self._opts["transport"], self._deadline):
            self._sender.send(self._request_id, (protocol.SUSPECT, {"slot": index}))

    def _timeout(self, answers: Answers) -> Timeout:
        masters = ", ".join(master["name"] for master in answers.awaited.values())
        cause = "which is slow or down"
        if self.handshake.loop_is_blocked:
            cause = "while the daemon was busy, most likely reading slow grains"
        return self._deadline.expired(f"the minion's refresh from master {masters}, {cause}")


def find_daemon(opts: Opts, deadline: Deadline, in_daemon: bool) -> Daemon | None:
    """Return None if no daemon runs, as ``salt-call`` allows. *in_daemon* says that one did."""
    if opts.get("__role") == "master":  # An orchestration. The pid file there is the master's.
        return None
    try:
        return Daemon(opts, deadline)
    except NoDaemon as exc:
        if in_daemon:
            raise CommandExecutionError(
                "the minion daemon that started this job is gone, or its sockets in "
                f"{opts['sock_dir']} are; restart the minion"
            ) from exc
        return None

"""Publish jobs, and hear their returns on the master's event bus."""

from __future__ import annotations

import logging
import queue
import re
import socket
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import salt.client
import salt.utils.args
import salt.utils.event
from salt.exceptions import SaltClientError, SaltException

from .arguments import Call

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 10
# A publish queues behind the pillar compiles of the minions that are already working.
_PUBLISH_SECONDS = 60
# Each syndic on the way up puts its own name in front. Before 3008, the rest is only the jid.
_FORWARDED = re.compile(
    r"(syndic/(?P<syndic>[^/]+)/)+(salt/job/)?(?P<jid>[0-9]{20}(_[0-9]+)?)(/new)?"
)
_NO_MASTER = "cannot reach the master's event bus; is the master running, and as this user?"


class Return(NamedTuple):
    jid: str
    minion: str
    ok: bool
    value: Any
    silence: str | None = None  # Why the minion has returned nothing, if that is so.
    may_be_ssh: bool = False  # It has come through either salt-ssh or a syndic.
    via_peer: bool = False  # It has come through another master of this cluster.


class Forwarded(NamedTuple):
    """A syndic has passed a job on, and expects these minions to answer."""

    jid: str
    syndic: str
    minions: Sequence[str]


class Bus:
    """Publishes with Salt's client, and hears returns from its making until ``close``.

    A thread does the reading, with no time limit, because Salt 3007 reconnects after each read
    that times out and loses the events in between.
    """

    def __init__(self, opts: dict[str, Any], sudo_user: str | None) -> None:
        self._opts = opts
        self._check_master()
        # Not a SimpleQueue: on Python 3.10, its get can block for ever when the timeout is short.
        self._heard: queue.Queue[Return | Forwarded | Exception] = queue.Queue()
        self._functions: set[str] = set()
        self._tag = f"saltutil-wait/rollout/{uuid.uuid4().hex}"
        self._listening = threading.Event()
        self._closing = threading.Event()
        self._reader = threading.Thread(target=self._read, name=self._tag, daemon=True)
        self._reader.start()
        if not self._listening.wait(_CONNECT_SECONDS):
            self._closing.set()
            raise SaltClientError(_NO_MASTER)
        self.receive(0)  # This raises the reader's error, if it could not connect.
        self._events = salt.utils.event.get_master_event(opts, opts["sock_dir"], listen=False)
        self._client = salt.client.LocalClient(mopts=opts, listen=False)
        if sudo_user:
            # Salt's client looks for this name only while it is root. But salt-run has changed to
            # the master's user, whom no publisher_acl binds.
            self._client.salt_user = f"sudo_{sudo_user}"

    def close(self) -> None:
        self._closing.set()
        self.fire(self._tag, {})  # Any event wakes the reader.
        self._reader.join(1)
        self._client.destroy()
        self._events.destroy()

    def now(self) -> float:
        return time.monotonic()

    def fire(self, tag: str, data: Mapping[str, object]) -> None:
        """Fire an event. A master that cannot take it must not cost the caller the result."""
        try:
            self._events.fire_event(data, tag)
        except Exception as exc:
            log.warning("Could not fire %s: %s: %s", tag, type(exc).__name__, exc)

    def publish(self, target: str | list[str], tgt_type: str, call: Call) -> str:
        """Return the job's id, which is empty if no minion matches, or raise SaltClientError."""
        self._check_master()
        self._functions.add(call.function)
        words = salt.utils.args.condition_input(list(call.args), dict(call.kwargs))
        try:
            # Not run_job, which prints to standard output when nothing matches.
            answer = self._client.pub(
                target, call.function, words, tgt_type, timeout=_PUBLISH_SECONDS
            )
        except SaltException as exc:
            raise SaltClientError(str(exc) or "the master is not running") from exc
        if not answer or answer["jid"] == "0":
            raise SaltClientError("the master refused the job; see its log")
        return str(answer["jid"] or "")

    def receive(self, seconds: float) -> list[Return | Forwarded]:
        """Return all that has arrived, after waiting up to *seconds* for the first."""
        heard: list[Return | Forwarded] = []
        while True:
            try:
                item = self._heard.get(timeout=0 if heard else seconds)
            except queue.Empty:
                return heard
            if not isinstance(item, Exception):
                heard.append(item)
            elif heard:
                self._heard.put(item)  # For the next call: what came before it still counts.
                return heard
            else:
                raise SaltClientError(f"{_NO_MASTER} ({type(item).__name__}: {item})") from item

    def _check_master(self) -> None:
        """Fail at once if the master is down. Salt's client would keep trying for minutes."""
        host = self._opts["interface"]
        port = int(self._opts["ret_port"])
        try:
            socket.create_connection((host.strip("[]"), port), _CONNECT_SECONDS).close()
        except OSError as exc:
            raise SaltClientError(f"the master is not running on {host}:{port}: {exc}") from exc

    def _read(self) -> None:
        opts = self._opts
        try:
            with salt.utils.event.get_master_event(opts, opts["sock_dir"], listen=False) as events:
                if not events.connect_pub(timeout=_CONNECT_SECONDS):
                    raise ConnectionError("no connection")
                self._listening.set()
                while not self._closing.is_set():
                    event = events.get_event(wait=0, full=True)
                    if event is None:
                        raise ConnectionError("the connection was closed")
                    self._keep(event["tag"], event["data"])
        except Exception as exc:
            self._heard.put(exc)
            self._listening.set()

    def _keep(self, tag: str, data: object) -> None:
        if not isinstance(data, Mapping):
            return
        jid = str(data.get("jid"))
        minion = str(data.get("id"))
        if tag == f"salt/job/{jid}/ret/{minion}" and str(data.get("fun")) in self._functions:
            ok = data.get("retcode") == 0 and data.get("success", True) is True
            # Only a return that the minion itself has sent to this master has that key.
            may_be_ssh = self._opts["enable_ssh_minions"] and "cmd" not in data
            via_peer = "__peer_id" in data
            self._heard.put(Return(jid, minion, ok, data.get("return"), None, may_be_ssh, via_peer))
        elif (found := _FORWARDED.fullmatch(tag)) and isinstance(data.get("minions"), list):
            minions = [str(name) for name in data["minions"]]
            self._heard.put(Forwarded(found["jid"], found["syndic"], minions))

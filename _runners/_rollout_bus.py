"""Publish with Salt's client, and hear the returns on the master's event bus."""

from __future__ import annotations

import logging
import queue
import socket
import threading
import time
import uuid
from collections.abc import Mapping
from typing import Any

import salt.client
import salt.utils.args
import salt.utils.event
from salt.exceptions import SaltClientError, SaltException

from ._rollout_fleet import Missing, Published, Return

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 10
# A publish queues behind the pillar compiles of the minions that are already working.
_PUBLISH_SECONDS = 60
_NO_MASTER = "cannot reach the master's event bus; is the master running, and as this user?"


def _check_master(opts: dict[str, Any]) -> None:
    """Fail at once if the master is down. Salt's client would keep trying for minutes."""
    host, port = opts["interface"], int(opts["ret_port"])
    try:
        socket.create_connection((host.strip("[]"), port), _CONNECT_SECONDS).close()
    except OSError as exc:
        raise SaltClientError(f"the master is not running on {host}:{port}: {exc}") from exc


class SaltBus:
    """Hears returns from the moment that it is made until ``close``.

    A thread does the reading, with no time limit, because Salt 3007 reconnects after each read
    that times out and loses the events in between.
    """

    def __init__(self, opts: dict[str, Any]) -> None:
        _check_master(opts)
        self._opts = opts
        # Not a SimpleQueue: on Python 3.10, its get can block for ever when the timeout is short.
        self._returns: queue.Queue[Return | Missing | Exception] = queue.Queue()
        self._functions: set[str] = set()
        self._tag = f"saltutil-wait/rollout/{uuid.uuid4().hex}"
        self._listening, self._closing = threading.Event(), threading.Event()
        self._reader = threading.Thread(target=self._read, name=self._tag, daemon=True)
        self._reader.start()
        if not self._listening.wait(_CONNECT_SECONDS):
            self._closing.set()
            raise SaltClientError(_NO_MASTER)
        self.receive(0)  # This raises the reader's error, if it could not connect.
        self._events = salt.utils.event.get_master_event(opts, opts["sock_dir"], listen=False)
        self._client = salt.client.LocalClient(mopts=opts, listen=False)

    def close(self) -> None:
        self._closing.set()
        self.fire(self._tag, {})  # Any event wakes the reader.
        self._reader.join(1)
        self._client.destroy()
        self._events.destroy()

    def now(self) -> float:
        return time.monotonic()

    def fire(self, tag: str, data: dict[str, object]) -> None:
        """Fire an event. A master that cannot take it must not cost the caller the result."""
        try:
            self._events.fire_event(data, tag)
        except Exception as exc:
            log.warning("Could not fire %s: %s: %s", tag, type(exc).__name__, exc)

    def publish(
        self, target: str | list[str], tgt_type: str, function: str, arguments: dict[str, object]
    ) -> Published:
        self._functions.add(function)
        words = salt.utils.args.condition_input([], arguments)
        try:
            # Not run_job, which prints to standard output when nothing matches.
            answer = self._client.pub(target, function, words, tgt_type, timeout=_PUBLISH_SECONDS)
        except SaltException as exc:
            raise SaltClientError(str(exc) or "the master is not running") from exc
        if not answer or answer["jid"] == "0":
            raise SaltClientError("the master refused the job; see its log")
        return Published(answer["jid"] or "", list(answer["minions"]))

    def receive(self, seconds: float) -> list[Return | Missing]:
        returns: list[Return | Missing] = []
        while True:
            try:
                item = self._returns.get(timeout=0 if returns else seconds)
            except queue.Empty:
                return returns
            if isinstance(item, Exception):
                raise SaltClientError(f"{_NO_MASTER} ({type(item).__name__}: {item})") from item
            returns.append(item)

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
            self._returns.put(exc)
            self._listening.set()

    def _keep(self, tag: str, data: object) -> None:
        if not isinstance(data, Mapping) or str(data.get("fun")) not in self._functions:
            return
        jid, minion = str(data.get("jid")), str(data.get("id"))
        if tag == f"salt/job/{jid}/ret/{minion}":
            ok = data.get("retcode") == 0 and data.get("success", True) is True
            self._returns.put(Return(jid, minion, ok, data.get("return")))
        elif tag == f"salt/job/{jid}/new":
            for name in data.get("missing") or ():
                self._returns.put(Missing(jid, str(name)))

"""Collect the hook's answers to one request, one for each master, and decide what they mean.

With several masters, the connection that the job came through must become fresh. Where there is
none, as for ``salt-call``, any one will do. Other masters may be dead, but a live one must not be
left stale.
"""

from __future__ import annotations

import socket
import sys
import urllib.parse
from collections.abc import Mapping, Sequence

from . import _saltutil_core_protocol as protocol
from ._saltutil_core_deadline import TICK, Deadline
from ._saltutil_core_faults import Failure, Fault
from ._saltutil_core_protocol import Done, Hello, MasterStatus


class Refused(Failure):
    """The daemon has answered that its refresh failed."""

    def __init__(self, faults: list[Fault], answers: list[Done]) -> None:
        super().__init__(faults)
        self.unchanged = all(each.get("unchanged") for each in answers)
        self.unmet = [match for each in answers for match in each.get("unmet", ())]


class Answers:
    """*origin* is the master that sent the job."""

    def __init__(self, hello: Hello, origin: str | None) -> None:
        self._masters = hello["masters"]
        self._absent = hello["absent"]
        self._needed = needed_connections(self._masters, origin)
        self._answers: dict[int, Done] = {}
        self._seen_alive: set[int] = set()

    @property
    def awaited(self) -> dict[int, MasterStatus]:
        everyone = enumerate(self._masters)
        return {index: master for index, master in everyone if index not in self._answers}

    def add(self, answer: Done) -> None:
        """Take one answer, and raise if the call has failed by it."""
        self._answers[answer["slot"]] = answer
        if faults := failure(self._answers, self._needed):
            raise Refused(faults, list(self._answers.values()))

    def skip_dead_masters(self, transport: str, deadline: Deadline) -> list[int]:
        """Stop waiting for masters that the call can do without, unless they show life.

        Return those that are merely silent, which later calls need not wait for again.
        """
        if not is_satisfied(self._answers, self._needed):
            return []
        silent = []
        for index, master in self.awaited.items():
            try:
                if _greets(master["uri"], transport, deadline):
                    self._seen_alive.add(index)
            except OSError as exc:
                self._answers[index] = _unreachable(master["name"], f"it is down ({exc})")
                continue
            if cause := reason_to_skip(master, index in self._seen_alive, not deadline.left):
                self._answers[index] = _unreachable(master["name"], cause)
                silent.append(index)
        return silent

    def all(self) -> list[Done]:
        absent = [_unreachable(name, "it has never answered") for name in self._absent]
        return [*(self._answers[index] for index in sorted(self._answers)), *absent]


def needed_connections(masters: Sequence[MasterStatus], origin: str | None) -> list[int]:
    """Return the indexes of the connections of which one must become fresh."""
    everyone = list(range(len(masters)))
    return [index for index in everyone if masters[index]["name"] == origin] or everyone


def is_satisfied(answers: Mapping[int, Done], needed: list[int]) -> bool:
    """Tell whether only masters that the call can do without are still awaited."""
    return any(answers[index]["outcome"] == protocol.FRESH for index in needed if index in answers)


def failure(answers: Mapping[int, Done], needed: list[int]) -> list[Fault]:
    """Say why the call has failed, if the answers so far decide that."""
    lost = [answer for answer in answers.values() if answer["outcome"] == protocol.FAILED]
    down = [index for index in answers if answers[index]["outcome"] == protocol.UNREACHABLE]
    if set(needed) <= set(down):
        lost += [answers[index] for index in needed]
    return [_fault_in(answer) for answer in lost]


def _fault_in(answer: Done) -> Fault:
    """Name the master only where it has a part in the failure. Grains are the minion's own."""
    kind = answer.get("kind", "other")
    cause = str(answer["cause"])
    if kind != "pillar" and answer["outcome"] != protocol.UNREACHABLE:
        return Fault(cause, kind)
    master = f"master {answer['name']}: "
    return Fault(master + cause, kind, master + (answer.get("detail") or cause))


def reason_to_skip(master: MasterStatus, seen_alive: bool, time_is_up: bool) -> str | None:
    """Say why a master that has not answered is not worth waiting for, if it is not."""
    if seen_alive:
        return None
    if master["suspect"]:
        return "it has been silent since an earlier call"
    if time_is_up:
        return "it was silent until the timeout"
    return None


def _unreachable(name: str, cause: str) -> Done:
    return Done(slot=-1, name=name, outcome=protocol.UNREACHABLE, cause=cause, changed={})


def _greets(uri: str, transport: str, deadline: Deadline) -> bool:
    """Tell whether a master shows life; raise OSError if it is certainly down.

    A ZeroMQ master greets a new connection even while all its workers are busy. Silence proves
    nothing: the host may be frozen or cut off, or its transport may not greet.
    """
    address = urllib.parse.urlsplit(uri)
    seconds = TICK / 2
    if sys.platform == "win32":  # It reports a refused connection only after about 2 s.
        seconds += min(deadline.left, 3)
    try:
        with socket.create_connection((address.hostname, address.port or 0), seconds) as sock:
            sock.settimeout(TICK / 2)
            return transport == "zeromq" and bool(sock.recv(1))
    except TimeoutError:
        return False

"""The terms in which one minion's plan and the fleet talk to each other.

A plan is a generator: it yields a job, is sent the reply, and returns the minion's outcome. So it
does no I/O, and one loop can take thousands of minions through their plans.
"""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

from ._rollout_arguments import Call
from ._rollout_replies import Reply

Status = Literal["live", "pending", "failed", "no_answer", "unfinished", "not_tried"]


class MinionOutcome(NamedTuple):
    status: Status
    cause: str = ""
    report: Mapping[str, object] | None = None
    suspects_push: bool = False  # Whether what was pushed may be the cause.
    jid: str | None = None  # The job whose return has more on the cause.
    is_down: bool = False  # Whether it has missed the first ping.

    def explained(self) -> str:
        return f"{self.cause}; see job {self.jid}" if self.jid else self.cause


class MinionJob(NamedTuple):
    call: Call
    seconds: float  # How long it may run. With 0, for as long as the minion says that it does.
    is_sync: bool = True  # A sync ends itself when its time is up. A function of ``then`` does not.
    pause: float = 0  # Seconds to wait before it is published.


class Use(NamedTuple):
    """The environments that a minion takes its code and its pillar from."""

    saltenvs: tuple[str, ...]
    pillarenv: str | None = None  # None takes every pillar environment.
    own_saltenv: str | None = None  # The minion's option. An __env__ remote falls back on it.


class FileServer(Protocol):
    """What the master's file server holds."""

    environments: list[str]
    rollout_id: str  # It differs between rollouts that overlap.

    def has(self, saltenv: str, path: str) -> bool:
        """Tell whether the master serves a file."""

    def digests_for_a_job(self) -> dict[str, str]:
        """Give the digests of the environments that minions are likely to sync."""

    def agrees(self, saltenv: str, digest: str) -> bool:
        """Tell whether *digest* names the modules that the master serves in *saltenv*."""

    def sls(self, saltenvs: Sequence[str], name: str) -> str | None:
        """Give the source of an SLS in the first of *saltenvs* that has it."""

    def withheld_commit(self, use: Use) -> str | None:
        """Name a ``commit`` that is in a repository of *use*, but in none of its environments."""


T = TypeVar("T")
Steps = Generator[MinionJob, Reply, T]


class Ended(Exception):
    """The minion cannot go on."""

    def __init__(
        self,
        cause: str,
        status: Status = "failed",
        suspects_push: bool = False,
        jid: str | None = None,
    ) -> None:
        self.outcome = MinionOutcome(status, cause, suspects_push=suspects_push, jid=jid)

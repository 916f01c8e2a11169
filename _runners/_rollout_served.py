"""What the master's file server holds, as the minions' plans ask about it."""

from __future__ import annotations

import functools
import math
import re
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import salt.utils.stringutils

from ._rollout_steps import Use

_DIGESTS_IN_A_JOB = 4


class Served:
    """What the master's file server holds. *digest* gives that of one environment's modules."""

    def __init__(
        self,
        server: Any,
        digest: Callable[[str], str],
        withheld_commit: Callable[[Use], str | None],
    ) -> None:
        self.environments = _environments(server)
        self.rollout_id = uuid.uuid4().hex[:12]
        self._server = server
        # Many minions ask the same.
        self._find_file = functools.cache(server.find_file)
        self._text = functools.cache(self._read)
        self._withheld_commit = functools.cache(withheld_commit)
        self._digest = digest
        self._newest: dict[str, str] = {}
        # Each saltenv and digest that was served at some time during this rollout.
        self._served: set[tuple[str, str]] = set()
        self._learned_at: dict[str, float] = {}

    def has(self, saltenv: str, path: str) -> bool:
        return bool(self._find_file(path, saltenv)["path"])

    def sls(self, saltenvs: Sequence[str], name: str) -> str | None:
        # The name comes from a minion, and becomes a path.
        if not re.fullmatch(r"[\w-]{1,100}(\.[\w-]{1,100}){0,20}", name):
            return None
        stem = name.replace(".", "/")
        for saltenv in saltenvs:
            for path in (f"{stem}.sls", f"{stem}/init.sls"):
                if self.has(saltenv, path):
                    return self._text(saltenv, path)
        return None

    def _read(self, saltenv: str, path: str) -> str:
        """Read as much of a file as one request gives, which is 256 KiB by default."""
        chunk = self._server.serve_file({"path": path, "saltenv": saltenv, "loc": 0})
        return str(salt.utils.stringutils.to_unicode(chunk["data"], "utf-8", errors="replace"))

    def withheld_commit(self, use: Use) -> str | None:
        return self._withheld_commit(use)

    def learn(self, saltenv: str) -> None:
        self._newest[saltenv] = self._digest(saltenv)
        self._served.add((saltenv, self._newest[saltenv]))
        self._learned_at[saltenv] = time.monotonic()

    def digests_for_a_job(self) -> dict[str, str]:
        # Only a few, because every publish goes to every minion.
        return dict(list(self._newest.items())[:_DIGESTS_IN_A_JOB])

    def agrees(self, saltenv: str, digest: str) -> bool:
        # The environment may be new to this rollout, or a later push may have landed in it.
        # Many minions may differ at once, and each of them asks again after a pause.
        age = time.monotonic() - self._learned_at.get(saltenv, -math.inf)
        if (saltenv, digest) not in self._served and age > 1:
            self.learn(saltenv)
        return (saltenv, digest) in self._served


def _environments(server: Any) -> list[str]:
    """Name the environments, base first. It is one of those that ``__env__`` stands for."""
    names = set(server.envs())
    if "__env__" in names:
        names.add("base")
    return sorted(names, key=lambda name: (name != "base", name))

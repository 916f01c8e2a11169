"""Which minions the master expects for a target, and the job that pings them."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any, NamedTuple

import salt.utils.minions

from ._rollout_arguments import Call, expand_nodegroups

# Not test.ping, which 3008 also sends to a minion's resources. They run no sync.
_PING = Call("saltutil.find_job", ["0"])
_TARGETS_BY_DATA = ("grain", "grain_pcre", "ipcidr", "pillar", "pillar_pcre")


class Ping(NamedTuple):
    """A job that changes nothing, and that the minions of the target answer."""

    target: str | list[str]
    tgt_type: str
    call: Call
    expected: Collection[str]  # The master only guesses. The minions decide whether they match.
    is_question: bool = False  # Other minions answer too, and the call asks whether they match.


class Target:
    """*keys* are the minions that the master has accepted."""

    def __init__(self, opts: dict[str, Any], keys: set[str]) -> None:
        self._opts = opts
        self._keys = keys

    def ping(self, target: str | list[str], tgt_type: str) -> Ping:
        """Choose the job that finds the minions of the target, and say which should answer."""
        if tgt_type == "nodegroup":
            target = f"N@{target}"
            tgt_type = "compound"
        if tgt_type == "compound":
            target = expand_nodegroups(str(target), self._opts["nodegroups"])
        if self._opts["minion_data_cache"] or tgt_type not in ("compound", *_TARGETS_BY_DATA):
            return Ping(target, tgt_type, _PING, self._expected(target, tgt_type))

        # Without that cache, Salt takes such a target for every minion, or for none. So ask each
        # minion that its id does not rule out.
        ask = Call(f"match.{tgt_type}", kwargs={"tgt": target})
        by_id = _by_id_alone(str(target)) if tgt_type == "compound" else "*"
        expected = self._expected(by_id, "compound")
        if self._opts["order_masters"]:
            return Ping(by_id, "compound", ask, expected, is_question=True)
        return Ping(sorted(expected), "list", ask, expected, is_question=True)

    def syndics(self) -> set[str]:
        """Name the syndics that have ever returned a job here, and still have a key."""
        return {key for key in self._keys if os.path.exists(f"{self._opts['syndic_dir']}/{key}")}

    def _expected(self, target: str | list[str], tgt_type: str) -> set[str]:
        guess = _guess(self._opts, target, tgt_type)
        # A resource has no key. A name that was asked for and has none may be behind a syndic.
        expected = self._keys.intersection(guess["minions"]).union(guess["missing"])
        # A syndic is silent if nothing behind it matches. If everything does, it must be down.
        if target != "*":
            expected -= self.syndics()
        return expected


def _guess(opts: dict[str, Any], target: str | list[str], tgt_type: str) -> dict[str, list[str]]:
    """Match a target as the master does when it publishes."""
    if tgt_type == "range":
        return {"minions": [], "missing": []}
    if tgt_type == "compound":
        # Salt reads a compound target only with this on, even one that needs no cached data.
        opts = {**opts, "minion_data_cache": True}
    guess: dict[str, list[str]] = salt.utils.minions.CkMinions(opts).check_minions(target, tgt_type)
    return guess


def _by_id_alone(compound: str) -> str:
    """Widen a compound target, by taking each term that needs a minion's data in its favour."""
    words = []
    # Whether "not" applies: to the whole, to each open bracket, and last to the next term.
    negated = [False, False]
    for word in compound.split():
        if word == "not":
            negated[-1] = not negated[-1]
        elif word == "(":
            negated.append(negated[-1])
        elif word not in ("and", "or"):
            if word == ")" and len(negated) > 2:
                negated.pop()
            elif salt.utils.minions.parse_target(word)["engine"] not in (None, "L", "E"):
                word = "E@^$" if negated[-1] else "*"
            negated[-1] = negated[-2]
        words.append(word)
    return " ".join(words)

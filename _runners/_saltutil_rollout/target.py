"""Which minions the master expects for a target, and the job that pings them."""

from __future__ import annotations

import os
from typing import Any

import salt.utils.minions

from .arguments import Call, expand_nodegroups

_TARGETS_BY_DATA = ("grain", "grain_pcre", "ipcidr", "pillar", "pillar_pcre")


class Target:
    """A job that changes nothing, and that the minions of the target answer."""

    def __init__(self, opts: dict[str, Any], target: str | list[str], tgt_type: str) -> None:
        # Not by a target that matches everything: after 3008.6 that names the resources too.
        self.keys: set[str] = set(salt.utils.minions.CkMinions(opts)._pki_minions())
        # Those that have ever returned a job here, and still have a key.
        self.syndics = {key for key in self.keys if os.path.exists(f"{opts['syndic_dir']}/{key}")}
        if tgt_type == "nodegroup":
            target = f"N@{target}"
            tgt_type = "compound"
        if tgt_type == "compound":
            target = expand_nodegroups(str(target), opts["nodegroups"])

        # Not test.ping, which 3008 also sends to a minion's resources. They run no sync.
        call = Call("saltutil.find_job", ["0"])
        # Without that cache, Salt takes such a target for every minion, or for none. So ask each
        # minion that its id does not rule out whether it matches.
        needs_data = tgt_type in ("compound", *_TARGETS_BY_DATA)
        self.is_question = needs_data and not opts["minion_data_cache"]
        if self.is_question:
            call = Call(f"match.{tgt_type}", kwargs={"tgt": target})
            target = _by_id_alone(str(target)) if tgt_type == "compound" else "*"
            tgt_type = "compound"

        # The master only guesses. The minions decide whether they match.
        guess = _guess(opts, target, tgt_type)
        # A resource has no key. A name that was asked for and has none may be behind a syndic.
        self.expected = self.keys.intersection(guess["minions"]).union(guess["missing"])
        # A syndic is silent if nothing behind it matches. If everything does, it must be down.
        if target != "*":
            self.expected -= self.syndics
        if self.is_question and not opts["order_masters"]:
            target = sorted(self.expected)
            tgt_type = "list"
        self.ping = (target, tgt_type, call)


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

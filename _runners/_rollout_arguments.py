"""Turn the arguments of a rollout into checked settings, before anything has happened."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import salt.utils.args
import yaml  # type: ignore[import-untyped, unused-ignore]
from salt.exceptions import SaltInvocationError

from ._rollout_expect import conditions

_TARGET_TYPES = (
    "compound",
    "glob",
    "grain",
    "grain_pcre",
    "ipcidr",
    "list",
    "nodegroup",
    "pcre",
    "pillar",
    "pillar_exact",
    "pillar_pcre",
    "range",
)
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Batch(NamedTuple):
    number: float
    is_percentage: bool = False

    def places(self, minions: int) -> int:
        return max(int(self.number * minions / 100 if self.is_percentage else self.number), 1)


class Settings(NamedTuple):
    target: str | list[str]
    tgt_type: str = "compound"
    saltenv: str | None = None
    batch: Batch = Batch(50)
    timeout: float = 120
    max_failures: int | None = None
    commit: str | None = None
    expect: list[str] | None = None
    test: bool = False


def parse(
    args: Sequence[object], kwargs: Mapping[str, object], typed: Sequence[object] = ()
) -> Settings:
    """Return the settings, or raise SaltInvocationError. *typed* is the raw command line."""
    given = {name: value for name, value in kwargs.items() if not name.startswith("__")}
    if unknown := sorted(given.keys() - Settings._fields):
        raise SaltInvocationError(
            f"unknown argument {', '.join(unknown)}; the arguments are "
            + ", ".join(Settings._fields)
        )
    if len(args) + ("target" in given) > 1:
        raise SaltInvocationError(
            "give one target, in quotes so that the shell leaves it alone, and name every other "
            "argument, as in: saltutil.rollout 'web*' batch=10"
        )
    if args:
        given["target"] = args[0]
    given.update(_as_typed(given, typed))
    # None means "not given", so that a template can pass on a value that it may not have.
    given = {name: value for name, value in given.items() if value is not None}
    tgt_type = _text(given.get("tgt_type", "compound"))
    if tgt_type not in _TARGET_TYPES:
        raise SaltInvocationError(f"tgt_type must be one of {', '.join(_TARGET_TYPES)}")
    return Settings(
        target=_target(given.get("target", ""), tgt_type),
        tgt_type=tgt_type,
        saltenv=",".join(_names("saltenv", given["saltenv"])) if "saltenv" in given else None,
        batch=_batch(given.get("batch", 50)),
        timeout=_timeout(given.get("timeout", 120)),
        max_failures=_max_failures(given["max_failures"]) if "max_failures" in given else None,
        commit=_commit(given["commit"]) if "commit" in given else None,
        expect=conditions(given["expect"]) if "expect" in given else None,
        test=_test(given.get("test", False)),
    )


def _as_typed(given: Mapping[str, object], typed: Sequence[object]) -> dict[str, object]:
    """Recover the names that YAML took for numbers: it reads the commit 0123456 as 123456."""
    texts = {}
    for word in typed:
        if isinstance(word, str):
            name, text = salt.utils.args.parse_kwarg(word)
            texts[name or "target"] = text if name else word
    return {
        name: yaml.load(texts[name], yaml.BaseLoader)  # This loader leaves every scalar as text.
        for name in ("target", "saltenv", "commit")
        if name in texts and isinstance(given.get(name), (int, float, list))
    }


def _text(value: object) -> str:
    return str(value).strip().strip("'\"")


def _is_name(value: object) -> bool:
    # A float or a boolean no longer shows how it was written, but a whole number does.
    return type(value) is int or (isinstance(value, str) and bool(value.strip()))


def _names(argument: str, value: object) -> list[str]:
    names = value.split(",") if isinstance(value, str) else value
    listed = names if isinstance(names, (list, tuple)) else [names]
    listed = [name for name in listed if name != ""]
    if not listed or not all(map(_is_name, listed)):
        raise SaltInvocationError(f"{argument} must be a name or a list of names, as text")
    return [str(name).strip() for name in listed]


def _target(value: object, tgt_type: str) -> str | list[str]:
    if value == "":
        raise SaltInvocationError("a target is required, as in: saltutil.rollout '*'")
    if tgt_type == "list":
        return _names("target", value)
    if not _is_name(value):
        raise SaltInvocationError("target must be text; for a list of minions, add tgt_type=list")
    return str(value)


def _batch(value: object) -> Batch:
    text = _text(value)
    if re.fullmatch(r"[0-9]{1,9}", text) and int(text):
        return Batch(int(text))
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?%", text) and 0 < float(text[:-1]) <= 100:
        return Batch(float(text[:-1]), is_percentage=True)
    raise SaltInvocationError("batch must be a whole number above 0, or a percentage such as 10%")


def _timeout(value: object) -> float:
    try:
        seconds = float(_text(value))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise SaltInvocationError("timeout must be a number of seconds, or 0 for no limit")
    return seconds


def _max_failures(value: object) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]*", _text(value)):
        raise SaltInvocationError(
            "max_failures must be a whole number above 0; leave it out to go on to the end"
        )
    return int(_text(value))


def _commit(value: object) -> str:
    text = _text(value).lower()
    if not re.fullmatch(r"[0-9a-f]{7,64}", text):
        raise SaltInvocationError("commit must be a git commit hash, of at least 7 characters")
    return text


def _test(value: object) -> bool:
    if _text(value).lower() not in _FLAGS:
        raise SaltInvocationError("test must be true, false, yes, no, 1 or 0")
    return _FLAGS[_text(value).lower()]

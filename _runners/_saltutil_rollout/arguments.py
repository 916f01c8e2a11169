"""Turn the arguments of a rollout into checked settings, before anything has happened."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import salt.utils.args
import salt.utils.minions
import yaml  # type: ignore[import-untyped, unused-ignore]
from salt.exceptions import SaltInvocationError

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
# The functions that render and run states from the file server.
_TAKE_A_SALTENV = (
    "state.apply",
    "state.high",
    "state.highstate",
    "state.single",
    "state.sls",
    "state.sls_id",
    "state.template",
    "state.template_str",
    "state.test",
    "state.top",
)
_THEN_FORM = (
    "a function, or a list of them with arguments as for module.run, such as "
    "[{state.apply: [app, {queue: True}]}, mine.update]"
)


class Share(NamedTuple):
    """A number of minions, or a percentage of them."""

    number: float
    is_percentage: bool = False

    def of(self, minions: int) -> int:
        if self.is_percentage:
            return int(self.number * minions / 100)
        return int(self.number)


class Call(NamedTuple):
    """A function to run on a minion."""

    function: str
    args: Sequence[object] = ()
    kwargs: Mapping[str, object] = {}


class RolloutSettings(NamedTuple):
    target: str | list[str]
    tgt_type: str = "compound"
    saltenv: str | None = None
    batch: Share = Share(50)
    timeout: float = 120
    max_failures: int | None = None
    max_down: Share = Share(0)
    commit: Sequence[str] = ()
    expect: Sequence[str] = ()
    then: Sequence[Call] = ()
    then_timeout: float = 0
    test: bool = False


def parse(
    args: Sequence[object],
    kwargs: Mapping[str, object],
    typed: Sequence[object] = (),
    nodegroups: Mapping[str, object] | None = None,
) -> RolloutSettings:
    """Return the settings, or raise SaltInvocationError. *typed* is the raw command line."""
    given = {name: value for name, value in kwargs.items() if not name.startswith("__")}
    if unknown := sorted(given.keys() - RolloutSettings._fields):
        known = ", ".join(RolloutSettings._fields)
        raise SaltInvocationError(
            f"unknown argument {', '.join(unknown)}; the arguments are {known}"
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

    # Each function reads one argument, or raises ValueError. The text says what would have done.
    seconds = _seconds, "a number of seconds, or 0 for no limit"
    readers: dict[str, tuple[Callable[[object], Any], str]] = {
        "tgt_type": (_tgt_type, f"one of {', '.join(_TARGET_TYPES)}"),
        "saltenv": (lambda value: ",".join(names_in("saltenv", value)), "a name"),
        "batch": (_batch, "a whole number above 0, or a percentage such as 10%"),
        "timeout": seconds,
        "max_failures": (_count, "a whole number above 0; leave it out to go on to the end"),
        "max_down": (_share, "a whole number, or a percentage such as 5%"),
        "commit": (_commits, "a git commit hash, of at least 7 characters, or a list of them"),
        "expect": (
            lambda value: _expect(value, nodegroups or {}),
            "a condition, or a list of conditions, as text",
        ),
        "then": (_then, _THEN_FORM),
        "then_timeout": seconds,
        "test": (lambda value: flag("test", value), "true or false"),
    }
    target = given.pop("target", "")
    checked = {}
    for name, value in given.items():
        read, form = readers[name]
        try:
            checked[name] = read(value)
        except ValueError:
            raise SaltInvocationError(f"{name} must be {form}") from None
    settings = RolloutSettings(_target(target, checked.get("tgt_type")), **checked)
    return settings._replace(then=[_in_saltenv(call, settings.saltenv) for call in settings.then])


def expand_nodegroups(compound: str, nodegroups: Mapping[str, object]) -> str:
    """Spell out each ``N@`` of a compound match. Only the master knows its nodegroups."""
    words = []
    for word in compound.split():
        if not word.startswith("N@"):
            words.append(word)
            continue
        members = salt.utils.minions.nodegroup_comp(word[2:], nodegroups, first_call=False)
        if not members:
            raise SaltInvocationError(f"the master has no nodegroup '{word[2:]}'")
        words += members
    return " ".join(words)


def _as_typed(given: Mapping[str, object], typed: Sequence[object]) -> dict[str, object]:
    """Recover the names that YAML took for numbers: it reads the commit 0123456 as 123456."""
    texts = {}
    for word in typed:
        if isinstance(word, str):
            name, text = salt.utils.args.parse_kwarg(word)
            if name:
                texts[name] = text
            else:
                texts["target"] = word
    return {
        name: yaml.load(texts[name], yaml.BaseLoader)  # This loader leaves every scalar as text.
        for name in ("target", "saltenv", "commit")
        if name in texts and isinstance(given.get(name), (int, float, list))
    }


def _text(value: object) -> str:
    return str(value).strip().strip("'\"")


def _listed(value: object) -> list[object]:
    if isinstance(value, (list, tuple)):
        return list(value)
    return [value]


def _is_name(value: object) -> bool:
    # A float or a boolean no longer shows how it was written, but a whole number does.
    return type(value) is int or (isinstance(value, str) and bool(value.strip()))


def names_in(argument: str, value: object, at_least: int = 1) -> list[str]:
    if isinstance(value, str):
        value = value.split(",")
    names = [name for name in _listed(value) if name != ""]
    if len(names) < at_least or not all(map(_is_name, names)):
        raise SaltInvocationError(f"{argument} must be a name or a list of names, as text")
    return [str(name).strip() for name in names]


def _tgt_type(value: object) -> str:
    if _text(value) not in _TARGET_TYPES:
        raise ValueError
    return _text(value)


def _target(value: object, tgt_type: str | None) -> str | list[str]:
    if value == "":
        raise SaltInvocationError("a target is required, as in: saltutil.rollout '*'")
    if tgt_type == "list":
        return names_in("target", value)
    if not _is_name(value):
        raise SaltInvocationError("target must be text; for a list of minions, add tgt_type=list")
    return str(value)


def _share(value: object) -> Share:
    text = _text(value)
    share = Share(float(text[:-1]), is_percentage=True) if text.endswith("%") else Share(int(text))
    if not 0 <= share.number <= (100 if share.is_percentage else math.inf):
        raise ValueError
    return share


def _batch(value: object) -> Share:
    if not _share(value).number:
        raise ValueError
    return _share(value)


def _seconds(value: object) -> float:
    if not 0 <= float(_text(value)) < math.inf:
        raise ValueError
    return float(_text(value))


def _count(value: object) -> int:
    if int(_text(value)) < 1:
        raise ValueError
    return int(_text(value))


def _commits(value: object) -> list[str]:
    if isinstance(value, str):
        value = value.split(",")
    commits = [_text(each).lower() for each in _listed(value)]
    if not commits or not all(re.fullmatch(r"[0-9a-f]{7,64}", each) for each in commits):
        raise ValueError
    return commits


def _expect(value: object, nodegroups: Mapping[str, object]) -> list[str]:
    given = _listed(value)
    texts = [each.strip() for each in given if isinstance(each, str) and each.strip()]
    if not texts or len(texts) != len(given):
        raise ValueError
    conditions = []
    for text in texts:
        condition = expand_nodegroups(text, nodegroups)
        if "@" in text and "@" not in condition:
            # The nodegroup has only globs, and a minion takes those for a mistyped module name.
            condition = f"E@.* and ( {condition} )"
        conditions.append(condition)
    return conditions


def _then(value: object) -> list[Call]:
    calls = []
    for item in _listed(value):
        functions = item if isinstance(item, Mapping) and item else {str(item): None}
        calls += [_call(function, arguments) for function, arguments in functions.items()]
    if not calls:
        raise ValueError
    return calls


def _in_saltenv(call: Call, saltenv: str | None) -> Call:
    """Give a state run the rollout's environment, unless it names its own.

    Otherwise it would run the states of base, and its own sync would put base's modules back.
    """
    if not saltenv or call.function not in _TAKE_A_SALTENV or "saltenv" in call.kwargs:
        return call
    if "," in saltenv:
        raise SaltInvocationError(
            f"then: {call.function} can take only one saltenv, and the rollout has {saltenv}. Give "
            "it its own, as in [{state.apply: [{saltenv: base}]}], or null to follow the top file"
        )
    if call.function == "state.high" and saltenv != "base":
        raise SaltInvocationError(
            "then: state.high reads each state's saltenv from its data, so it cannot take "
            f"{saltenv}. Name that there, and give state.high 'saltenv: null'"
        )
    return call._replace(kwargs={**call.kwargs, "saltenv": saltenv})


def _call(name: object, arguments: object) -> Call:
    """Read one function of ``then``. No error quotes an argument, which may be a pillar value."""
    function = _text(name)
    if not re.fullmatch(r"[\w-]+\.\w+", function):
        raise ValueError
    if arguments is None:
        return Call(function)
    if not isinstance(arguments, (list, tuple)):
        raise SaltInvocationError(f"then: the arguments of {function} are not a list")
    args = []
    kwargs: dict[str, object] = {}
    for argument in arguments:
        if isinstance(argument, Mapping):
            kwargs.update({str(key): value for key, value in argument.items()})
        elif isinstance(argument, str) and salt.utils.args.parse_kwarg(argument)[0]:
            # module.run would pass it as text, but a minion splits it. Neither may be meant.
            raise SaltInvocationError(
                f"then: an argument of {function} has the form name=value. Write a keyword as "
                "{name: value}, and give text of that form under its own keyword"
            )
        else:
            args.append(argument)
    return Call(function, args, kwargs)


def flag(name: str, value: object) -> bool:
    if _text(value).lower() not in _FLAGS:
        raise SaltInvocationError(f"{name} must be true, false, yes, no, 1 or 0")
    return _FLAGS[_text(value).lower()]


def master_option(opts: Mapping[str, Any], key: str) -> object:
    """Look ``saltutil.<key>`` up, flat or nested."""
    flat = opts.get(f"saltutil.{key}")
    return (opts.get("saltutil") or {}).get(key) if flat is None else flat

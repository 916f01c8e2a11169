"""The arguments of a rollout, as people type them."""

import shlex

import pytest
import salt.utils.args
from salt.exceptions import SaltInvocationError

from _runners._saltutil_rollout.arguments import Call, Share, parse

NODEGROUPS = {"web": "G@role:web or N@edge", "edge": ["edge1", "edge2"], "db": "db*"}


def typed(line):
    words = shlex.split(line)
    return parse(*salt.utils.args.parse_input(words, condition=False), words, NODEGROUPS)


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("'G@os:Debian and web*'", "target", "G@os:Debian and web*"),
        ("target='*'", "target", "*"),
        ("007", "target", "007"),
        ("a,b tgt_type=list", "target", ["a", "b"]),
        ("'[a, 7]' tgt_type=list", "target", ["a", "7"]),
        ("'[007, 1.10, no]' tgt_type=list", "target", ["007", "1.10", "no"]),
        ("a batch=10%", "batch", Share(10, is_percentage=True)),
        ("a batch='\"3\"'", "batch", Share(3)),
        ("a test=true", "test", True),
        ("a test=No", "test", False),
        ("a timeout=0.5", "timeout", 0.5),
        ("a saltenv=1.10", "saltenv", "1.10"),
        ("a saltenv=[base,dev]", "saltenv", "base,dev"),
        ("a commit=0012345", "commit", ["0012345"]),
        ("a commit=0b10101", "commit", ["0b10101"]),
        (f"a commit={'1' * 40}", "commit", ["1" * 40]),
        ("a commit=ABCDEF0", "commit", ["abcdef0"]),
        ("a commit=0012345,abcdef0", "commit", ["0012345", "abcdef0"]),
        ("a 'commit=[0012345, 1e10000]'", "commit", ["0012345", "1e10000"]),
        ("a expect=N@web", "expect", ["( G@role:web or L@edge1,edge2 )"]),
        ("a expect=N@db", "expect", ["E@.* and ( ( db* ) )"]),
        ("a then=state.apply", "then", [Call("state.apply")]),
        (
            "a 'then=[{state.apply: [app, {queue: True}]}, mine.update]'",
            "then",
            [Call("state.apply", ["app"], {"queue": True}), Call("mine.update")],
        ),
        ("a max_failures=None", "max_failures", None),
        ("a expect=modules.fresh", "expect", ["modules.fresh"]),
        ("a 'expect=not ( G@a:b or I|@c|d )'", "expect", ["not ( G@a:b or I|@c|d )"]),
    ],
)
def test_accepted(line, name, value):
    assert getattr(typed(line), name) == value


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "a target is required"),
        ("a b", "give one target"),
        ("[a,b]", "tgt_type=list"),
        ("a bacth=1", "unknown argument bacth"),
        ("a tgt_type=regex", "tgt_type must"),
        *((f"a batch={bad}", "batch must") for bad in ("", 0, -1, 1.5, "0%", "101%", "True")),
        *((f"a timeout={bad}", "timeout must") for bad in (-1, "soon", "nan", "True")),
        *((f"a max_down={bad}", "max_down must") for bad in (-1, 1.5, "101%", "True")),
        *((f"a max_failures={bad}", "max_failures must") for bad in (0, "10%", "True")),
        *((f"a commit={bad}", "commit must") for bad in ("", "main", "abc")),
        ("a saltenv=", "saltenv must"),
        ("a saltenv=dev then=state.high", "state.high reads each state's saltenv from its data"),
        ("a test=maybe", "test must"),
        *((f"a 'expect={bad}'", "expect must") for bad in ("", "[]", 1)),
        ("a expect=N@nobody", "no nodegroup 'nobody'"),
        *(
            (f"a 'then={bad}'", "then must")
            for bad in ("", "[]", "{}", 1, "apply", "a.b c", "[[a.b]]")
        ),
        ("a 'then={state.apply: app}'", "are not a list"),
        ("a 'then={state.apply: [test=True]}'", "has the form name=value"),
        ("a then_timeout=-1", "then_timeout must"),
    ],
)
def test_refused(line, complaint):
    with pytest.raises(SaltInvocationError, match=complaint):
        typed(line)


def test_a_state_run_takes_the_rollouts_saltenv_unless_it_names_its_own():
    own = [{"state.apply": [{"saltenv": name}]} for name in ("qa", None)]
    settings = parse(["*"], {"saltenv": "dev", "then": ["state.highstate", *own, "test.ping"]})
    expected = [{"saltenv": "dev"}, {"saltenv": "qa"}, {"saltenv": None}, {}]
    assert [call.kwargs for call in settings.then] == expected
    assert parse(["*"], {"saltenv": "base,dev", "then": own}).then == settings.then[1:3]

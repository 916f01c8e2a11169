"""Which environments the top file chooses for a sync, and whether new data could change that.

Salt takes a top file that fails to download or render for none at all, and a sync would then delete
the modules of the environments that it names. So here such a failure is noticed.
"""

from __future__ import annotations

import contextlib
import inspect
import logging
import pathlib
import re
import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import salt.config
import salt.fileclient
import salt.state
import salt.utils
import salt.utils.url
from salt.exceptions import CommandExecutionError, SaltException, SaltRenderError

from .._saltutil_child import announce
from .._saltutil_data import Opts, Pillar
from .._saltutil_errors import source_name
from .._saltutil_job import Choice
from .._saltutil_overlay import Overlay, copy_opts
from .server import SERVER_ERROR, confirms_absence, download_error

log = logging.getLogger(__name__)

BROKEN_PILLAR = "the pillar had errors when the top file chose the environments"

# It marks a thread, because the code that looks for it may be another tree's copy of this file.
_REREADING = "saltutil_wait_rereads_the_top_file"
# Signs in a top file's text of what its choice depends on. A false sign costs only a compile.
_SAME_FOR_ALL = re.compile(r"\{\{\s*saltenv\s*\}\}")
_MAY_READ_PILLAR = re.compile(
    r"""
      \{[{%] | \A\#! | \binclude\b                             # A template can read anything.
    | \b[IJN]\W?@                                              # So can a nodegroup.
    | \bmatch\W+(?!\W|compound|glob|grain|ipcidr|list|pcre)    # And so can a custom matcher.
    """,
    re.VERBOSE,
)
_MAY_READ_GRAINS = re.compile(r"\b[GPS]\W?@|\bmatch\W+(grain|ipcidr)")


class Top(NamedTuple):
    """The environments that the top file chooses for a sync."""

    environments: list[str]
    fault: str | None = None  # If there is one, the environments may be too few.
    depends_on: frozenset[str] = frozenset()  # Of "grains" and "pillar", those that it may read.


def read_top(opts: Opts, pillar: Pillar, client: salt.fileclient.Client) -> Top:
    """Read the top file by *pillar* and by the grains in *opts*."""
    faults: list[str] = []
    depends_on: set[str] = set()
    # Salt puts the master's choice of renderer into the options that it is given.
    own = copy_opts(opts)
    checked = _noting_inputs(own, _checked(client, faults), depends_on)
    arguments: dict[str, object] = {"initial_pillar": pillar}
    # Before 3006.5 it makes a client of its own, and ours has to take that one's place.
    if "file_client" in inspect.signature(salt.state.HighState).parameters:
        arguments["file_client"] = checked
    with (
        salt.state.HighState(own, **arguments) as highstate,
        _using(highstate, checked),
    ):
        matches = _top_matches(highstate, faults, always=False)
    return Top(list(matches) or ["base"], "; ".join(faults) or None, frozenset(depends_on))


def chosen_environments(opts: Opts) -> list[str] | None:
    """Return what the top file chooses, or None if the pillar is too broken to go by."""
    # With an empty pillar, Salt would compile another. A daemon's always has this key.
    pillar = opts.get("pillar") or {"schedule": {}}
    if pillar.get("_errors"):
        return None
    announce(f"the top file from {source_name(opts)}, which is slow or down")
    try:
        with salt.fileclient.get_file_client(opts) as client, _rereading():
            top = read_top(opts, pillar, client)
    except SaltException as exc:
        raise CommandExecutionError(f"{source_name(opts)}: {exc}") from exc
    if top.fault:
        raise CommandExecutionError(top.fault)
    return top.environments


def inputs_of(top_file: str) -> set[str]:
    """Tell from a top file's text whether its choice may depend on the grains, or on the pillar."""
    text = _SAME_FOR_ALL.sub("", top_file)
    if _MAY_READ_PILLAR.search(text):
        return {"grains", "pillar"}
    if _MAY_READ_GRAINS.search(text):
        return {"grains"}
    return set()


def recheck_top_file(choice: Choice) -> str | None:
    """Read a running highstate's top file again. Say why its environments may be too few."""
    highstate = choice.highstate
    if highstate.opts["pillar"].get("_errors"):
        return BROKEN_PILLAR
    faults: list[str] = []
    try:
        with _using(highstate, _checked(highstate.client, faults)), _rereading():
            matches = _top_matches(highstate, faults, always=True)
    except SaltException as exc:
        return f"a second read of the top file raised {type(exc).__name__}"
    for saltenv in highstate.matches_whitelist(matches, choice.whitelist):
        if saltenv not in choice.environments:
            faults.append(f"the top file also names '{saltenv}'")
    return "; ".join(faults) or None


@contextlib.contextmanager
def _using(highstate: salt.state.HighState, client: Overlay) -> Iterator[None]:
    own = highstate.client
    highstate.client = client
    try:
        yield
    finally:
        highstate.client = own


@contextlib.contextmanager
def _rereading() -> Iterator[None]:
    """Mark a second read of the top file. A sync that its Jinja calls has run already."""
    marks = vars(threading.current_thread())
    marks[_REREADING] = True
    try:
        yield
    finally:
        del marks[_REREADING]


def is_rereading() -> bool:
    return hasattr(threading.current_thread(), _REREADING)


def _top_matches(
    highstate: salt.state.HighState, faults: list[str], always: bool
) -> Mapping[str, object]:
    """Match the top file. A highstate *always* asks master_tops; a sync only if it has a top."""

    def get_tops(*args: object, **kwargs: object) -> object:
        try:
            return highstate.get_tops(*args, **kwargs)
        except SaltRenderError:
            # The error's own text is left out, because it may quote pillar. Salt logs it.
            faults.append("the top file failed to render; see the minion log")
            raise

    try:
        top = type(highstate).get_top(Overlay(highstate, get_tops=get_tops))
        if not top and not always:
            return {}
        matches: Mapping[str, object] = highstate.top_matches(top)
        return matches
    except (AttributeError, LookupError, TypeError, ValueError):
        # Salt does not check the top file's shape before it relies on it.
        log.exception("The top file is malformed")
        faults.append("the top file is malformed: each target needs a list of SLS names")
    return {}


def _checked(client: salt.fileclient.Client, faults: list[str]) -> Overlay:
    """Stand in for *client*, and add to *faults* each failure that it passes off as no file."""

    def cache_file(url: str, saltenv: str = "base", *args: object, **kwargs: object) -> object:
        cached = client.cache_file(url, saltenv, *args, **kwargs)
        if not cached and url.startswith("salt://"):
            path = salt.utils.url.parse(url)[0]
            if not confirms_absence(client, path, saltenv):
                faults.append(download_error(path, saltenv))
        return cached

    def envs() -> object:
        answer = client.envs()
        if not isinstance(answer, list):
            faults.append(SERVER_ERROR)
        return answer

    return Overlay(client, cache_file=cache_file, envs=envs)


def _noting_inputs(opts: Opts, client: Overlay, depends_on: set[str]) -> Overlay:
    """Stand in for *client*, and add to *depends_on* what the top files that it fetches read."""

    def cache_file(*args: object, **kwargs: object) -> object:
        cached = client.cache_file(*args, **kwargs)
        if cached:
            depends_on.update(inputs_of(pathlib.Path(cached).read_text(errors="replace")))
        # Another template language has other signs.
        if cached and opts["renderer"] != salt.config.DEFAULT_MINION_OPTS["renderer"]:
            depends_on.update(["grains", "pillar"])
        return cached

    def master_tops() -> object:
        tops = client.master_tops()
        if tops:  # The master has been sent the grains, and may have gone by them.
            depends_on.add("grains")
        return tops

    return Overlay(client, cache_file=cache_file, master_tops=master_tops)

"""Read the top file so that a failure shows.

It chooses the environments of a sync. Salt takes one that fails to download or render for none
at all, and the sync would then delete the modules of the environments that it names.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

import salt.fileclient
import salt.state
import salt.utils.url
from salt.exceptions import SaltException, SaltRenderError

from ._saltutil_salt_channel import confirms_absence
from ._saltutil_salt_overlay import Overlay
from ._saltutil_salt_stack import Choice

BROKEN_PILLAR = "the pillar had errors when the top file chose the environments"
SERVER_ERROR = "the file server reported an error; see its log"
# The error's own text is left out, because it may quote pillar. Salt logs it.
_RENDER_ERROR = "the top file failed to render; see the minion log"

_rechecking: set[int] = set()


def download_error(path: str, saltenv: str) -> str:
    return f"{path} in saltenv '{saltenv}' failed to download intact"


def checked_highstate(
    client: salt.fileclient.Client, on_error: Callable[[str], None], *args: object, **kwargs: object
) -> salt.state.HighState:
    """Build a HighState that reads top files through *client*, and reports what goes wrong."""

    class HighState(salt.state.HighState):  # type: ignore[misc]
        def get_tops(self, *args: object, **kwargs: object) -> object:
            try:
                return super().get_tops(*args, **kwargs)
            except SaltRenderError:
                on_error(_RENDER_ERROR)
                raise

    return HighState(*args, file_client=_checked(client, on_error), **kwargs)


def recheck_top_file(choice: Choice) -> str | None:
    """Read a running highstate's top file again. Say why its environments may be too few."""
    highstate, environments, whitelist = choice
    if highstate.opts["pillar"].get("_errors"):
        return BROKEN_PILLAR
    errors: list[str] = []
    client = highstate.client
    highstate.client = _checked(client, errors.append)
    _rechecking.add(threading.get_ident())
    try:
        matches = highstate.top_matches(highstate.merge_tops(highstate.get_tops()))
    except SaltException as exc:
        return f"a second read of the top file raised {type(exc).__name__}"
    finally:
        _rechecking.discard(threading.get_ident())
        highstate.client = client
    matches = highstate.matches_whitelist(matches, whitelist)
    errors += [f"the top file also names '{env}'" for env in matches if env not in environments]
    return "; ".join(errors) or None


def in_recheck() -> bool:
    """Tell whether the caller is Jinja in a top file that ``recheck_top_file`` is reading."""
    return threading.get_ident() in _rechecking


def _checked(client: salt.fileclient.Client, on_error: Callable[[str], None]) -> Overlay:
    def cache_file(url: str, saltenv: str = "base", *args: object, **kwargs: object) -> object:
        cached = client.cache_file(url, saltenv, *args, **kwargs)
        if not cached and url.startswith("salt://"):
            path = salt.utils.url.parse(url)[0]
            if not confirms_absence(client, path, saltenv):
                on_error(download_error(path, saltenv))
        return cached

    def envs() -> object:
        answer = client.envs()
        if not isinstance(answer, list):
            on_error(SERVER_ERROR)
        return answer

    return Overlay(client, cache_file=cache_file, envs=envs)

"""Read the top file so that a failure shows.

It chooses the environments of a sync. Salt takes one that fails to download or render for none
at all, and the sync would then delete the modules of the environments that it names.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import salt.state
import salt.utils.url
from salt.exceptions import SaltException, SaltRenderError

from ._saltutil_salt import Overlay
from ._saltutil_source import SERVER_ERROR, download_error

BROKEN_PILLAR = "the pillar had errors when the top file chose the environments"
# Without the error's own text, which may quote pillar. Salt logs it.
_RENDER_ERROR = "the top file failed to render; see the minion log"


class Choice(NamedTuple):
    """The environments that a running highstate has chosen."""

    highstate: Any
    environments: Collection[str]
    whitelist: Any


def checked_highstate(
    client: Any, on_error: Callable[[str], None], *args: Any, **kwargs: Any
) -> Any:
    """Build a HighState that reads top files through *client*, and reports what goes wrong."""

    class HighState(salt.state.HighState):  # type: ignore[misc]
        def get_tops(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return super().get_tops(*args, **kwargs)
            except SaltRenderError:
                on_error(_RENDER_ERROR)
                raise

    return HighState(*args, file_client=_checked(client, on_error), **kwargs)


def second_opinion(choice: Choice) -> str | None:
    """Say why the chosen environments may be too few, if they may."""
    highstate, environments, whitelist = choice
    if highstate.opts["pillar"].get("_errors"):
        return BROKEN_PILLAR
    errors: list[str] = []
    client = highstate.client
    highstate.client = _checked(client, errors.append)
    try:
        matches = highstate.top_matches(highstate.merge_tops(highstate.get_tops()))
    except SaltException as exc:
        return f"a second read of the top file raised {type(exc).__name__}"
    finally:
        highstate.client = client
    matches = highstate.matches_whitelist(matches, whitelist)
    errors += [f"the top file also names '{env}'" for env in matches if env not in environments]
    return "; ".join(errors) or None


def _checked(client: Any, on_error: Callable[[str], None]) -> Any:
    def cache_file(url: str, saltenv: str = "base", *args: Any, **kwargs: Any) -> Any:
        cached = client.cache_file(url, saltenv, *args, **kwargs)
        if not cached and url.startswith("salt://"):
            path = salt.utils.url.parse(url)[0]
            found = client.channel.send({"cmd": "_file_find", "path": path, "saltenv": saltenv})
            if not isinstance(found, Mapping) or found.get("path"):
                on_error(download_error(path, saltenv))
        return cached

    def envs() -> Any:
        answer = client.envs()
        if not isinstance(answer, list):
            on_error(SERVER_ERROR)
        return answer

    return Overlay(client, cache_file=cache_file, envs=envs)

"""States that refresh pillar, grains or modules and wait until the change is live.

They join Salt's ``saltutil.sync_*`` states under the same name, and hide none of them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from salt.exceptions import SaltException

if TYPE_CHECKING:
    __opts__: dict[str, Any]
    __salt__: dict[str, Callable[..., Any]]

__virtualname__ = "saltutil"


def __virtual__() -> str:
    return __virtualname__


def refresh_pillar(
    name: str, timeout: float | None = None, clean_cache: bool = True, notify_master: bool = False
) -> dict[str, Any]:
    """
    Make the master's current pillar live, in the minion and in the rest of this run. The
    changes name the top-level pillar keys that changed.

    .. code-block:: yaml

        reload pillar:
          saltutil.refresh_pillar:
            - timeout: 60
    """
    return _refresh(
        name,
        "pillar",
        ("pillar",),
        timeout=timeout,
        clean_cache=clean_cache,
        notify_master=notify_master,
    )


def refresh_grains(
    name: str,
    timeout: float | None = None,
    refresh_pillar: bool = True,
    clean_pillar_cache: bool = False,
    notify_master: bool = False,
) -> dict[str, Any]:
    """
    Make the current grains live, and the pillar that is compiled from them, in the minion and
    in the rest of this run. The changes name the top-level keys that changed.

    .. code-block:: yaml

        reload grains:
          saltutil.refresh_grains:
            - onchanges:
              - file: /etc/salt/grains
    """
    return _refresh(
        name,
        "grains",
        ("grains", "pillar"),
        timeout=timeout,
        refresh_pillar=refresh_pillar,
        clean_pillar_cache=clean_pillar_cache,
        notify_master=notify_master,
    )


def refresh_modules(
    name: str, timeout: float | None = None, notify_master: bool = False
) -> dict[str, Any]:
    """
    Reload the modules, in the minion and in the rest of this run. Reports no changes.

    .. code-block:: yaml

        reload modules:
          saltutil.refresh_modules: []
    """
    return _refresh(name, "modules", (), timeout=timeout, notify_master=notify_master)


def _refresh(name: str, what: str, reported: tuple[str, ...], **kwargs: Any) -> dict[str, Any]:
    def result(success: bool | None, comment: str, **changes: list[str]) -> dict[str, Any]:
        return {"name": name, "result": success, "changes": changes, "comment": comment}

    # The stock function would take wait=True too, and report success whatever happened.
    if "saltutil.hook_status" not in __salt__:
        return result(False, "This state needs saltutil-wait's _modules; run saltutil.sync_all")
    if __opts__["test"]:
        return result(None, f"The {what} would be refreshed")
    try:
        answer = __salt__[f"saltutil.refresh_{what}"](wait=True, details=bool(reported), **kwargs)
    except SaltException as exc:
        return result(False, f"Could not refresh the {what}: {exc}")
    changes = {kind: answer["changed"][kind] for kind in reported if answer["changed"][kind]}
    return result(True, f"Refreshed the {what}", **changes)

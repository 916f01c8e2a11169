"""Copy saltutil-wait to a stock minion, as a part of that minion's plan.

A stock sync will not do. It installs the rest of the push before that is judged, or with a
whitelist it deletes all other modules. So only our two main files are copied, and ``saltutil.py``
fetches its helpers by itself.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Mapping

from ._rollout_answer import Changes
from ._rollout_arguments import Call
from ._rollout_replies import Reply, mapping_under, name_under, names_under
from ._rollout_steps import Ended, FileServer, Steps

# The runner's copy of what _saltutil_core_own.py says. The modules may be of another release.
SALTUTIL = "_modules/saltutil.py"
STATES = "_states/saltutil_refresh.py"
_OWN_MODULES = re.compile(
    r"modules\.(saltutil|_saltutil_\w+)|states\.saltutil_refresh"
    r"|runners\.(saltutil_rollout|_rollout_\w+)"
)
# The options extension_modules, extmod_whitelist and extmod_blacklist, and nothing from pillar.
_SYNC_OPTIONS = Call(
    "config.option",
    ["ext*mod*"],
    {"wildcard": True, "omit_grains": True, "omit_pillar": True, "omit_master": True},
)

Ask = Callable[[Call], Steps[Reply]]


def is_own_module(name: str) -> bool:
    """Tell whether a synced name, such as ``modules.saltutil``, is a part of saltutil-wait."""
    return bool(_OWN_MODULES.fullmatch(name))


def sync_parameters(ask: Ask) -> Steps[list[str]]:
    """Name the arguments that the minion's ``sync_all`` takes, or none if it does not say."""
    reply = yield from ask(Call("sys.argspec", ["saltutil.sync_all"]))
    return names_under(mapping_under(reply.value, "saltutil.sync_all"), "args")


class Delivery:
    def __init__(self, served: FileServer, ask: Ask, changes: Changes) -> None:
        self._served = served
        self._ask = ask
        self._changes = changes

    def steps(self, its_saltenvs: Callable[[], Steps[list[str]]]) -> Steps[list[str]]:
        """Deliver, and name the arguments that the minion's ``sync_all`` takes afterwards."""
        saltenv = yield from self._find_saltenv(its_saltenvs)
        options = yield from self._run(_SYNC_OPTIONS)
        folder = name_under(options, "extension_modules")
        if not folder or not _may_sync(options, "modules", "saltutil"):
            raise Ended(
                "it lacks saltutil-wait, and its extmod_whitelist or extmod_blacklist keeps the "
                "module saltutil out"
            )

        def download(path: str, target: str) -> Call:
            arguments = {"saltenv": saltenv, "makedirs": True}
            return Call("cp.get_file", [f"salt://{path}", target], arguments)

        if self._served.has(saltenv, STATES) and _may_sync(options, "states", "saltutil_refresh"):
            yield from self._run(download(STATES, f"{folder}/{STATES.removeprefix('_')}"))
            self._changes.add_names("synced", ["states.saltutil_refresh"])
        # By this cached copy, saltutil.py knows which environment has its helpers.
        yield from self._run(Call("cp.cache_file", [f"salt://{SALTUTIL}"], {"saltenv": saltenv}))
        # It comes last, and by a rename: a download that breaks off would leave no saltutil at all.
        target = f"{folder}/{SALTUTIL.removeprefix('_')}"
        part = f"{target}.{self._served.rollout_id}.part"
        yield from self._run(download(SALTUTIL, part))
        moved = yield from self._ask(Call("file.move", [part, target]))

        # The move may fail because another rollout has come first, and its sync has deleted our
        # download. So only the minion's own answer counts.
        parameters = yield from sync_parameters(self._ask)
        if "wait" in parameters:
            self._changes.add_names("synced", ["modules.saltutil"])
            return parameters
        if not moved.ok:
            raise _undelivered("file.move", moved)
        raise Ended(f"it was given {SALTUTIL}, but its sync_all still does not take wait")

    def _find_saltenv(self, its_saltenvs: Callable[[], Steps[list[str]]]) -> Steps[str]:
        """Choose where to deliver from. Another team's branch comes only as the last resort."""
        if self._served.has("base", SALTUTIL):
            return "base"
        own = yield from its_saltenvs()
        for saltenv in (*own, *self._served.environments):
            if self._served.has(saltenv, SALTUTIL):
                return saltenv
        raise Ended(f"it lacks saltutil-wait, and the master serves no {SALTUTIL} to give it")

    def _run(self, call: Call) -> Steps[object]:
        reply = yield from self._ask(call)
        # Salt's cp functions fail by returning nothing.
        if not reply.ok or not reply.value:
            raise _undelivered(call.function, reply)
        return reply.value


def _undelivered(function: str, reply: Reply) -> Ended:
    return Ended(f"could not deliver saltutil-wait: {function} failed", jid=reply.jid)


def _may_sync(options: object, form: str, name: str) -> bool:
    """Tell whether the whitelist and the blacklist among a minion's *options* let a module in."""

    def names_it(rule: Mapping[str, object]) -> bool:
        names = rule.get(form)
        return isinstance(names, Container) and name in names

    whitelist = mapping_under(options, "extmod_whitelist")
    if form in whitelist and not names_it(whitelist):
        return False
    return not names_it(mapping_under(options, "extmod_blacklist"))

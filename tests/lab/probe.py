"""An execution module that shows what a job and its daemon really hold."""

import json
import os
import pathlib
import time

from salt.exceptions import CommandExecutionError


def pillar(key):
    return __pillar__.get(key)


def shown(key):
    """Print a value, which some releases mask."""
    return repr(__pillar__[key])


def schedule():
    """Show the pillar's jobs as the daemon's scheduler has them."""
    return json.loads(json.dumps(dict(__pillar__["schedule"]), default=str))


def grain(key):
    return __grains__.get(key)


def seen(key):
    """Read one key in every way that module code does."""
    return {
        "pillar": __pillar__.get(key),
        "opts": __opts__["pillar"].get(key),
        "raw": __salt__["pillar.raw"]().get(key),
        "grain": __salt__["grains.get"](key, None),
    }


def around(function, key, then=None):
    """Call a waiting function through ``__salt__``, and report what this job sees after it."""
    held = __salt__["test.echo"]
    __salt__[f"saltutil.{function}"](wait=True)
    return {**seen(key), "held": held("works"), "then": __salt__[then]() if then else None}


def daemon():
    """Describe the daemon that this job was forked from."""
    import salt.minion

    methods = ("handle_event", "module_refresh", "pillar_refresh", "pillar_schedule_refresh")
    files = [getattr(salt.minion.Minion, name).__code__.co_filename for name in methods]
    hook = getattr(salt.minion.Minion.handle_event, "saltutil_wait", None)
    inner = [method.__code__.co_filename for method in hook._stock.values()] if hook else []
    return {
        "wrapped": sum("_saltutil_" in os.path.basename(file) for file in files),
        "stacked": any("_saltutil_" in os.path.basename(file) for file in inner),
        "schedule": sorted(__opts__.get("schedule", {})),
    }


def paused(flag, function, **kwargs):
    """Create *flag*, call *function* once it is gone, and leave the outcome beside it."""
    flag = pathlib.Path(flag)
    flag.touch()
    while flag.exists():
        time.sleep(0.02)
    try:
        outcome = __salt__[function](**{k: v for k, v in kwargs.items() if k[0] != "_"})
    except CommandExecutionError as exc:
        outcome = exc
    flag.with_suffix(".result").write_text(str(outcome))

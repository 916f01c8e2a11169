"""An execution module that says which synced modules the minion really loads, by using them."""

import traceback

import salt.beacons
import salt.loader
import salt.state


def really(names):
    """Look each of *names*, such as ``states.app``, up where Salt's own callers do."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    minion = next(f.f_locals["minion_instance"] for f in frames if "minion_instance" in f.f_locals)
    with salt.state.HighState(dict(__opts__), initial_pillar=dict(__pillar__)) as highstate:
        state = highstate.state
        loaders = {
            "beacons": salt.beacons.Beacon(__opts__, minion.functions).beacons,
            "engines": salt.loader.engines(__opts__, minion.functions, [], minion.utils),
            "executors": minion.executors,
            "grains": salt.loader.grain_funcs(__opts__),
            "log_handlers": salt.loader.log_handlers(__opts__)._dict,
            "matchers": minion.matchers,
            "modules": minion.functions,
            "output": salt.loader.outputters(__opts__)._dict,
            "proxy": salt.loader.proxy(__opts__, minion.functions, utils=minion.utils),
            "renderers": state.rend._dict,
            "returners": minion.returners,
            "sdb": salt.loader.sdb(__opts__, utils=minion.utils),
            "serializers": state.serializers,
            "states": state.states,
        }
        return [name for name in names if _has(loaders, *name.split("."))]


def _has(loaders, form, module):
    # Or each miss would have Salt load every module that it has.
    loaders[form]._iter_files = lambda name: [name]
    return f"{module}.works" in loaders[form]

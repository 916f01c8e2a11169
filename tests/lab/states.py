"""Build states, and read their results."""


def edit(path, contents):
    return {"file.managed": [{"name": str(path)}, {"contents": contents}, {"makedirs": True}]}


def run(function, *args):
    return {"module.run": [{function: list(args)}]}


def by_id(result):
    return {state["__id__"]: state for state in result.values()}


def only(result):
    (state,) = result.values()
    return state


def returned(state):
    return next(iter(state["changes"].values()))

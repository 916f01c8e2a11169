"""Run Salt's own code with some of its surroundings replaced, for one caller and nobody else."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any


class Overlay:
    """Stand in for an object, with some attributes replaced."""

    def __init__(self, target: object, **replaced: object) -> None:
        vars(self).update(replaced, _overlaid=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._overlaid, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._overlaid, name, value)


def with_globals(function: types.FunctionType, **replaced: object) -> Callable[..., Any]:
    """Copy a function, with some of its globals replaced. If it recurses, it calls the copy."""
    namespace = {**function.__globals__, **replaced}
    copy = types.FunctionType(
        function.__code__, namespace, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    namespace[function.__name__] = copy
    return copy

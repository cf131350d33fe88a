"""The settings that all of Accelerate's objects share, and that it refuses to change once they are made."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def _shared() -> dict[str, Any]:
    classes = vars(module) if (module := sys.modules.get("accelerate.state")) else {}
    names = {"PartialState", "AcceleratorState", "GradientState"} & classes.keys()
    return {name: state for name in names if isinstance(state := classes[name]._shared_state, dict)}


def save_state() -> Callable[[], None]:
    saved = {name: dict(state) for name, state in _shared().items()}

    def undo() -> None:
        for name, state in _shared().items():
            state.clear()
            state.update(saved.get(name, {}))

    return undo

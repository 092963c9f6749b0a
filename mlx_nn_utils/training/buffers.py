"""The arrays that a loss may write in the modules that it reaches, inside its model or not."""

from typing import Any

import mlx.nn as nn

from .._mlx.handles import alias, node_id
from ..modules.slots import Slot, array_slots, is_hidden


class Buffers:
    """Watches the modules of one pass.

    Args:
        model: The model.
        shared: Whether other ranks need to know what is written.
    """

    def __init__(self, model: nn.Module, shared: bool) -> None:
        self._model, self._shared = model, shared
        self.modules: list[nn.Module] = []
        self._before: dict[str, Any] = {}

    def note(self, modules: list[nn.Module]) -> None:
        """Take the reached modules, before the loss runs."""
        self.modules = modules
        if self._shared:
            self._before = {name: alias(slot.get()) for name, slot in self._slots().items()}

    def state(self) -> list[Any]:
        """Give what to evaluate, so that no graph grows from step to step."""
        return [x for m in self.modules for x in dict.values(m) if not isinstance(x, nn.Module)]

    def written(self) -> dict[str, Slot]:
        """Give the parameters, if shared, that have a new value of their old shape."""
        return {
            name: slot
            for name, slot in (self._slots() if self._shared else {}).items()
            if (old := self._before.get(name)) is not None
            and node_id(old) != node_id(slot.get())
            and old.shape == slot.get().shape
        }

    def _slots(self) -> dict[str, Slot]:
        slots = array_slots(self._model, self.modules)
        return {name: slot for name, slot in slots.items() if not is_hidden(*slot)}

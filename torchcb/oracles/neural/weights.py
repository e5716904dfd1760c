"""Other versions of a module's weights: their running mean, and a copy that stands still."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchcb.core.state import Growing
from torchcb.oracles.neural.undo import keep_entries, keep_values

STATISTICS = ("running_mean", "running_var")


class Weights(Growing):
    """A version of the tensors of a module that training changes. It is empty until `take`.

    Embedding tables are left out, since to follow one would cost its whole size.
    """

    module: nn.Module

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        vars(self)["module"] = module  # its owner saves it
        self._places: list[tuple[Any, str, str]] | None = None

    def __bool__(self) -> bool:
        return bool(self._buffers)

    def take(self, tables: Collection[Tensor], source: "Weights | None" = None) -> None:
        """Copy the tensors that the module has now, or another version's where it has them."""
        skipped = {id(table) for table in tables}
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            if (tensor.requires_grad or name.endswith(STATISTICS)) and id(tensor) not in skipped:
                if source is not None and name in source:
                    tensor = source.get(name)
                self.put(name, tensor.detach().clone())
        self._places = None

    def start(self, tables: Collection[Tensor], undo: ExitStack | None) -> None:
        """Get ready to `approach` the module. Closing `undo` takes that back."""
        if undo is not None:
            keep_entries(undo, self._buffers, vars(self))
            keep_values(undo, [*self.buffers()])
        if not self:
            self.take(tables)

    def widen(self) -> None:
        """Take the module's own entries wherever it has grown."""
        for table, name, key in self._found():
            known, wider = self._buffers[key], table[name].detach().clone()
            wider[*map(slice, known.shape)] = known  # type: ignore[union-attr]
            self._buffers[key] = wider

    @torch.no_grad()
    def approach(self, share: float) -> None:
        """Move this share of the way to the module's own."""
        if pairs := {key: table[name] for table, name, key in self._found()}:
            own: list[Any] = [self._buffers[key] for key in pairs]
            torch._foreach_lerp_(own, [*pairs.values()], share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Have the module compute with this version for a while, as `functional_call` does."""
        places = self._found()
        own = [table[name] for table, name, _ in places]
        try:
            for table, name, key in places:
                table[name] = self._buffers[key]
            yield
        finally:
            for (table, name, _), tensor in zip(places, own, strict=True):
                table[name] = tensor

    def _found(self) -> list[tuple[Any, str, str]]:
        """Each place of each tensor, for tied ones have several: a table, a name, and its key."""
        if not self:
            return []
        if self._places is None:
            module = self.module
            named = (*module.named_parameters(), *module.named_buffers())
            keys = {id(tensor): self.key(name) for name, tensor in named if name in self}
            self._places = [
                (table, name, keys[id(tensor)])
                for layer in module.modules()
                for table in (layer._parameters, layer._buffers)
                for name, tensor in table.items()
                if id(tensor) in keys
            ]
        return self._places

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._places = None
        super()._load_from_state_dict(*arguments)

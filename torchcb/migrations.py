"""Bring a `state_dict` that an earlier version wrote up to date.

`Stateful` calls `upgrade` for each module as it loads, so this serves every file with a state in
it, Lightning's too. Each step knows the old form by its keys, and leaves any other alone.
"""

import json
from typing import Any

import torch


def upgrade(module: Any, state: dict[str, Any], prefix: str) -> None:
    """Rewrite, in place, the module's own entries: those whose keys start with `prefix`."""
    for step in (_least_squares, _loose_attributes, _row_sketch):
        step(module, state, prefix)


def _least_squares(module: Any, state: dict[str, Any], prefix: str) -> None:
    """Format 1 kept a Cholesky factor, where there is now the root of the inverse."""
    if prefix + "factor" in state and _is(module, "LeastSquares"):
        gram, moment, factor = (state.pop(prefix + key) for key in ("gram", "moment", "factor"))
        state[prefix + "root"], state[prefix + "information"] = module._invert(factor)
        state[prefix + "sums"] = torch.cat([gram, moment], 2)
        state[prefix + "absorbed"] = torch.tensor(0)


def _loose_attributes(module: Any, state: dict[str, Any], prefix: str) -> None:
    """Up to format 2, a user's attribute was one tensor, whose key ended with its kind."""
    for key in [key for key in state if key.startswith(prefix + "_loose.")]:
        name, _, kind = key.rpartition(".")
        if kind == "number":
            state[f"{name}.json"] = _json(state.pop(key).item())
        elif kind in ("tensor", "array"):
            state[f"{name}.json"], state[f"{name}.0"] = _json([kind, 0]), state.pop(key)


def _row_sketch(module: Any, state: dict[str, Any], prefix: str) -> None:
    """Up to format 2, an agent kept no record of the rows that it had learned from."""
    if _is(module, "Agent") and not any(key.startswith(prefix + "row_sketch.") for key in state):
        empty = type(module.row_sketch)().state_dict()
        state.update({f"{prefix}row_sketch.{key}": value for key, value in empty.items()})


def _is(module: Any, name: str) -> bool:
    return any(cls.__name__ == name for cls in type(module).__mro__)


def _json(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(value), "utf-8"), dtype=torch.uint8)

"""The settings that a run of format 1 or 2 recorded, and which resuming compares with its own."""

from collections.abc import Mapping
from typing import Any

#: Each argument whose default changed in format 3: its old defaults, and its new ones.
DEFAULTS: dict[str, tuple[tuple[Any, ...], tuple[Any, ...]]] = {
    "averaging": ((None,), (0.05,)),
    "cache_frozen": ((None,), (True,)),
    "centre": ((None,), (True,)),
    "clip": ((None,), (True,)),
    "gamma_scale": ((10.0,), (30.0, 100.0)),
    "head": ((None,), (True,)),
    "loss": (("square",), ("None",)),
    "lr": ((0.001,), ("None",)),
    "minibatch": ((None,), (64,)),
    "optimism": ((0.0, 0.5), (1.0,)),
    "optimizer": ((None,), ("adam",)),
    "penalty": ((1.0,), ("None",)),
    "replays": ((None, 64), (32, 64)),
}
#: The values of an argument that an earlier format lacked, which leave it switched off.
UNSET = (False, "None", "()")


def upgrade(then: Mapping[str, Any], now: Mapping[str, Any], format: int) -> dict[str, Any]:
    """What was recorded `then`, with today's default wherever both runs took the default."""
    settings = dict(then)
    for name, value in now.items() if format < 3 else ():
        old, new = DEFAULTS.get(name.rpartition(".")[2], ((), ()))
        if (then.get(name) in old and value in new) or (name not in then and value in UNSET):
            settings[name] = value
    return settings

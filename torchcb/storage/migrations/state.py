"""Bring a `state_dict` that an earlier version wrote up to date.

`Stateful` calls `upgrade` for each module as it loads, so this serves every file with a state in
it, Lightning's too. Each step knows the old form by its keys, and leaves any other alone.
"""

import json
from collections.abc import Callable
from typing import Any

import torch

State = dict[str, Any]


def upgrade(module: Any, state: State, prefix: str) -> None:
    """Rewrite, in place, the module's entries: those whose keys start with `prefix`."""
    _loose_attributes(state, prefix)
    kinds = {cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith("torchcb.")}
    for kind, step in STEPS.items():
        if kind in kinds:
            own = {key.removeprefix(prefix): state.pop(key) for key in _keys(state, prefix)}
            step(module, own)
            state.update({prefix + key: value for key, value in own.items()})


def _least_squares(fit: Any, state: State) -> None:
    """Format 1 kept a Cholesky factor of V. Up to format 2, all features had one penalty."""
    if "factor" in state:
        gram, moment, factor = (state.pop(key) for key in ("gram", "moment", "factor"))
        identity = torch.eye(fit.features).to(factor)
        state["root"] = torch.linalg.solve_triangular(factor, identity, upper=False).mT
        state["information"] = (factor.diagonal(dim1=1, dim2=2) ** 2 / fit.penalty).log().sum(1)
        state["sums"], state["absorbed"] = torch.cat([gram, moment], 2), torch.tensor(0)
    if "sums" in state:
        state.setdefault("penalties", state["sums"].new_full((fit.features,), fit.penalty))


def _ridge(ridge: Any, state: State) -> None:
    """Up to format 2, it centred no column, and shrank to the middle of the rewards' range."""
    if "rewards.squares" in state:
        middle = (state["rewards.low"] + state["rewards.high"]) / 2
        state["prior"], state["origin"] = middle.nan_to_num(0), torch.zeros_like(ridge.origin)


def _reward_scale(scale: Any, state: State) -> None:
    """Up to format 2, it kept sums of squared deviations, and an empty range was infinite."""
    if "squares" not in state:
        return
    low, high = (state[end].nan_to_num(0, 0, 0) for end in ("low", "high"))
    deviation = (state.pop("squares") / state["count"]).sqrt().where(high > low, 0).nan_to_num(0)
    state |= {"low": low, "high": high, "span": high - low, "highs": torch.zeros_like(high)}
    state |= {"deviation": deviation, "gain": deviation.reciprocal().nan_to_num(0, 0)}
    state |= {"queue": torch.zeros_like(scale.queue), "waiting": torch.tensor(0)}
    if "periods" in state:
        state["periods"] = periods = state["periods"].clone()
        periods[:, 3] /= periods[:, 1]


def _standardize(_: Any, state: State) -> None:
    """Up to format 2, it kept sums of squared deviations."""
    if "squares" in state:
        state["variance"] = state.pop("squares") / state["count"].clamp_min(1)


def _mixture(_: Any, state: State) -> None:
    """Up to format 2, the default oracle had a bonus of its own. See `_bonus`."""
    for key in ("stacking.error", "highest", "tally.keys", "tally.records"):
        state.pop(key, None)


def _agent(agent: Any, state: State) -> None:
    """Up to format 2, an agent had no sketch of its rows, no fences and no block of draws."""
    if "seed" not in state or _keys(state, "row_sketch."):
        return
    _put(state, "row_sketch", type(agent.row_sketch)())
    _put(state, "_draws", type(agent._draws)(int(state["seed"]), "sample"))
    if agent.fences is not None:
        _put(state, "fences", type(agent.fences)())
    if hasattr(agent, "bonus") and "rewards.count" not in state:  # LinUCB and LinTS
        state |= {
            key.removeprefix("oracle."): state[key] for key in _keys(state, "oracle.rewards.")
        }


def _bonus(agent: Any, state: State) -> None:
    """Up to format 2, the default oracle alone counted actions. Else play is taken as even."""
    if "learned" not in state or _keys(state, "bonus."):
        return
    bonus, rounds = type(agent.bonus)(agent.spec, agent.bonus.exact), int(state["learned"])
    counts, actions = bonus.counts, len(bonus.counts.played)
    if rounds and "oracle.tally.keys" in state:
        keys = state["oracle.tally.keys"].cpu()
        offered, played, surprise = state["oracle.tally.records"].cpu().unbind(1)
        offered = offered / (agent.spec.actions or offered.sum() / played.sum().clamp_min(1)) ** 2
        slots = keys
        if agent.spec.action_features:
            counts.offer_keyed(keys, offered)
            slots = counts.slots(keys)
            counts.weights[slots], counts.surprises[slots] = played**3 / 3, played**3 / 3 * surprise
        counts.offered[slots], counts.played[slots] = offered, played
    elif actions:
        counts.offered += rounds / actions**2
        counts.played += rounds // actions
    bonus.of_counts = torch.zeros_like(counts.played)  # until the next renewal
    _put(state, "bonus", bonus)


def _loose_attributes(state: State, prefix: str) -> None:
    """Up to format 2, a user's attribute was one tensor, whose key ended with its kind."""
    for key in _keys(state, prefix + "_loose."):
        name, _, kind = key.rpartition(".")
        if kind == "number":
            state[f"{name}.json"] = _json(state.pop(key).item())
        elif kind in ("tensor", "array"):
            state[f"{name}.json"], state[f"{name}.0"] = _json([kind, 0]), state.pop(key)


def _reduction(_: Any, state: State) -> None:
    """Up to format 2, it did not count the rounds that had a floor. Any of them may have."""
    if "rounds" in state:
        state.setdefault("floored_rounds", state["rounds"])


def _examination(examination: Any, state: State) -> None:
    """Up to format 2, there were no slates."""
    if not state:
        state |= type(examination)().state_dict()


def _sample(_: Any, state: State) -> None:
    """Up to format 2, it did not count its sets that had no mask."""
    state.setdefault("unmasked", torch.tensor(0))


def _neural(oracle: Any, state: State) -> None:
    """Up to format 2, it held its optimizer and a memory of fixed columns, and had no head."""
    if "credit" not in state or "link" in state:
        return
    mlp = oracle.runner.scales_inputs
    link, rounds = 2 if oracle.loss == "log" else 1, int(state["replay.count"])
    if oracle.loss is None and mlp:  # the MLP in a NeuralLinear
        link = 2
    state |= {"link": torch.tensor(link), "pretrained": torch.tensor(0)}
    state.setdefault("waiting", torch.tensor(0))
    trainer = oracle.trainer.state_dict(prefix="trainer.")
    state |= {key: trainer[key] for key in _keys(trainer, "trainer.sparse.") if key[15].isalpha()}
    _rename(state, "descent.", "trainer.dense.")
    for key in _keys(state, "module.averaged."):
        name = key.replace("module.averaged.", "layers.")
        state["average." + oracle.average.key(name)] = state.pop(key)
    names = {"x": "x", "played_features": "action_features", "action": "action", "reward": "reward"}
    for old, new in (names | {"round": "round"}).items():
        column = state.pop(f"replay.{old}", None)
        own_x = old == "x" and mlp  # an MLP has one, with any columns or none
        if rounds and column is not None and (own_x or column.numel()):
            state[f"replay./{new}"] = column.flatten(1).double() if own_x else column
    if oracle.head:
        _put(state, "process", type(oracle.process)(oracle.module, oracle.half_life))


def _neural_linear(oracle: Any, state: State) -> None:
    """Up to format 2, it had a memory of its own, with the rows that its network had yet to see."""
    if "replay.count" in state:
        state["network.waiting"] = state["replay.count"] - state.pop("trained")
        _rename(state, "replay.", "network.replay.")


#: The step for each class, and for its subclasses.
STEPS: dict[str, Callable[[Any, State], None]] = {
    "LeastSquares": _least_squares,
    "Ridge": _ridge,
    "RewardScale": _reward_scale,
    "Standardize": _standardize,
    "Mixture": _mixture,
    "Neural": _neural,
    "NeuralLinear": _neural_linear,
    "Agent": _agent,
    "OptimisticAgent": _bonus,
    "BaseReduction": _reduction,
    "Sample": _sample,
    "Examination": _examination,
}


def _keys(state: State, prefix: str) -> list[str]:
    return [key for key in state if key.startswith(prefix)]


def _rename(state: State, old: str, new: str) -> None:
    state.update({new + key.removeprefix(old): state.pop(key) for key in _keys(state, old)})


def _put(state: State, name: str, module: torch.nn.Module) -> None:
    state.update(module.state_dict(prefix=name + "."))


def _json(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(value), "utf-8"), dtype=torch.uint8)

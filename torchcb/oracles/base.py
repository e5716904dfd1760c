"""The interface of a regression oracle."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from torchcb.core import Context, Spec, Stateful, pick
from torchcb.core.inputs import check_feedback, check_spec


class Oracle(Stateful):
    """A model of mean rewards that learns online. Subclasses write `forward` and `update`.

    Args:
        spec: The problem's shape. With one, an agent checks its inputs against it.
    """

    #: The weight of its width in an agent's bonus. With 0, the bonus never asks for the width.
    width_weight = 0.6
    #: The rounds in which it forgets half of a row, if it does. An agent's scales then forget too.
    half_life: float | None = None
    #: The constant of SquareCB's adaptive gamma. A width that explores well allows a larger one.
    suggested_gamma_scale = 30.0

    def __init__(self, spec: Spec | None = None) -> None:
        super().__init__()
        check_spec(spec, required=False)
        self.spec = spec

    def forward(self, context: Context) -> Tensor:
        """(B, K) predicted mean rewards. Changes no state."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(context)")

    def update(self, context: Context, action: Tensor, reward: Tensor) -> None:
        """Learn that the (B,) actions earned the (B,) rewards."""
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def width(self, context: Context) -> Tensor:
        """Optional: the (B, K) uncertainty of `forward`, in the reward's unit."""
        raise NotImplementedError(f"{type(self).__name__} has no width")

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        """`forward` and `width` together, for optimism. Override it where that can be cheaper."""
        return self(context), self.width(context)

    def played(self, context: Context, action: Tensor) -> Tensor:
        """`forward` for one action a row, (B,). Override it where that saves work."""
        return pick(self(context), action)

    def contributions(self, context: Context) -> tuple[Tensor, Tensor]:
        """Optional: what each column of x adds to each action's prediction, (B, K, d), and each of
        the action's features, (B, K, d'). With tokens, what each of those adds."""
        raise NotImplementedError(f"{type(self).__name__} has no contributions")

    def regret_bound(self, horizon: int) -> float:
        """Optional: its square-loss regret over `horizon` rounds, for rewards in [0, 1]."""
        raise NotImplementedError(f"{type(self).__name__} has no regret bound")

    def check_regret_bound(self, horizon: int) -> None:
        """Optional: raise ValueError if the rows so far show that `regret_bound` does not hold."""

    def offers(self, method: str) -> bool:
        """Whether this oracle defines the optional `method`."""
        return getattr(type(self), method) is not getattr(Oracle, method)

    def check_feedback(self, context: Context, action: Tensor, reward: Any) -> Tensor:
        """Refuse what `update` must not learn from. Returns the rewards in float64."""
        return check_feedback(context, action, reward, self.spec)

    def input_dtype(self) -> torch.dtype:
        """The dtype in which agents give it floats. By default, that of its own."""
        return dtype_of(self)

    def count_weight(self) -> float:
        """The weight of the count term in an agent's bonus."""
        return 1.0

    def applies(self, context: Context) -> Tensor | None:
        """(B,) False for rounds that it has nothing to say about. None if it has for all."""
        return None

    def after_growth(self) -> None:
        """Called once it has loaded the state of an oracle like it that had fewer actions."""

    def can_fail(self) -> bool:
        """Whether it may raise, or predict NaN, on rows that were checked."""
        return True


class BuiltInOracle(Oracle):
    """The base of torchcb's own oracles, which write `absorb`. Agents call that directly."""

    def update(self, context: Context, action: Tensor, reward: Tensor) -> None:
        reward = self.check_feedback(context, action, reward)
        if len(context):
            with torch.inference_mode(False):  # new state is later changed in place
                self.absorb(context, action, reward)

    def absorb(self, context: Context, action: Tensor, reward: Tensor) -> Any:
        """`update`, for one or more rows that are already checked."""
        raise NotImplementedError

    def input_dtype(self) -> torch.dtype:
        return torch.float64


def dtype_of(module: nn.Module) -> torch.dtype:
    """The dtype of the module's first float parameter or buffer, or else torch's default."""
    tensors = chain(module.parameters(), module.buffers())
    return next((t.dtype for t in tensors if t.is_floating_point()), torch.get_default_dtype())


def require_scorable(name: str, spec: Spec, tokens: bool = False) -> None:
    """Refuse a problem that a built-in oracle cannot score. Only some read `tokens`."""
    check_spec(spec)
    if spec.coordinates:
        raise ValueError(f"spec: {name} cannot score a product context")
    if spec.structured:
        raise ValueError(f"spec: {name} cannot read dicts of tensors; wrap your module in Neural")
    if spec.tokens and not tokens:
        raise ValueError(
            f"spec: {name} cannot read ids, lists, text or dates; use the default oracle or "
            "Hashed, or make those columns numbers or categories (--kinds), or drop them"
        )
    if spec.actions is None and not (spec.action_features or spec.tokens):
        raise ValueError(f"spec: {name} needs actions or action_features, got neither")


def count_models(spec: Spec) -> int:
    """Each action has its own model, unless actions have features and so share one."""
    return 1 if spec.action_features else spec.actions or 1

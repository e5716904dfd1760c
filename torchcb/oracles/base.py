"""The interface of a regression oracle."""

from typing import Any

from torch import Tensor

from torchcb.core import Context, Spec, Stateful, pick
from torchcb.core.checks import check_finite
from torchcb.core.inputs import check_action, check_context, check_reward, check_spec


class Oracle(Stateful):
    """A model of mean rewards that learns online. Subclasses write `forward` and `update`.

    Args:
        spec: The problem's shape. With one, an agent checks its inputs against it.
    """

    #: Whether it sees to its own modes, dtypes, copies and randomness. If not, agents predict in
    #: eval mode, cast floats to its dtype, copy what it returns, and run it in a seeded fork of
    #: the global generator.
    self_contained = False
    #: The multiple of `width` that SquareCB adds to its scores, unless it is given another.
    suggested_optimism = 0.0
    #: Set where a new action's width may be as little as this fraction of the rewards' span. That
    #: is too little for optimism to get it tried, so agents keep a share of the rounds for it.
    untried_width: float | None = None
    #: The rounds in which it forgets half of a row, if it does. An agent's scales then forget too.
    half_life: float | None = None
    #: The constant of SquareCB's adaptive gamma. A width that explores well allows a larger one.
    suggested_gamma_scale = 10.0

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
        check_context(context, self.spec)
        actions = self.spec.actions if self.spec else None
        if context.action_features is not None:
            actions = context.action_features.shape[1]
            check_finite("action_features", context.action_features)
        if context.x is not None:
            check_finite("x", context.x)
        check_action(action, len(context), actions)
        return check_reward(reward, context, copy=False)


def require_scorable(name: str, spec: Spec) -> None:
    """Refuse a problem on which a built-in oracle cannot give K scores."""
    check_spec(spec)
    if spec.coordinates:
        raise ValueError(f"spec: {name} cannot score a product context")
    if spec.actions is None and not spec.action_features:
        raise ValueError(f"spec: {name} needs actions or action_features, got neither")


def count_models(spec: Spec) -> int:
    """Each action has its own model, unless actions have features and so share one."""
    return 1 if spec.action_features else spec.actions or 1

"""The interface of a linear-bandit learner. It sees arms and rewards, and never a context."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from torchcb.core import Float64

#: Means lie in [-1, 1], so an error of 2 says nothing.
VACUOUS = 2.0


@dataclass(frozen=True, eq=False)
class Arms:
    """The arms of a linear bandit, in float64.

    Attributes:
        best: (M, d) directions v -> (M, d): for each, the arm x with the largest <x, v>.
        vectors: (N, d) all the arms, or None if they cannot be listed. A row may move a little
            from one call to the next, but stands for the same arm.
        error: How far a listed arm's mean reward may be from linear because g is estimated.
    """

    best: Callable[[Tensor], Tensor]
    vectors: Tensor | None = None
    error: float = 0.0

    @classmethod
    def listing(cls, vectors: Tensor, error: float = 0.0) -> "Arms":
        return cls(lambda directions: vectors[best_rows(vectors, directions)], vectors, error)


@dataclass(frozen=True, eq=False)
class Plan:
    """M arms to pull. Every round draws one of them, until the next plan.

    Attributes:
        choice: (M,) int64 rows of `Arms.vectors`; or (M, d) directions, each for its best arm.
        weights: (M,) their probabilities. By default they are equal.
        tags: (M,) int64 labels, which come back with the rewards. By default 0.
    """

    choice: Tensor
    weights: Tensor | None = None
    tags: Tensor | None = None


class Learner(Float64):
    """A linear-bandit algorithm. Subclasses write `start`, `plan` and `observe`."""

    #: Whether it needs `Arms.vectors`.
    needs_finite_arms = False
    #: Whether it needs a horizon, and whether it makes use of one that is there.
    needs_horizon = uses_horizon = False
    #: Whether an agent has started it. A second agent would wipe what the first had learned.
    in_use = False

    def start(self, features: int, horizon: int | None, seed: int) -> None:
        """Create all state afresh, for arms in R^`features` and at most `horizon` rounds.

        A learner that neither needs nor uses a horizon may be given None.
        """
        raise NotImplementedError(f"{type(self).__name__} must define start")

    def plan(self, arms: Arms, batch: int | None) -> Plan | None:
        """What to pull from now on, or None to keep the last plan.

        `batch` is the number of rounds that the plan must last, or None if the learner will be
        asked again after the next rewards.
        """
        raise NotImplementedError(f"{type(self).__name__} must define plan")

    def observe(self, pulled: Tensor, reward: Tensor, tags: Tensor) -> int | None:
        """Learn that the (B, d) arms paid the (B,) rewards. They may be from any earlier plan.

        Returns how many of them came too late to use, if any.
        """
        raise NotImplementedError(f"{type(self).__name__} must define observe")

    def failure_probability(self) -> float:
        """Optional: its delta. `Arms.error` is then a bound that fails with this probability."""
        return 0.05

    def diagnostics(self) -> dict[str, float]:
        """Optional: figures to log."""
        return {}


def best_rows(vectors: Tensor, directions: Tensor) -> Tensor:
    """argmax_i <vectors[i], v> for each direction v: (N, d), (M, d) -> (M,)."""
    return (directions @ vectors.T).argmax(1)

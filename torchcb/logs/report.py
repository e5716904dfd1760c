"""What an evaluation found."""

from dataclasses import dataclass

from torchcb.data.columns import counted
from torchcb.logs.fields import listed


def left_out(unlabelled: int) -> str:
    return (
        f"left out for want of a reward: {counted(unlabelled, 'unlabelled event')}. If those "
        "earned nothing, log them with a reward of 0."
    )


@dataclass(frozen=True)
class Estimate:
    """A value, and the ends of its interval. They are None where there is no honest interval."""

    value: float | None
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        value = "undefined" if self.value is None else f"{self.value:.4g}"
        return value if self.low is None else f"{value:<11} {self.low:.4g} to {self.high:.4g}"


@dataclass(frozen=True)
class Evaluation:
    """A policy's value on a log. `print` it for a report; `evaluation["dr"]` is one estimate.

    Attributes:
        estimates: Each estimator's estimate, by name.
        logged: The logging policy's own mean reward.
        lift: The target's value less that, by the estimator `lift_by`.
        lift_by: "snips" or "sndr", whichever gives the narrower interval.
        verdict: "better" or "worse" than the logging policy, or "unknown".
        rows: The number of rows.
        effective_sample_size: About how many rows of the target's own would say as much.
        largest_weight: The largest ratio of the target's probability to the propensity.
        mean_weight: Their mean, which is near 1 when all is well.
        unsupported: The target's probability on actions that the logger could not play.
        confidence: The intervals' level.
        warnings: Each reason why this log may not answer the question.
        actions: The names of the actions, as they were read; none if each request has its own.
        clusters: The number of clusters, if the rows have them.
        candidates: If each request has its own actions, the most that one has.
        unlabelled: The number of events that were left out, since they have no reward.
    """

    estimates: dict[str, Estimate]
    logged: float
    lift: Estimate
    lift_by: str
    verdict: str
    rows: int
    effective_sample_size: float
    largest_weight: float
    mean_weight: float
    unsupported: float
    confidence: float
    warnings: list[str]
    actions: list[str]
    clusters: int | None = None
    candidates: int | None = None
    unlabelled: int = 0

    def __getitem__(self, estimator: str) -> Estimate:
        return self.estimates[estimator]

    @property
    def offered(self) -> str:
        """The actions, in a few words."""
        return f"up to {self.candidates:,} a request" if self.candidates else listed(self.actions)

    @property
    def conclusion(self) -> str:
        """The verdict, as a sentence."""
        if self.verdict == "unknown":
            return "This log cannot rank the two policies: the target may be better or worse."
        return f"The target is {self.verdict} than the logging policy."

    def __str__(self) -> str:
        table = {
            "estimator": f"{'value':<11} {100 * self.confidence:g}% interval",
            **self.estimates,
            "": "",
            "logging policy": f"{self.logged:.4g}",
            f"lift, by {self.lift_by}": self.lift,
            "rows": f"{self.rows:,}",
            **({"unlabelled events": f"{self.unlabelled:,}"} if self.unlabelled else {}),
            **({"clusters": f"{self.clusters:,}"} if self.clusters else {}),
            "actions": f"{len(self.actions):,}: " * bool(self.actions) + self.offered,
            "effective sample size": f"{self.effective_sample_size:,.0f}",
            "largest weight": f"{self.largest_weight:.4g}",
            "mean weight": f"{self.mean_weight:.4g}",
        }
        lines = [f"{name:<23}{value}".rstrip() for name, value in table.items()]
        return "\n".join([*lines, "", *(f"Warning: {w}" for w in self.warnings), self.conclusion])

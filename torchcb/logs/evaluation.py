"""The value of a policy, from a log of another."""

import math
from typing import Any

from torch import Tensor

from torchcb.core import Spec
from torchcb.core.checks import check_number, check_range, check_seed
from torchcb.logs import estimators
from torchcb.logs.clusters import Clusters
from torchcb.logs.importance_weights import Weighed, weigh
from torchcb.logs.intervals import Interval, cressie_read_interval, padded_interval
from torchcb.logs.log import Log
from torchcb.logs.report import Estimate, Evaluation, left_out

#: Below these, the effective sample size and the count of unusual rewards earn a warning.
FEW_ROWS, FEW_REWARDS = 200, 30
#: A smaller effective sample gets no verdict. The intervals allow for no reward beyond those in
#: the log, and one row in 30 could hold such a reward and yet not be among this many.
VERDICT_ROWS = 100
#: Nor does a smaller effective number of clusters.
VERDICT_CLUSTERS = 10
#: The weights' mean is not 1 by chance alone, if it is this many standard errors off.
SUSPECT, ALARM = 2, 4


def evaluate(
    log: Log,
    target: Any = None,
    model: Any = None,
    *,
    cluster: Any = None,
    progressive: bool = False,
    held_out: bool = False,
    explore: float = 0.0,
    reward_range: tuple[float, float] | None = None,
    confidence: float = 0.95,
    switch: float = 5.0,
    shrinkage: float = 10.0,
    seed: int = 0,
) -> Evaluation:
    """Estimate the mean reward that `target` would have earned in the log's contexts.

    An agent that has learned from rows of the log is refused, since it would look better than it
    is. Split the log, or evaluate an agent that has not with `progressive`.

    Args:
        log: Decisions with their propensities.
        target: An agent, which is left unchanged; (n, K) or (K,) probabilities; the (n,)
            actions of a deterministic policy; or "uniform". By default, the log's own `target`.
        model: (n, K) predicted rewards, or an oracle, fitted to other rows; or a function that
            builds an oracle from a spec, to be cross-fitted; or False, for the estimators that
            need none. By default the log's own `model`, or else a cross-fitted `Ridge`, or
            `Hashed` where there are tokens.
            Columns, as a target's, are in the order of `log.action_names`.
        cluster: The name of a column, or (n,) values, equal for rows that are not independent,
            such as one user's. By default, the log's own `cluster`.
        progressive: Go through the log in time order, and score each row before a copy of the
            agent learns it. The estimates are then of what the agent would earn as it learns.
        held_out: You know that the agent has learned from none of the rows, so do not check.
        explore: Mix this share of uniform play into the target, as a ledger or a server would.
        reward_range: The lowest and highest possible reward. By default, those in the log.
        confidence: The intervals' level.
        switch: The weight above which "switch_dr" trusts the model alone.
        shrinkage: The larger it is, the less "shrinkage_dr" shrinks the weights.
        seed: Fixes the cross-fitting.
    """
    if not isinstance(log, Log):
        raise ValueError(f"log: expected a torchcb.Log, got {type(log).__name__}")
    if len(log) < 2:
        raise ValueError(f"log: expected at least 2 rows, got {len(log)}")
    check_number("confidence", confidence, 0.5, 1 - 1e-9)
    check_number("explore", explore, high=1)
    check_number("switch", switch)
    check_number("shrinkage", shrinkage, above=True)
    bounds = Spec(0, None, reward_range=reward_range).reward_range
    if bounds:
        check_range("reward", log.reward, *bounds, f"{bounds[0]:g} to {bounds[1]:g} (reward_range)")
    if cluster is not None:
        log = log.clustered(cluster)
    rows = weigh(log, target, model, check_seed(seed), progressive, held_out, explore)
    return IntervalBuilder(rows, bounds, confidence).evaluation(switch, shrinkage, log.unlabelled)


class IntervalBuilder:
    """Puts intervals on the estimates of one log, and says what they are worth.

    Where rows were dropped, every mean over the rows is weighted by their shares.
    """

    def __init__(self, rows: Weighed, bounds: Interval | None, confidence: float) -> None:
        self.rows, self.confidence = rows, confidence
        self.weight = weight = self.scaled(rows.weight)
        least, most = (end.item() for end in rows.reward.aminmax())
        self.low, self.high = bounds or (least, most)
        self.logged, self.spread = self.scaled(rows.reward).mean().item(), rows.reward.std().item()
        self.mean, self.largest = weight.mean().item(), weight.max().item()
        self.ips = estimators.ips(weight, rows.reward).item()
        self.clusters = Clusters(rows.cluster, weight)
        self.clustered = self.clusters.count < len(weight)
        self.error = math.sqrt(self.clusters.variance_of_mean(self.centred(rows.weight))) + 1e-9
        self.effective = estimators.effective_sample_size(weight).item() if self.largest else 0.0
        self.unusual = min(
            int(((rows.reward != usual) & (weight > 0)).count_nonzero()) for usual in (least, most)
        )

    def scaled(self, terms: Tensor) -> Tensor:
        """Terms whose plain mean is the weighted mean of these."""
        return terms if self.rows.share is None else terms * self.rows.share

    def centred(self, terms: Tensor) -> Tensor:
        """Terms whose plain mean varies as the weighted mean of these does, which is a ratio."""
        return terms if self.rows.share is None else self.scaled(terms - self.scaled(terms).mean())

    def evaluation(self, switch: float, shrinkage: float, unlabelled: int) -> Evaluation:
        rows, weight, reward = self.rows, self.weight, self.rows.reward
        estimates, lifts = {}, {}
        estimates["ips"], _ = self.weighted(self.ips)
        value = estimators.snips(weight, reward).item()
        estimates["snips"], lifts["snips"] = self.weighted(value, normalised=True)
        if rows.predicted is not None and rows.direct is not None:
            residual, direct = reward - rows.predicted, self.scaled(rows.direct)
            parts = rows.weight, self.scaled(residual), direct
            estimates["dm"] = Estimate(direct.mean().item())
            value = estimators.doubly_robust(*parts).item()
            estimates["dr"], _ = self.weighted(value, modelled=True)
            value = estimators.self_normalised_dr(weight, residual, direct).item()
            estimates["sndr"], lifts["sndr"] = self.weighted(value, modelled=True, normalised=True)
            estimates["switch_dr"] = Estimate(estimators.switch_dr(*parts, switch).item())
            estimates["shrinkage_dr"] = Estimate(estimators.shrinkage_dr(*parts, shrinkage).item())
        estimates["cressie_read"] = self.cressie_read(estimates["snips"])
        best = min(lifts, key=lambda name: (lifts[name].high or 0) - (lifts[name].low or 0))
        lift, verdict = lifts[best], "unknown"
        if lift.low is not None and lift.high is not None and self.can_rank:
            verdict = "better" if lift.low > 0 else "worse" if lift.high < 0 else verdict
        figures = len(weight), self.effective, self.largest, self.mean, rows.unsupported
        return Evaluation(
            estimates,
            self.logged,
            lift,
            best,
            verdict,
            *figures,
            self.confidence,
            [left_out(unlabelled)] * bool(unlabelled) + self.warnings(),
            list(rows.actions),
            None if rows.cluster is None else self.clusters.count,
            rows.candidates,
            unlabelled,
        )

    def weighted(
        self, centre: float, modelled: bool = False, normalised: bool = False
    ) -> tuple[Estimate, Estimate]:
        """An estimate with its interval, and if it is `normalised`, its lift.

        It varies as the mean of v + w (r - baseline) does. The baseline is the model's prediction,
        or 0; normalising adds the weighted mean of the residuals to it.
        """
        rows = self.rows
        if math.isnan(centre):
            return Estimate(None), Estimate(None)
        if self.low == self.high or not self.largest:
            return Estimate(centre), Estimate(centre - self.logged)
        predicted, direct = (rows.predicted, rows.direct) if modelled else (None, None)
        residual = rows.reward if predicted is None else rows.reward - predicted
        shift = estimators.snips(self.weight, residual).item() if normalised else 0
        scale = 1 / self.mean if normalised else 1
        terms = (residual - shift).mul_(rows.weight).mul_(scale)
        if direct is not None:
            terms += direct
        least, most = (end + shift for end in (rows.extremes if modelled else (0, 0)))
        heaviest = max(self.largest, self.clusters.typical_weight) * scale
        surprise = heaviest * (self.low - most), heaviest * (self.high - least)
        down, up = self.allowance(centre, least, most)
        allowed = surprise, self.confidence, self.clusters
        low, high = padded_interval(centre, self.centred(terms), *allowed)
        estimate = Estimate(centre, *self.clipped(low + down, high + up))
        if not normalised:
            return estimate, Estimate(None)
        terms -= rows.reward
        low, high = padded_interval(centre, self.centred(terms), *allowed)
        ends = self.clipped(low + down, high + up)
        return estimate, Estimate(centre - self.logged, *(end - self.logged for end in ends))

    def allowance(self, value: float, least: float, most: float) -> Interval:
        """How far the target's probability that the log did not reach could move `value`.

        Where the weights fall short of 1 by more than chance explains, or the logger could not
        play an action, that probability may earn anything. A smaller shortfall is given rewards
        within a standard deviation. IPS credits it with nothing, and any other estimator with
        its baseline, which lies from `least` to `most`.
        """
        short = max(1 - self.mean, 0)
        unknown = max(self.rows.unsupported, short if short > SUSPECT * self.error else 0)
        credit = min(max((value - self.ips) / (max(unknown, short) or 1), least), most)
        down, up = (
            unknown * reach + max(short - unknown, 0) * min(reach, self.spread)
            for reach in (max(credit - self.low, 0), max(self.high - credit, 0))
        )
        return -down, up

    def clipped(self, low: float, high: float) -> Interval:
        return min(max(low, self.low), self.high), max(min(high, self.high), self.low)

    def cressie_read(self, snips: Estimate) -> Estimate:
        """Its interval rests on many independent rows, and takes in SNIPS's without them."""
        weight, reward = self.weight, self.rows.reward
        value = estimators.cressie_read(weight, reward).item()
        if snips.low is None or snips.high is None:
            return Estimate(value)
        low, high = cressie_read_interval(weight, reward, (self.low, self.high), self.confidence)
        dependent = self.clustered or self.rows.share is not None
        if dependent or self.unusual < FEW_REWARDS or self.rows.unsupported > self.error:
            low, high = min(low, snips.low), max(high, snips.high)
        return Estimate(value, low, high)

    @property
    def too_heavy(self) -> bool:
        return self.mean - 1 > ALARM * self.error

    @property
    def can_rank(self) -> bool:
        enough = self.effective >= VERDICT_ROWS and self.clusters.effective >= VERDICT_CLUSTERS
        return enough and not self.too_heavy

    def warnings(self) -> list[str]:
        found, unsupported = [], self.rows.unsupported
        if unsupported >= 0.001:
            found.append(
                f"the target puts {unsupported:.1%} of its probability on actions that the logger "
                "could not play, or never did. The log cannot say what those would earn."
            )
        if 1 - self.mean - unsupported > ALARM * self.error:
            found.append(
                f"the weights average {self.mean:.3g}, not 1: the target plays actions that the "
                "logger seldom or never could, or the propensities are wrong."
            )
        if self.too_heavy:
            found.append(
                f"the weights average {self.mean:.3g}, not 1: the propensities are wrong, rows "
                "were filtered, or the target learned from this log. Trust none of the estimates."
            )
        if self.effective < FEW_ROWS:
            found.append(
                f"there is little overlap: {len(self.rows.weight):,} rows say as much about the "
                f"target as {self.effective:.0f} of its own would."
                + f" A verdict needs {VERDICT_ROWS}."
                * (self.effective < VERDICT_ROWS)
            )
        if self.clustered and self.clusters.effective < VERDICT_CLUSTERS:
            found.append(
                f"the {self.clusters.count:,} clusters say as much about the target as "
                f"{self.clusters.effective:.1f} equal ones would. A verdict needs "
                f"{VERDICT_CLUSTERS}."
            )
        if self.low == self.high:
            found.append(f"every reward is {self.low:g}; an interval needs a reward_range.")
        elif self.unusual < FEW_REWARDS:
            found.append(
                f"all but {self.unusual} of the rewards that bear on the target are equal."
            )
        return found

"""Online ridge regression."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.core import Context, Part, Spec, pick
from torchcb.core.memory import in_tiles, joined
from torchcb.oracles.base import Oracle, count_models, require_scorable
from torchcb.oracles.least_squares import LeastSquares
from torchcb.oracles.scales import RewardScale

#: A sum this many times smaller than its terms still has about six digits.
CANCELLATION = 1e10
#: The probability that noise alone fails a check of the regret bound.
FALSE_ALARM = 1e-6


class Ridge(Oracle):
    """Exact ridge regression, shrunk towards the middle of the rewards' range.

    Without action features, each action has its own model of (x, 1). With them, one model of
    all products of (x, 1) and (a, 1) serves every action, so K may vary.

    Args:
        spec: The problem's shape.
        penalty: The weight of the squared norm. The default suits columns of unit scale.
        vaw: Predict as Vovk, Azoury and Warmuth do, counting the query among the rows. With
            `spec.reward_range`, its square-loss regret is O(d log T) on every sequence.
        half_life: A row counts half as much for every so many rounds between its decision and
            the latest one learned from. By default, nothing is forgotten.
    """

    spec: Spec
    fit, rewards = Part(), Part()
    self_contained = True
    suggested_optimism = 0.5  # lifts an untried action from the middle of the range to its top

    def __init__(
        self, spec: Spec, penalty: float = 1.0, vaw: bool = False, half_life: float | None = None
    ) -> None:
        require_scorable("Ridge", spec)
        super().__init__(spec)
        self.penalty, self.vaw, self.half_life = penalty, vaw, half_life
        self.rewards = RewardScale(spec.reward_range, half_life)
        # The targets are (reward, 1). The fit is linear in them, so the fit to
        # reward - middle is at hand for any middle, and the order of the rows never matters.
        self.fit = LeastSquares(
            (spec.size + 1) * (spec.action_features + 1),
            penalty,
            models=count_models(spec),
            targets=2,
            half_life=half_life,
        )

    def forward(self, context: Context) -> Tensor:
        middle = self.rewards.middle
        of_reward, of_one = self.fit.solution.unbind(2)
        weights = of_reward.sub(of_one, alpha=middle)
        if context.action_features is None:
            x = weights.new_empty(len(context), 0) if context.x is None else context.x.flatten(1)
            slopes, constant = weights.split_with_sizes([x.shape[1], 1], 1)
            # In this layout, sums over K are far faster.
            offsets = torch.addmm(constant, slopes, x.double().t()).t()
        else:
            weights = weights.view(self.spec.size + 1, -1)
            tiles = map(_factors, in_tiles(context, self.spec.action_features))
            offsets = joined([torch.bmm(a, (x @ weights)[..., None])[..., 0] for x, a in tiles])
        if self.vaw:
            offsets /= 1 + self.leverage(context)
        return offsets.add_(middle)

    def update(self, context: Context, action: Tensor, reward: Tensor) -> None:
        reward = self.check_feedback(context, action, reward)
        if not len(context):
            return
        column = reward.unsqueeze(1)
        ones = torch.ones_like(column)
        if context.action_features is None:
            x = () if context.x is None else (context.x.flatten(1),)
            self.fit.add(*x, ones, column, ones, model=action, rounds=context.round)
        else:
            played = _with_one(pick(context.action_features, action).unsqueeze(1))
            self.fit.add(_products(_inputs(context), played), column, ones, rounds=context.round)
        self.rewards.add(reward, context.round)

    def leverage(self, context: Context) -> Tensor:
        """(B, K) phi' V^-1 phi, for each action's features phi."""
        if context.action_features is None:
            return self.fit.leverage(_inputs(context))
        _, actions, columns = context.action_features.shape
        if columns >= self.spec.size * actions:
            return self._leverage_by_products(context)
        tiles = in_tiles(context, columns + (columns + 1) * self.fit.features // (8 * actions))
        return joined([self._leverage_by_form(tile) for tile in tiles])

    def width(self, context: Context) -> Tensor:
        """The root of the leverage, times the span of the rewards."""
        return self.leverage(context).sqrt_().mul_(self.rewards.span)

    def estimate(self, context: Context) -> tuple[Tensor, Tensor]:
        """With a model for each action, the width is a typical row's, of leverage d / (n + d).

        That keeps a seldom played action alive as the true width does, at no cost for each row.
        """
        if context.action_features is not None:
            return super().estimate(context)
        size = self.fit.features
        plays = self.fit.sums[:, -1, size - 1]
        typical = plays.add(float(size)).rsqrt_().mul_(self.rewards.span * size**0.5)
        return self(context), typical.expand(len(context), -1)

    def offers(self, method: str) -> bool:
        return not (self.half_life and method == "regret_bound") and super().offers(method)

    def regret_bound(self, horizon: int) -> float:
        """penalty + (D / 4) log(1 + T / penalty), with D weights in all.

        This holds with `vaw`, for features of size at most 1, against weights of norm at most 1.
        """
        weights = self.fit.models * self.fit.features
        return self.penalty + weights / 4 * math.log1p(horizon / self.penalty)

    def check_regret_bound(self, horizon: int) -> None:
        """Compare it with the bound that the rows give: penalty |w|^2 + log det(V / penalty) / 4.

        The first term is measured as what the penalty adds to the least square loss. Noise adds
        to that at most a chi-square of D degrees of freedom, over 4.
        """
        gram, moments = self.fit.sums.split([self.fit.features, 2], 2)
        unit = moments.new_tensor([[1], [-self.rewards.middle]]) / (self.rewards.span or 1)
        moment, weights = moments @ unit, self.fit.solution @ unit
        scale = gram.diagonal(dim1=1, dim2=2).sqrt().clamp_min(1e-150).unsqueeze(2)
        inverse = torch.linalg.pinv(gram / scale / scale.mT, rtol=1e-9, hermitian=True)
        unpenalised = inverse @ (moment / scale) / scale
        cost = (moment * (unpenalised - weights)).sum().item()
        regret = cost + self.fit.log_determinant().sum().item() / 4
        noise = (2 * weights.numel() + 3 * math.log(1 / FALSE_ALARM)) / 4
        if regret > (bound := self.regret_bound(horizon)) + noise:
            raise ValueError(
                f"gamma: 'theorem' assumes that Ridge's regret is at most {bound:.3g}, but the "
                f"rows so far allow {regret:.3g}. That bound needs features of size at most 1 and "
                "weights of norm at most 1: scale the columns to about 1, or give oracle_regret"
            )

    def _leverage_by_products(self, context: Context) -> Tensor:
        tiles = map(_factors, in_tiles(context, self.fit.features))
        return joined([self.fit.leverage(_products(x, a)).view(a.shape[:2]) for x, a in tiles])

    def _leverage_by_form(self, context: Context) -> Tensor:
        """A round's x leaves a small quadratic form in (a, 1), which serves all its actions."""
        x, a = _factors(context)
        half = torch.mm(x, self.fit.root.view(x.shape[1], -1))
        half = half.view(len(x), a.shape[2], self.fit.features)
        form = torch.bmm(half, half.mT)
        leverage = torch.bmm(a, form).mul_(a).sum(2)
        terms = torch.bmm(a.square_(), form.diagonal(dim1=1, dim2=2).unsqueeze(2)).squeeze(2)
        # Huge collinear features give terms that cancel and leave only their rounding.
        if terms.gt_(leverage * CANCELLATION).any():
            return self._leverage_by_products(context)
        return leverage


def _with_one(features: Tensor) -> Tensor:
    return pad(features, (0, 1), value=1).double()


def _inputs(context: Context) -> Tensor:
    """(B, d + 1): the flattened x, and a 1."""
    if context.x is None:
        return torch.ones(len(context), 1, dtype=torch.float64, device=context.device)
    return _with_one(context.x.flatten(1))


def _factors(context: Context) -> tuple[Tensor, Tensor]:
    """(x, 1) and each action's (a, 1)."""
    assert context.action_features is not None
    return _inputs(context), _with_one(context.action_features)


def _products(x: Tensor, actions: Tensor) -> Tensor:
    """(B, p), (B, K, q) -> (B K, p q): each input times each of an action's entries."""
    return (x[:, None, :, None] * actions[:, :, None]).flatten(2).flatten(0, 1)

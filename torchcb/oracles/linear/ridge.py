"""Online ridge regression."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.core import Context, Float64, Spec
from torchcb.core.memory import in_tiles, joined
from torchcb.functional.least_squares import log_evidence, solve
from torchcb.oracles.base import BuiltInOracle, count_models, require_scorable
from torchcb.oracles.linear.least_squares import JITTER, LeastSquares
from torchcb.oracles.pairs import pair, parts
from torchcb.oracles.scales import RewardScale

#: A sum this many times smaller than its terms still has about six digits.
CANCELLATION = 1e10
#: The probability that noise alone fails a check of the regret bound.
FALSE_ALARM = 1e-6
#: The penalty on a free intercept. It only settles what an untried action is predicted.
FREE = 1e-6
#: A learned penalty is one of 1, 2, 4 and so on, this many in all.
PENALTIES = 21


class Ridge(BuiltInOracle, Float64):
    """Exact ridge regression, with an intercept that is not penalised.

    Without action features, each action has its own model of (x, 1). With them, one model of
    all products of (x, 1) and (a, 1) serves every action, so K may vary.

    Args:
        spec: The problem's shape.
        penalty: The weight of the squared norm. By default it starts at 1, and is learned from
            the evidence whenever the rows have doubled.
        vaw: Predict as Vovk, Azoury and Warmuth do, counting the query among the rows. With
            `spec.reward_range`, its square-loss regret is O(d log T) on every sequence.
        half_life: A row counts half as much for every so many rounds between its decision and
            the latest one learned from. By default, nothing is forgotten.
        centre: Let no column's offset matter. Without it, and with `vaw`, this is the textbook's
            regression: a fixed penalty shrinks predictions to the middle of the rewards' range.
    """

    spec: Spec
    origin: Tensor  # (d + d',) taken off x and the action's features
    prior: Tensor  # the prediction for an untried action

    def __init__(
        self,
        spec: Spec,
        penalty: float | None = None,
        vaw: bool = False,
        half_life: float | None = None,
        centre: bool = True,
    ) -> None:
        require_scorable("Ridge", spec)
        super().__init__(spec)
        self.penalty, self.vaw, self.half_life, self.centre = penalty, vaw, half_life, centre
        self.textbook = vaw or not centre
        self.rewards = RewardScale(spec.reward_range, half_life)
        # The targets are (reward, 1). The fit is linear in them, so the fit to
        # reward - prior is at hand for any prior.
        features = (spec.size + 1) * (spec.action_features + 1)
        first = 1.0 if penalty is None else penalty
        self.fit = LeastSquares(features, first, count_models(spec), 2, half_life)
        if not self.textbook:
            self.fit.start_with(_with_free_intercept(self.fit.penalties))
        self.register_buffer("prior", self.rewards.middle)
        self.register_buffer("origin", self.prior.new_zeros(spec.size + spec.action_features))
        if not spec.action_features:  # with a model for each action, counts explore as well
            self.width_weight = 0.0

    def forward(self, context: Context) -> Tensor:
        (of_reward, of_one), prior = self.fit.solution.unbind(2), self.prior
        weights = of_reward.addcmul(prior, of_one, value=-1)
        if context.action_features is None:
            slopes, intercepts = weights.split_with_sizes([self.spec.size, 1], 1)
            # In this layout, sums over K are far faster.
            offsets = torch.addmm(intercepts, slopes, self.columns(context)[0].T).T
        else:
            weights = weights.view(self.spec.size + 1, -1)
            tiles = map(self._factors, in_tiles(context, self.spec.action_features))
            offsets = joined([torch.bmm(a, (x @ weights)[..., None])[..., 0] for x, a in tiles])
        return prior + (offsets / (1 + self.leverage(context)) if self.vaw else offsets)

    def absorb(self, context: Context, action: Tensor, reward: Tensor) -> None:
        rewards, before = self.rewards, self.rewards.count
        self.observe_rows(context, action)
        x, played = self.columns(context, action)
        one = x.new_ones(len(context), 1)
        if played is None:
            features, model = [x, one], action
        else:
            features, model = [_products(_with_one(x), _with_one(played))], torch.zeros_like(action)
        self.fit.add_checked([*features, reward[:, None], one], model, context.round)
        rewards.add(reward, context.round)
        # A copy, or loading a state would write the mean over it.
        self.prior = rewards.middle if self.textbook else rewards.mean.clone()
        if not self.textbook and rewards.count.bit_length() > before.bit_length():
            self._learn_penalty()

    def contributions(self, context: Context) -> tuple[Tensor, Tensor]:
        """Each weight times its column's distance from the mean. A product counts for both."""
        (of_reward, of_one), (x, features) = self.fit.solution.unbind(2), self.columns(context)
        weights, totals = (
            of_reward - self.prior * of_one,
            self.fit.sums[:, self.fit.features - 1].sum(0),
        )
        means = (totals / totals[-1].clamp_min(1e-300))[: self.fit.features].view(
            self.spec.size + 1, -1
        )
        offsets = x - means[:-1, -1]
        if features is None:
            return (terms := offsets.unsqueeze(1) * weights[:, :-1]), terms[..., :0]
        weights = weights.view(self.spec.size + 1, -1)
        of_x = offsets.unsqueeze(1) * (_with_one(features) @ weights[:-1].T)
        return of_x, (features - means[-1, :-1]) * (_with_one(x) @ weights[:, :-1]).unsqueeze(1)

    def observe_rows(self, context: Context, action: Tensor) -> None:
        """See rows before they are fitted. The first set the origin, which keeps sums precise."""
        if not (self.textbook or self.rewards.count):
            self.origin = pair(*parts(context, action)).flatten(1).median(0).values

    def columns(
        self, context: Context, action: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """x (B, d) and the actions' features (B, K or 1, d'), as the fit takes them."""
        (x, features), origin = parts(context, action, copy=True), self.origin
        if features is None:
            return x.sub_(origin), None
        return x.sub_(origin[: x.shape[1]]), features.sub_(origin[x.shape[1] :])

    def leverage(self, context: Context) -> Tensor:
        """(B, K) phi' V^-1 phi, for each action's features phi."""
        if context.action_features is None:
            return self.fit.leverage(_with_one(self.columns(context)[0]))
        _, actions, columns = context.action_features.shape
        if columns >= self.spec.size * actions:
            return self._leverage_by_products(context)
        tiles = in_tiles(context, columns + (columns + 1) * self.fit.features // (8 * actions))
        return joined([self._leverage_by_form(tile) for tile in tiles])

    def width(self, context: Context) -> Tensor:
        """The root of the leverage, times the span of the rewards."""
        return self.leverage(context).sqrt() * self.rewards.span

    def can_fail(self) -> bool:
        return False

    def offers(self, method: str) -> bool:
        return not (self.half_life and method == "regret_bound") and super().offers(method)

    def regret_bound(self, horizon: int) -> float:
        """penalty + (D / 4) log(1 + T / penalty), with D weights in all.

        This holds with `vaw`, for features of size at most 1, against weights of norm at most 1.
        """
        weights = self.fit.models * self.fit.features
        return self.fit.penalty + weights / 4 * math.log1p(horizon / self.fit.penalty)

    def check_regret_bound(self, horizon: int) -> None:
        """Compare it with the bound that the rows give: penalty |w|^2 + log det(V / penalty) / 4.

        The first term is measured as what the penalty adds to the least square loss. Noise adds
        to that at most a chi-square of D degrees of freedom, over 4.
        """
        gram, moments = self.fit.sums.split([self.fit.features, 2], 2)
        penalties = torch.full_like(self.fit.penalties, self.fit.penalty)
        _, solution, information = solve(self.fit.sums, penalties, JITTER)
        unit = moments.new_tensor([[1], [-self.rewards.middle]]) / (self.rewards.span or 1)
        moment, weights = moments @ unit, solution @ unit
        scale = gram.diagonal(dim1=1, dim2=2).sqrt().clamp_min(1e-150).unsqueeze(2)
        inverse = torch.linalg.pinv(gram / scale / scale.mT, rtol=1e-9, hermitian=True)
        unpenalised = inverse @ (moment / scale) / scale
        cost = (moment * (unpenalised - weights)).sum().item()
        regret = cost + information.sum().item() / 4
        noise = (2 * weights.numel() + 3 * math.log(1 / FALSE_ALARM)) / 4
        if regret > (bound := self.regret_bound(horizon)) + noise:
            raise ValueError(
                f"gamma: 'theorem' assumes that Ridge's regret is at most {bound:.3g}, but the "
                f"rows so far allow {regret:.3g}. That bound needs features of size at most 1 and "
                "weights of norm at most 1: scale the columns to about 1, or give oracle_regret"
            )

    def _learn_penalty(self) -> None:
        """Refit under the likeliest penalty, once that costs no more than the rows so far did."""
        fit, count = self.fit, self.rewards.count
        if 4 * count * max(fit.features, 64) ** 2 < fit.models * fit.features**3:
            return
        penalty = fit.penalties.new_tensor(fit.penalty)
        if self.penalty is None and not self.half_life:
            self.rewards.renew()
            gram, of_reward, of_one = fit.sums[..., :-2], fit.sums[..., -2], fit.sums[..., -1]
            # In the rewards' deviations around their mean, their squares add up to their count.
            moment = (of_reward - self.rewards.mean * of_one) * self.rewards.gain
            candidates = 2 ** torch.arange(PENALTIES, dtype=penalty.dtype, device=penalty.device)
            evidence = log_evidence(gram, moment, penalty.new_tensor(count), candidates)
            # Each size of the weights, sigma / sqrt(penalty), is as likely beforehand.
            penalty = 2 ** (evidence - candidates.log() / 2).nan_to_num(0).argmax().to(penalty)
        fit.reset(fit.sums, _with_free_intercept(penalty.expand(fit.features)))

    def _factors(self, context: Context) -> tuple[Tensor, Tensor]:
        """(x, 1) and each action's (a, 1)."""
        x, features = self.columns(context)
        assert features is not None
        return _with_one(x), _with_one(features)

    def _leverage_by_products(self, context: Context) -> Tensor:
        tiles = map(self._factors, in_tiles(context, self.fit.features))
        return joined([self.fit.leverage(_products(x, a)).view(a.shape[:2]) for x, a in tiles])

    def _leverage_by_form(self, context: Context) -> Tensor:
        """A round's x leaves a small quadratic form in (a, 1), which serves all its actions."""
        x, a = self._factors(context)
        half = torch.mm(x, self.fit.root.view(x.shape[1], -1))
        half = half.view(len(x), a.shape[2], self.fit.features)
        form = torch.bmm(half, half.mT)
        leverage = torch.bmm(a, form).mul_(a).sum(2)
        terms = torch.bmm(a.square_(), form.diagonal(dim1=1, dim2=2).unsqueeze(2)).squeeze(2)
        # Huge collinear features give terms that cancel and leave only their rounding.
        if terms.gt_(leverage * CANCELLATION).any():
            return self._leverage_by_products(context)
        return leverage


def _with_free_intercept(penalties: Tensor) -> Tensor:
    return pad(penalties[:-1], (0, 1), value=FREE)


def _with_one(features: Tensor) -> Tensor:
    return pad(features, (0, 1), value=1)


def _products(x: Tensor, actions: Tensor) -> Tensor:
    """(B, p), (B, K, q) -> (B K, p q): each input times each of an action's entries."""
    return (x[:, None, :, None] * actions[:, :, None]).flatten(2).flatten(0, 1)

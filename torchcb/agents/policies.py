"""Finite classes of policies."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcb.core import Context, Float64, Spec, generator
from torchcb.core.checks import check_count, check_finite, check_range, check_seed, check_shape
from torchcb.core.memory import check_memory, tile_rows
from torchcb.oracles.adapter import in_mode
from torchcb.oracles.base import require_scorable


class PolicyClass(Float64):
    """N fixed policies. Subclasses write `forward`.

    Args:
        count: N.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = check_count("count", count)

    def forward(self, context: Context) -> Tensor:
        """(B, N, K) each policy's probabilities; one-hot for a deterministic policy.

        It is called in eval mode. Masked actions are removed afterwards, and a policy that is
        left with none plays uniformly.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(context)")

    def mix(self, context: Context, weights: Tensor) -> Tensor:
        """(B, K) the probabilities of following a policy drawn from (N,) or (B, N) weights."""
        weights = weights.expand(len(context), -1).unsqueeze(1)
        return torch.cat([(weights[rows] @ advice)[:, 0] for rows, advice in self._tiles(context)])

    def earnings(self, context: Context, rewards: Tensor) -> Tensor:
        """(N, T) what each policy expects in all, under each of T tables (B, K, T) of rewards."""
        total = rewards.new_zeros(self.count, rewards.shape[2], dtype=torch.float64)
        for rows, advice in self._tiles(context):
            shape = len(advice), self.count, rewards.shape[1]
            check_shape(f"{type(self).__name__}'s policies", advice, shape)
            total += (advice @ rewards[rows].double()).sum(0)
        return total

    def _tiles(self, context: Context) -> Iterator[tuple[slice, Tensor]]:
        """The policies' probabilities, for a few rounds at a time."""
        start, size = 0, 1  # the first round shows how much room each takes
        while start < len(context):
            rows = slice(start, start := start + size)
            yield rows, (advice := self._advice(context[rows]))
            size = tile_rows(4 * advice[0].numel())  # with its working copies

    def _advice(self, context: Context) -> Tensor:
        """What `forward` gives, checked and masked."""
        name = f"{type(self).__name__}'s policies"
        with torch.no_grad(), in_mode(self, training=False):
            advice = self(context).double()
        check_shape(name, advice, (len(context), self.count, "K"))
        check_range(name, advice, 0, 1, "probabilities")
        check_range(name, advice.sum(2), 1 - 1e-4, 1 + 1e-4, "rows that add up to 1")
        if context.mask is not None:
            check_shape(name, advice, (len(context), self.count, context.mask.shape[1]))
            advice = advice * (allowed := context.mask.unsqueeze(1))
            advice = advice.where(advice.any(2, keepdim=True), allowed)
        return advice / advice.sum(2, keepdim=True)


class LinearPolicies(PolicyClass):
    """Policies that each play the best of their own linear scores, with random normal weights.

    Args:
        spec: The problem's shape.
        count: The number of policies.
        seed: Fixes the weights.

    Attributes:
        weights: (N, d + 1, K), or (N, d + 1, d') with action features.
    """

    weights: Tensor

    def __init__(self, spec: Spec, count: int = 256, seed: int = 0) -> None:
        require_scorable("LinearPolicies", spec)
        super().__init__(count)
        self.spec, self.seed = spec, check_seed(seed)
        shape = self.count, *linear_shape(spec)
        check_memory("policies", f"weights of shape {shape}", 8 * math.prod(shape), "use fewer")
        stream = generator(seed, "policies")
        weights = torch.randn(shape, generator=stream, dtype=torch.float64, device="cpu")
        # In this layout all the policies' scores are one matrix product, with no copy.
        self.register_buffer("weights", weights.transpose(0, 1).contiguous().transpose(0, 1))

    def forward(self, context: Context) -> Tensor:
        return self._play(context, self.weights)

    def mix(self, context: Context, weights: Tensor) -> Tensor:
        if type(self) is LinearPolicies and weights.count_nonzero() == weights.ndim == 1:
            return self._play(context, self.weights[weights > 0])[:, 0]  # the rest have no say
        return super().mix(context, weights)

    def _advice(self, context: Context) -> Tensor:
        return self(context) if type(self) is LinearPolicies else super()._advice(context)

    def _play(self, context: Context, weights: Tensor) -> Tensor:
        features = context.action_features
        actions = weights.shape[2] if features is None else features.shape[1]
        shape = len(context), len(weights), actions
        check_memory("policies", f"scores of shape {shape}", 16 * math.prod(shape), "use fewer")
        scores = linear_scores(weights, context.x, features).expand(shape).contiguous()
        return greedy_advice(scores, context.mask)


def greedy_advice(scores: Tensor, mask: Tensor | None) -> Tensor:
    """`greedy` for the (B, N, K) scores of N policies under a (B, K) mask. It overwrites them."""
    if mask is not None:
        scores.masked_fill_(~mask.unsqueeze(1), -torch.inf)
    best = scores.amax(2, keepdim=True)
    check_finite("the context's scores", best)
    # A matrix product may round the scores of equal actions differently.
    return scores.ge_(best - 1e-13 * best.abs()).div_(scores.sum(2, keepdim=True))


def linear_shape(spec: Spec) -> tuple[int, int]:
    """The shape of one linear policy's weights."""
    return spec.size + 1, spec.action_features or spec.actions or 0


def linear_scores(weights: Tensor, x: Tensor | None, action_features: Tensor | None) -> Tensor:
    """(B, N, K) scores (x, 1)' W, or (x, 1)' W a, under N matrices W. B is 1 without inputs."""
    x = weights.new_empty(1, 0) if x is None else x.flatten(1).to(weights.dtype)
    slopes = torch.einsum("bp,npk->bnk", pad(x, (0, 1), value=1.0), weights)
    return slopes if action_features is None else slopes @ action_features.to(weights.dtype).mT


def as_policy_class(policies: PolicyClass | int, spec: Spec, seed: int) -> PolicyClass:
    """The class itself, or that many random linear policies."""
    if isinstance(policies, PolicyClass):
        return policies
    if isinstance(policies, torch.nn.Module | dict | list | tuple):
        raise ValueError(
            "policies: expected a number of linear policies or, from Python, a "
            f"torchcb.agents.PolicyClass, got a {type(policies).__name__}"
        )
    return LinearPolicies(spec, check_count("policies", policies), seed)

"""Conformance checks to run on your own oracle, agent or environment.

Each takes a function that builds a new instance, and raises AssertionError naming the rule that
it breaks.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchcb.agents import Agent, SquareCB
from torchcb.agents.continuous import offering_cells
from torchcb.core import Context, Decision, Spec, pick, seeded
from torchcb.core.inputs import check_context
from torchcb.core.state import check_savable
from torchcb.envs.base import Environment, Rounds, Simulation
from torchcb.oracles import Oracle
from torchcb.oracles.adapter import ask

SPEC = Spec(features=4, actions=3, reward_range=(0, 1), horizon=10_000)
BATCHES = (1, 3, 1, 20, 40, 7)


def check_oracle(
    build: Callable[[Spec], Oracle], spec: Spec = SPEC, env: Environment | None = None
) -> None:
    """Check that `build(spec)` gives an oracle that learns, and that an agent can rely on.

    Args:
        build: A class that takes the spec, or a function of it.
        spec: The shape of the problem, which has Gaussian features, masks and rewards in [0, 1].
        env: A problem to use instead, for an oracle that needs other inputs, such as tokens.
    """
    env = env or _Probe(spec)
    check_agent(lambda spec: SquareCB(build(spec), spec=spec), env=env)
    oracle = _build(build, env.spec)
    agent, held_out = SquareCB(oracle, gamma=0, spec=env.spec), env.draw(0, 200)
    truth = held_out.rewards if held_out.means is None else held_out.means
    errors = []
    for batches in ((), (20,) * 50):
        _play(agent, env, batches, start=200)
        with torch.no_grad():
            errors.append((ask(oracle, "__call__", held_out.context) - truth).square().mean())
    _require(errors[1] < errors[0], "1,000 rows of update must lower the error of forward")
    with torch.no_grad():
        if oracle.offers("width"):
            width = ask(oracle, "width", held_out.context)
            _require(width.shape == truth.shape, "width must have the shape (B, K)")
            _require((width.isfinite() & (width >= 0)).all(), "width must be finite, not negative")
        whole, alone = (
            ask(oracle, "__call__", held_out.context),
            ask(oracle, "__call__", held_out[:1].context),
        )
    _require(
        torch.allclose(whole[:1], alone, atol=1e-3 * whole.abs().max().item()),
        "a row's prediction must not depend on the rest of its batch",
    )


def check_agent(
    build: Callable[[Spec], Agent], spec: Spec = SPEC, env: Environment | None = None
) -> None:
    """Check that `build(spec)` gives an agent whose probabilities and state can be trusted.

    The arguments are as for `check_oracle`.
    """
    env = env or _Probe(spec)
    agent, twin, fresh = (_build(build, env.spec) for _ in range(3))
    with _leaves_global_generator_alone():
        first = _play(agent, env, BATCHES)
    _require(_same(first, _play(twin, env, BATCHES)), "the same seed must give the same run")

    start = sum(BATCHES)
    context = env.draw(start, start + 5).context
    with _leaves_state_alone(agent, "probs must change no state"):
        probs = agent.probs(context)
    decision = agent.act(context)
    _require(torch.allclose(probs, decision.probs), "act must play the probabilities of probs")
    for reward in (torch.full((5,), torch.nan), torch.zeros(4)):
        with _leaves_state_alone(agent, "a refused reward must change nothing"):
            try:
                agent.learn(decision, reward)
            except ValueError:
                continue
        raise AssertionError(f"learn must refuse {reward} for 5 rounds with a ValueError")

    fresh.load_state_dict(_saved(agent))
    _require(
        _same(_play(agent, env, BATCHES, start), _play(fresh, env, BATCHES, start))
        and _same(_saved(agent), _saved(fresh)),
        "all state must be in state_dict: a new instance that loads it must continue exactly",
    )


def check_env(build: Callable[[], Environment]) -> None:
    """Check that `build()` gives an environment whose rounds are well formed and repeatable."""
    env, twin, fresh = (_build(build) for _ in range(3))
    size = min(env.length or 100, 100)
    with _leaves_global_generator_alone():
        rounds = env.draw(0, size)
    _require(len(rounds) == size, f"draw(0, {size}) must give {size} rounds, got {len(rounds)}")
    interval = env.spec.interval
    check_context(
        offering_cells(rounds.context, 1, interval) if interval else rounds.context, env.spec
    )
    for start, stop in ((size // 2, size), (0, 1), (0, size)):
        part, expected = twin.draw(start, stop), rounds[start:stop]
        part.context.round = expected.context.round
        _require(_same(part, expected), "rounds must depend on their numbers and the seed alone")

    mask, choices = rounds.context.mask, rounds.context.choices
    shape = (size,) if choices is None else choices.shape[:2]
    action = torch.zeros(shape, dtype=torch.int64) if mask is None else mask.int().argmax(1)
    if interval:
        action = torch.linspace(interval[0], interval[1], size, dtype=torch.float64)
    elif env.slots:
        allowed = torch.ones_like(rounds.rewards) if mask is None else mask
        action = allowed.int().topk(env.slots).indices
    outcome = env.play(rounds, action)
    for name, values in vars(outcome).items():
        wanted = (size, env.slots) if env.slots and name == "reward" else (size,)
        _require(values.shape == wanted and values.isfinite().all(), f"{name} must be (B,), finite")
    _require((outcome.regret >= 0).all(), "regret must not be negative")
    if bounds := env.spec.reward_range:
        _require(_same(outcome.reward.clamp(*bounds), outcome.reward), "rewards must be in range")
    fresh.load_state_dict(_saved(env))
    _require(
        _same(env.play(rounds, action), fresh.play(rounds, action)),
        "all state must be in state_dict: a new instance that loads it must pay the same",
    )


class _Probe(Simulation):
    """An easy problem of any shape: each action has a level, plus a slope on its first feature."""

    def sample(self, count: int, stream: torch.Generator) -> Rounds:
        spec, actions = self.spec, self.spec.actions or 4
        x = torch.randn(count, *spec.shape, generator=stream)
        features = torch.randn(count, actions, spec.action_features, generator=stream)
        levels = features[..., 0] if spec.action_features else torch.linspace(-1, 2, actions)
        means = torch.sigmoid(levels + x.flatten(1)[:, :1].sum(1, keepdim=True))
        mask = torch.rand(count, actions, generator=stream).argsort(1) != 1
        return Rounds(Context(x, features if spec.action_features else None, mask), means, means)


def _play(agent: Agent, env: Environment, batches: tuple[int, ...], start: int = 0) -> list:
    """Play batches of these sizes, checking each decision. The environment's state is put back."""
    decisions, memory = [], _saved(env)
    for size in batches:
        rounds = env.draw(start, start := start + size)
        decisions.append(decision := agent.act(rounds.context))
        _check_decision(decision.to("cpu"), rounds.context)
        agent.learn(decision, env.play(rounds, decision.action).reward)
    env.load_state_dict(memory)
    return decisions


def _check_decision(decision: Decision, context: Context) -> None:
    probs, total = decision.probs, decision.probs.sum(-1)
    _require(
        (probs >= 0).all() and torch.allclose(total, torch.ones_like(total)),
        "each row of probs must be a distribution",
    )
    _require((decision.propensity > 0).all(), "a played action's propensity must be positive")
    if context.choices is None:
        played = pick(probs, decision.action)
        _require(torch.allclose(decision.propensity, played), "propensity must be probs[action]")
    if context.mask is not None:
        _require((probs[~context.mask] == 0).all(), "a masked action must get exactly 0")


def _build(build: Callable[..., Any], *arguments: Any) -> Any:
    if isinstance(build, nn.Module):
        raise ValueError(f"build: expected a class or a function, got a {type(build).__name__}")
    with seeded(0, "build"):
        return build(*arguments)


def _saved(module: nn.Module) -> dict[str, Any]:
    """The state, by way of a file that is loaded with `weights_only`."""
    try:
        check_savable(module)
    except ValueError as error:
        raise AssertionError(f"all state must be in state_dict. {error}") from None
    torch.save(module.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor):
        return torch.equal(a, b)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return _same(vars(a), vars(b)) if is_dataclass(a) else a == b


@contextmanager
def _leaves_state_alone(module: nn.Module, rule: str) -> Iterator[None]:
    before = _saved(module)
    yield
    _require(_same(before, _saved(module)), rule)


@contextmanager
def _leaves_global_generator_alone() -> Iterator[None]:
    before = torch.get_rng_state()
    yield
    _require(_same(before, torch.get_rng_state()), "torch's global generator must be left alone")


def _require(holds: bool | Tensor, rule: str) -> None:
    if not holds:
        raise AssertionError(rule)

"""How often do the 95% intervals of off-policy evaluation cover the truth, and how wide are they?

python experiments/ope_coverage.py
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import torchcb
import torchcb.logs
from torchcb.envs import Clicks, Environment, Linear, Rounds

ESTIMATORS = ("ips", "snips", "dr", "sndr", "cressie_read", "lift")
Policy = Callable[[Tensor], Tensor]
#: An evaluation, the target's true value, and its true lift.
Trial = tuple[torchcb.logs.Evaluation, float, float]


def softmax(sharpness: float) -> Policy:
    """A policy that leans towards the actions whose true means are high, or away from them."""
    return lambda means: (sharpness * means / means.std(1, keepdim=True)).softmax(
        1, dtype=torch.float64
    )


def fixed(*probs: float) -> Policy:
    return lambda means: torch.tensor(probs, dtype=torch.float64).expand(len(means), -1)


class Jackpot(Clicks):
    """The last action always pays."""

    def sample(self, count: int, stream: torch.Generator) -> Rounds:
        rounds = super().sample(count, stream)
        assert rounds.means is not None
        rounds.rewards[:, -1] = rounds.means[:, -1] = 1
        return rounds


class Purchases(Clicks):
    """A click pays a log-normal amount whose mean is 1."""

    def sample(self, count: int, stream: torch.Generator) -> Rounds:
        rounds = super().sample(count, stream)
        rounds.rewards *= (torch.randn(count, 1, generator=stream) - 0.5).exp()
        return rounds


@dataclass
class Case:
    env: Environment
    rows: int
    logger: Policy | None  # None for a SquareCB that learns as it logs
    target: Policy


@dataclass
class Users:
    """Rows from users who each have their own click rate for each of two actions."""

    sizes: list[int]  # each user's number of rows
    rates: tuple[float, float] = (1, 1)  # of the beta distribution that the rates come from
    sticky: bool = False  # whether a user always gets one action, as in an A/B test
    clustered: bool = True  # whether the evaluation is told

    def log(self, seed: int) -> torchcb.Log:
        rng, count = np.random.default_rng(seed), len(self.sizes)
        user = np.repeat(np.arange(count), self.sizes)
        action = (
            rng.integers(2, size=count)[user] if self.sticky else rng.integers(2, size=len(user))
        )
        reward = rng.random(len(user)) < rng.beta(*self.rates, (count, 2))[user, action]
        x, cluster = rng.normal(size=(count, 4))[user], user if self.clustered else None
        return torchcb.Log(x, action, reward, np.full(len(user), 0.5), cluster=cluster, actions=2)


USERS = {
    "50 users of 100 rows, with no `cluster`": Users([100] * 50, clustered=False),
    "50 users of 100 rows": Users([100] * 50),
    "500 users of 10 rows": Users([10] * 500),
    "5 users of 400 rows": Users([400] * 5),
    "300 users, the k-th with 600 / k rows": Users([600 // k for k in range(1, 301)]),
    "one user has half the rows": Users([2000] + [20] * 100),
    "a few users make most clicks": Users([50] * 100, rates=(0.05, 2)),
    "each user keeps one action": Users([40] * 100, sticky=True),
}
COMMON, RARE = Clicks(4, 5, rate=0.5), Clicks(4, 5, rate=0.01)
CASES = {
    "mild weights": Case(COMMON, 2000, softmax(0), softmax(2)),
    "100 rows": Case(COMMON, 100, softmax(0), softmax(2)),
    "rare clicks": Case(RARE, 5000, softmax(0), softmax(2)),
    "rare clicks, on policy": Case(RARE, 3000, softmax(1), softmax(1)),
    "heavy weights": Case(COMMON, 2000, softmax(-2), softmax(2)),
    "very heavy weights": Case(COMMON, 2000, softmax(-4), softmax(4)),
    "rare clicks, heavy weights": Case(RARE, 5000, softmax(-2), softmax(2)),
    "an action never played": Case(COMMON, 2000, fixed(0.25, 0.25, 0.25, 0.25, 0), softmax(2)),
    "the best action seldom played": Case(
        Jackpot(4, 5, rate=0.3),
        2000,
        fixed(0.1, 0.3, 0.3, 0.2995, 0.0005),
        fixed(0.65, 0.1, 0.1, 0.1, 0.05),
    ),
    "skewed rewards": Case(Purchases(4, 5, rate=0.05), 2000, softmax(0), softmax(2)),
    "Gaussian rewards, heavy weights": Case(Linear(4, 5), 2000, softmax(-1), softmax(2)),
    "SquareCB's log, good target": Case(COMMON, 2000, None, softmax(3)),
    "SquareCB's log, uniform target": Case(COMMON, 2000, None, softmax(0)),
    "SquareCB's log, rare clicks": Case(RARE, 5000, None, softmax(2)),
}


def logged(case: Case, rounds: Rounds, seed: int) -> Tensor:
    """The (n, K) probabilities that the logger had, and beside them the action that it played."""
    assert rounds.means is not None
    if case.logger is not None:
        probs = case.logger(rounds.means)
        stream = torch.Generator().manual_seed(seed)
        return torch.cat([probs, torch.multinomial(probs, 1, generator=stream)], 1)
    agent, pieces = torchcb.SquareCB(torchcb.oracles.Ridge(case.env.spec), seed=seed), []
    while (start := agent.rounds) < len(rounds):
        batch = rounds[start : start + max(10, start // 4)]
        decision = agent.act(batch.context)
        agent.learn(decision, case.env.play(batch, decision.action).reward)
        pieces.append(torch.cat([decision.probs, decision.action[:, None]], 1))
    return torch.cat(pieces)


def trials(case: Case, logs: int) -> Iterator[Trial]:
    many = case.env.draw(10**9, 10**9 + 10**6).means
    assert many is not None
    truth = (case.target(many) * many).sum(1).mean().item()
    for seed in range(logs):
        rounds = case.env.draw(seed * case.rows, (seed + 1) * case.rows)
        assert rounds.means is not None
        played = logged(case, rounds, seed)
        probs, action = played[:, :-1], played[:, -1].long()
        reward = case.env.play(rounds, action).reward
        log = torchcb.Log(
            rounds.context.x, action, reward, probs[range(case.rows), action], actions=5
        )
        found = torchcb.evaluate(log, target := case.target(rounds.means), seed=seed)
        yield found, truth, ((target - probs) * rounds.means).sum(1).mean().item()


def user_trials(case: Users, logs: int) -> Iterator[Trial]:
    """The target always plays the first action, which over all users is as good as the other."""
    for seed in range(logs):
        found = torchcb.evaluate(case.log(seed), [1, 0], seed=seed)
        yield found, case.rates[0] / sum(case.rates), 0


def measure(results: Iterator[Trial]) -> str:
    covered, widths, sizes, right, wrong = defaultdict(list), defaultdict(list), [], [], []
    for found, truth, lift in results:
        sizes.append(found.effective_sample_size)
        right.append(found.verdict == ("better" if lift > 0 else "worse" if lift < 0 else None))
        wrong.append(found.verdict != "unknown" and not right[-1])
        for name in ESTIMATORS:
            estimate, value = (found.lift, lift) if name == "lift" else (found[name], truth)
            covered[name].append(
                estimate.low is not None and estimate.low <= value <= estimate.high
            )
            widths[name].append((estimate.high or 0) - (estimate.low or 0))
    cells = [f"{found.rows:,}", f"{statistics.median(sizes):,.0f}"]
    for name in ESTIMATORS:
        pairs = zip(widths[name], widths["cressie_read"], strict=True)
        ratio = statistics.median(ours / theirs for ours, theirs in pairs if theirs)
        width = "" if name == "cressie_read" else f" ({ratio:.2f})"
        cells.append(f"{statistics.mean(covered[name]):.1%}{width}")
    return " | ".join([*cells, f"{statistics.mean(right):.1%} / {statistics.mean(wrong):.1%}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logs", type=int, default=1000, help="simulated for each case")
    parser.add_argument("--only", nargs="+", default=[""], help="cases whose names start so")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("Coverage, and in brackets the median width over that of cressie_read.\n")
    header = "Case", "Rows", "Effective", *ESTIMATORS, "Verdicts, right / wrong"
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name, case in (CASES | USERS).items():
        if name.startswith(tuple(args.only)):
            run = user_trials if isinstance(case, Users) else trials
            print(f"| {name} | {measure(run(case, args.logs))} |", flush=True)


if __name__ == "__main__":
    main()

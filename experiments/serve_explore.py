"""What does a ledger's `explore` cost in reward, and how much narrower does it make intervals?

python experiments/serve_explore.py

The default agent plays each problem through a ledger. Its last rounds are the log on which a
challenger is evaluated, which plays a random action in half of the rounds, and otherwise the best.
The table has medians over seeds of the regret, as a share of uniform play's; of the width of the
95% interval of the challenger's lift, as a share of what the best policy gains over uniform play;
and of the effective sample size, which must be 100 for a verdict.
"""

import argparse

import numpy as np
import torch

import torchcb
from torchcb import envs

BATCH = 50
#: Each problem from its seed, the rounds played, and those of them that are in the log.
PROBLEMS = {
    "Digits": (lambda seed: envs.Table.digits(seed=seed), 1750, 1000),
    "Linear": (lambda seed: envs.Linear(8, 10, seed=seed), 4000, 2000),
    "News": (lambda seed: envs.News(seed=seed), 20_000, 10_000),
}


def trial(problem: str, explore: float, seed: int) -> tuple[float, float, float]:
    make, rounds, logged = PROBLEMS[problem]
    env, played = make(seed), []
    agent = torchcb.SquareCB(torchcb.oracles.default(env.spec), seed=seed)
    agent.schema = env.schema
    with torchcb.Ledger(agent, 1, explore=explore) as ledger:
        for now, start in enumerate(range(0, rounds, BATCH)):
            drawn = env.draw(start, start + BATCH)
            ids, decision = ledger.act(drawn.context, now=now)
            outcome = env.play(drawn, decision.action)
            ledger.reward(ids, outcome.reward, now=now)
            means = drawn.rewards if drawn.means is None else drawn.means
            played.append((decision.action, outcome.reward, decision.probs, means, outcome.regret))
    action, reward, probs, means, regret = (torch.cat(part) for part in zip(*played, strict=True))
    gain, actions = (means.amax(1) - means.mean(1)).mean().item(), probs.shape[1]
    stream = torch.Generator().manual_seed(seed)
    astray = torch.randint(2 * actions, (rounds,), generator=stream)
    target = torch.eye(actions)[astray.where(astray < actions, means.argmax(1))]
    propensity = probs.gather(1, action[:, None])[:, 0]
    log = torchcb.Log(None, action, reward, propensity, probs=probs, target=target, actions=actions)
    evaluation = torchcb.evaluate(log[-logged:], model=False)
    width = np.inf if (lift := evaluation.lift).low is None else lift.high - lift.low
    return regret.mean().item() / gain, width / gain, evaluation.effective_sample_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shares", type=float, nargs="+", default=[0, 0.02, 0.05, 0.1, 0.2, 0.4])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(
        "| `explore` | "
        + " | ".join(f"{name}: regret | width | sample" for name in PROBLEMS)
        + " |"
    )
    print("|---" * (1 + 3 * len(PROBLEMS)) + "|")
    for share in args.shares:
        medians = [np.median([trial(p, share, s) for s in range(args.seeds)], 0) for p in PROBLEMS]
        cells = " | ".join("{:.2f} | {:.2f} | {:,.0f}".format(*each) for each in medians)
        print(f"| {share:g} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

"""Does Ridge stay accurate over ten million rounds of constant, duplicate and huge columns?

python experiments/long_ridge.py
"""

import torch

import torchcb
from torchcb.envs import Rounds, Simulation


class IllConditioned(Simulation):
    def sample(self, count, stream):
        u, v, noise = torch.randn(3, count, 1, generator=stream, dtype=torch.float64)
        x = 1e6 * torch.cat([u, u, u + v, v, 0 * u, 0 * u + 1], 1)
        means = torch.cat([u, v, u - v], 1)
        return Rounds(torchcb.Context(x), means + noise, means)


def main():
    env = IllConditioned(torchcb.Spec(features=6, actions=3))
    agent = torchcb.SquareCB(torchcb.oracles.Ridge(env.spec))
    held_out, start = env.draw(10**7, 10**7 + 1000), 0
    print("| Rounds | Root mean squared error of the predictions |\n|---|---|")
    for total in (10**4, 10**5, 10**6, 10**7):
        while start < total:
            rounds = env.draw(start, start := start + 500)
            decision = agent.act(rounds.context)
            agent.learn(decision, env.play(rounds, decision.action).reward)
        error = (agent.oracle(held_out.context) - held_out.means).square().mean().sqrt()
        print(f"| {total:,} | {error:.2g} |")


if __name__ == "__main__":
    main()

"""Does SpannerIGW's regret stay level as the number of actions grows to 100,000?

python experiments/many_actions.py
"""

import argparse
from functools import partial

import torchcb
from torchcb.envs import Sphere
from torchcb.oracles import Ridge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", default="runs/many_actions")
    options = parser.parse_args()
    agents = (torchcb.SquareCB, torchcb.SpannerIGW)
    torchcb.sweep(
        {agent.__name__: partial(agent, oracle=Ridge) for agent in agents},
        {f"K = {10**power:,}": partial(Sphere, actions=10**power) for power in range(1, 6)},
        seeds=6,
        out=options.out,
        rounds=500,
        batch_size=2,  # the same for every K: by default, memory caps the batch
        workers=options.workers,
    )
    print(torchcb.report(options.out))


if __name__ == "__main__":
    main()

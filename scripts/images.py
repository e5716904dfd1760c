"""Choose an action for each image, through a pretrained ResNet. It needs `transformers`.

The images are scikit-learn's digits. Put your own (n, 3, height, width) tensor in their place.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from transformers import AutoModel

import torchcb


class Classifier(nn.Module):
    def __init__(self, name: str, actions: int) -> None:
        super().__init__()
        # Frozen, it runs once for each image, and stays out of the checkpoints.
        self.resnet = AutoModel.from_pretrained(name).requires_grad_(False)
        self.scores = nn.Linear(self.resnet.config.hidden_sizes[-1], actions)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.scores(self.resnet(images).pooler_output.flatten(1))


def main() -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--rounds", type=int, default=1500)
    parser.add_argument("--size", type=int, default=64, help="pixels a side")
    options = parser.parse_args()

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 4 - 2
    images = nn.functional.interpolate(images, options.size, mode="bilinear").expand(-1, 3, -1, -1)
    env = torchcb.envs.Table(images, digits.target)

    torch.manual_seed(0)
    agent = torchcb.SquareCB(torchcb.oracles.Neural(Classifier(options.model, env.spec.actions)))
    result = torchcb.train(agent, env, options.rounds)
    print(f"{result.regret:.0f} mistakes in {result.rounds} rounds; the run is in {result.out}")
    return result.regret / result.rounds


if __name__ == "__main__":
    main()

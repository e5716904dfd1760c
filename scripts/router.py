"""Route each prompt to the cheapest model that can answer it. It needs `transformers`.

The prompts and the models are made up. Put your own calls, and your own grading, in their place.
"""

import argparse
import random

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

import torchcb

COSTS = torch.tensor([0.0, 0.15, 0.4])  # a small, a medium and a large model
#: Prompts, each with the least of the models that answers it well.
PROMPTS = {
    "Say hello to {name}.": 0,
    "Thank {name} for the {thing}.": 0,
    "Translate into French: {name} has lost the {thing} again.": 1,
    "Summarise this complaint from {name} about a broken {thing}.": 1,
    "Prove that {name} cannot split {number} {thing}s into two groups of prime size.": 2,
    "Write a Python parser for the {thing} format, with {number} unit tests.": 2,
}


class Encoder(nn.Module):
    """The mean of a sentence's token vectors. Pooling here leaves one vector to remember."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name)

    def forward(self, tokens: dict[str, torch.Tensor]) -> torch.Tensor:
        mask = tokens["attention_mask"].unsqueeze(2)
        return (self.model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)


def request(draw: random.Random) -> tuple[str, int]:
    prompt, level = draw.choice(list(PROMPTS.items()))
    name, thing = draw.choice(["Ada", "Kofi", "Mei"]), draw.choice(["invoice", "lamp", "ticket"])
    return prompt.format(name=name, thing=thing, number=draw.randrange(5, 500)), level


def main() -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=2000)
    options = parser.parse_args()

    torch.manual_seed(0)
    tokenizer, encoder = AutoTokenizer.from_pretrained(options.model), Encoder(options.model)
    scores = nn.Linear(encoder.model.config.hidden_size, len(COSTS))
    network = nn.Sequential(encoder.requires_grad_(False), scores)
    agent = torchcb.SquareCB(torchcb.oracles.Neural(network))

    draw, rewards = random.Random(0), []
    while len(rewards) < options.rounds:
        prompts, levels = zip(*(request(draw) for _ in range(8)), strict=True)
        decision = agent.act(tokenizer(list(prompts), padding=True, return_tensors="pt"))
        answered = torch.rand(8) < torch.where(decision.action >= torch.tensor(levels), 0.95, 0.1)
        agent.learn(decision, reward := answered.float() - COSTS[decision.action])
        rewards += reward.tolist()

    late = torch.tensor(rewards[len(rewards) // 2 :]).mean().item()
    print(f"The later half earned {late:.2f} a prompt. The large model alone earns 0.55.")
    return late


if __name__ == "__main__":
    main()

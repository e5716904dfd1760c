"""Recommend one of a few candidate items, by embeddings of user and item ids.

The clicks are made up: each user has a taste, and each item a genre and a price.
"""

import argparse

import torch
from torch import nn

import torchcb

CANDIDATES, GENRES, BATCH = 10, 4, 50


class TwoTowers(nn.Module):
    def __init__(self, users: int, items: int, size: int = 16) -> None:
        super().__init__()
        # With sparse gradients, a step costs the rows that it touches, however many there are.
        self.users = nn.Embedding(users, size, sparse=True)
        self.items = nn.Embedding(items, size, sparse=True)
        self.details = nn.Linear(GENRES + 1, size)
        self.bias = nn.Parameter(torch.zeros(()))
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.01)

    def forward(self, x: dict[str, torch.Tensor], items: dict[str, torch.Tensor]) -> torch.Tensor:
        user = self.users(x["user"]).unsqueeze(1)  # (B, 1, size)
        item = self.items(items["id"]) + self.details(items["details"])  # (B, K, size)
        return (user * item).sum(2) + item[..., 0] + self.bias


def main() -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=200)
    parser.add_argument("--items", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=20_000)
    options = parser.parse_args()

    torch.manual_seed(0)
    taste, genre = torch.randint(GENRES, (options.users,)), torch.randint(GENRES, (options.items,))
    price = torch.rand(options.items)
    details = torch.cat([nn.functional.one_hot(genre, GENRES), price.unsqueeze(1)], 1)
    agent = torchcb.SquareCB(torchcb.oracles.Neural(TwoTowers(options.users, options.items)))

    clicks = []
    while len(clicks) < options.rounds:
        user = torch.randint(options.users, (BATCH,))
        offered = torch.randint(options.items, (BATCH, CANDIDATES))
        decision = agent.act({"user": user}, {"id": offered, "details": details[offered]})
        item = offered[range(BATCH), decision.action]
        click = torch.rand(BATCH) < torch.where(
            genre[item] == taste[user], 0.8 - price[item] / 2, 0.05
        )
        agent.learn(decision, click)
        clicks += click.tolist()

    late = torch.tensor(clicks[len(clicks) // 2 :]).float().mean().item()
    print(f"The later half had {late:.2f} clicks a round. Choosing at random has 0.18.")
    return late


if __name__ == "__main__":
    main()

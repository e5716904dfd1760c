"""Rewards that reach the agent some rounds after their decisions."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from torchcb.agents import Agent
from torchcb.core import Decision
from torchcb.core.checks import check_count
from torchcb.core.records import is_shared
from torchcb.serving.pending import from_columns, to_columns

Columns = dict[str, Tensor]


class Delay:
    """Keeps the rewards of the latest `rounds` rounds from an agent."""

    def __init__(self, rounds: int = 0) -> None:
        self.rounds = check_count("delay", rounds, minimum=0)
        self.waiting: deque[Columns] = deque()
        self.count = 0

    def learn(self, agent: Agent, decision: Decision, reward: Tensor) -> None:
        """Take a batch, and have the agent learn from the rounds that have waited long enough."""
        if not self.rounds:
            agent.learn(decision, reward)
            return
        # Without its raw requests, a decision's columns have their encoding.
        decision = replace(decision, context=replace(decision.context, requests=None))
        self.waiting.append(to_columns(decision) | {"reward": reward})
        self.count += len(reward)
        for joined in _joined(self._due(), partial(_cat, device=agent.device)):
            reward = joined.pop("reward")
            agent.learn(from_columns(joined), reward)

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": list(_joined(self.waiting, _stored))}  # a file pays for each tensor

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.waiting = deque(state["waiting"])
        self.count = sum(len(part["reward"]) for part in self.waiting)

    def _due(self) -> list[Columns]:
        due = []
        while (excess := self.count - self.rounds) > 0:
            oldest = self.waiting.popleft()
            if excess < len(oldest["reward"]):
                self.waiting.appendleft({name: column[excess:] for name, column in oldest.items()})
            due.append({name: column[:excess] for name, column in oldest.items()})
            self.count -= len(due[-1]["reward"])
        return due


def _joined(parts: Iterable[Columns], join: Callable[[list[Tensor]], Tensor]) -> Iterator[Columns]:
    """Each run of parts with the same shapes, as one."""
    for _, alike in groupby(parts, lambda part: {name: c.shape[1:] for name, c in part.items()}):
        run = list(alike)
        yield {name: join([part[name] for part in run]) for name in run[0]}


def _cat(parts: list[Tensor], device: torch.device | str) -> Tensor:
    return torch.cat([part.to(device) for part in parts])


def _stored(parts: list[Tensor]) -> Tensor:
    """What all the rounds share, such as the vectors of the actions' names, is stored once."""
    first = parts[0][:1]
    if all(is_shared(part) and part[:1].equal(first) for part in parts):
        return first.to("cpu", copy=True).expand(sum(map(len, parts)), *first.shape[1:])
    return _cat(parts, "cpu")

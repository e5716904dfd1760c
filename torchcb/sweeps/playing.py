"""One run of a sweep, as a worker plays it."""

import pickle
import random
import sys
import time
import traceback
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchcb.core.randomness import derive_seed
from torchcb.envs import Table
from torchcb.sweeps.parts import Part
from torchcb.training.building import build, build_agent
from torchcb.training.module import BanditModule
from torchcb.training.stream import GROWTH

#: A (P, 6) array of the results' `COLUMNS`, or the traceback of a run that failed.
Ending = np.ndarray | str


@dataclass(frozen=True)
class Run:
    """All that decides a run's result. Its problem and its agent are named by their digests."""

    problem: str
    agent: str
    rounds: int
    batch_size: int | None
    delay: int
    seed: int
    device: str

    def settings(self) -> dict[str, Any]:
        """What it adds to the settings of its problem and its agent."""
        size = self.batch_size or "growing"
        return {
            "rounds": self.rounds,
            "batch_size": size,
            "delay": self.delay,
            "device": self.device,
        }


def attempt(run: Run, problem: Part, agent: Part, gpu: int = 0) -> Ending:
    """Play on one thread, so that no result depends on the number of workers."""
    try:
        torch.set_num_threads(1)
        # Forked workers would otherwise give a user's code the same draws for different seeds.
        random.seed(run.seed)
        np.random.seed(divmod(run.seed, 2**32))
        torch.manual_seed(derive_seed(run.seed, "run"))
        return _play(run, problem, agent, f"cuda:{gpu}" if run.device == "cuda" else "cpu")
    except (Exception, SystemExit):
        return traceback.format_exc()
    finally:
        sys.stdout.flush()


def _play(run: Run, problem: Part, agent: Part, device: str) -> np.ndarray:
    if isinstance(problem.payload, Table):
        env = problem.payload.shuffled(run.seed)
    else:
        env = build(pickle.loads(problem.payload), run.seed)
    assert isinstance(agent.payload, bytes)
    player = build_agent(pickle.loads(agent.payload), env.spec, run.rounds, run.seed)
    module = BanditModule(player, env, run.rounds, run.batch_size, run.delay)
    module.automatic_optimization = False
    player.to(device)
    points, due, started, totals = [], 0, time.perf_counter(), module.totals
    for rounds in module.stream:
        module.training_step(rounds)
        if (now := module.stream.position) >= due:
            due = min(now + now // GROWTH, run.rounds)
            seconds = time.perf_counter() - started
            points.append(
                (now, totals.regret, totals.reward, totals.oracle_loss, player.updates, seconds)
            )
    return np.array(points, dtype=np.float64)

"""One training run, from its first round to its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from lightning import Callback

from torchcb.agents import Agent
from torchcb.core.checks import check_number
from torchcb.envs import Environment
from torchcb.training.callbacks import (
    ActionDistribution,
    ActionShares,
    Examination,
    Hyperparameters,
    OracleLoss,
    Regret,
    Speed,
)
from torchcb.training.fitting import fit, make_trainer
from torchcb.training.folder import RunFolder, new_folder
from torchcb.training.module import BanditModule
from torchcb.training.policy_regret import PolicyRegret
from torchcb.training.recorder import Recorder
from torchcb.training.reduction_callback import ReductionState
from torchcb.training.stopping import StopOnSignal


@dataclass(frozen=True)
class Result:
    """How a run went. All but `out` is also in its result.json.

    Attributes:
        rounds: The number of rounds played.
        regret: The sum of the best allowed mean less the played action's mean.
        reward: The sum of the rewards.
        oracle_loss: The mean square loss on rows not yet learned from; None without an oracle.
        updates: The number of changes of policy.
        seconds: The time spent, over all attempts.
        out: The run's folder.
        policy_regret: The regret against the best policy of a finite class; None without one.
    """

    rounds: int
    regret: float
    reward: float
    oracle_loss: float | None
    updates: int
    seconds: float
    out: Path
    policy_regret: float | None = None


def default_callbacks() -> list[Callback]:
    """New instances of the callbacks that `train` logs with."""
    return [
        Regret(),
        PolicyRegret(),
        OracleLoss(),
        ActionDistribution(),
        ActionShares(),
        Examination(),
        Speed(),
        ReductionState(),
        Hyperparameters(),
    ]


def train(
    agent: Agent,
    env: Environment,
    rounds: int | None = None,
    out: str | PathLike[str] | None = None,
    *,
    batch_size: int | None = None,
    delay: int = 0,
    device: str | torch.device = "auto",
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
    checkpoint_every: float = 30.0,
    progress: bool = False,
    config: Mapping[str, Any] | None = None,
) -> Result:
    """Play `agent` against `env`, with a live dashboard and checkpoints in the folder `out`.

    Ctrl-C and SIGTERM take effect once the batch has ended and a checkpoint is written.

    Args:
        agent: Learns in place, and ends on the device that it came on.
        env: The problem.
        rounds: The total. By default, all of a table's, or else the agent's horizon, or 10,000.
        out: A folder that holds no other run. By default, a new one under runs/.
        batch_size: Rounds between updates. By default, 2% of the rounds so far.
        delay: A reward is learned only once this many more rounds have been played.
        device: "cpu", "cuda" or "cuda:N". By default, CUDA where there is one.
        resume: Continue from the checkpoint in `out`, if one has been written. The settings must
            be the same, but `rounds` may be larger if the agent needs no horizon.
        callbacks: Lightning callbacks to run after the default ones. One of a default's class,
            such as `Regret(every=10)`, replaces it.
        checkpoint_every: Seconds between checkpoints.
        progress: Show a progress bar.
        config: What to write to config.yaml. By default, the run's settings.
    """
    module = BanditModule(agent, env, rounds, batch_size, delay)
    module.automatic_optimization = False  # it only advances `global_step`, and takes time
    target, home = pick_device(device), agent.device
    every = check_number("checkpoint_every", checkpoint_every)
    if resume and out is None:
        raise ValueError("resume: expected out, the folder of the run to continue, got none")
    folder = RunFolder(new_folder(type(env).__name__) if out is None else Path(out).expanduser())
    given = {type(callback) for callback in callbacks}
    callbacks = [*(c for c in default_callbacks() if type(c) not in given), *callbacks]
    *_, policies = (c for c in callbacks if isinstance(c, PolicyRegret))
    recorder, stop = Recorder(module, folder, callbacks, target.type, every), StopOnSignal()
    trainer = make_trainer(target, folder.path, recorder.dashboard, [*callbacks, recorder, stop])
    with folder.claimed(resume), stop.deferring():
        if folder.checkpoint.exists():
            recorder.restore()
        folder.write_config(config or {"rounds": module.stream.rounds, **recorder.settings})
        recorder.save()
        if module.stream.position < module.stream.rounds:
            with recorder.recording(progress):
                try:
                    fit(trainer, module)
                finally:
                    agent.to(home)
        summary = recorder.summary()
        summary["policy_regret"] = policies.regret(summary["rounds"])
        if summary["rounds"] == module.stream.rounds:
            folder.write_result(summary)
    return Result(**summary, out=folder.path)


def pick_device(name: str | torch.device) -> torch.device:
    """A CPU or CUDA device: the others lack the float64 that least squares needs."""
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    wanted = {"auto": present[:2][-1], "cuda": "cuda:0"}.get(str(name), str(name))
    if wanted not in present:
        raise ValueError(
            f"device: expected auto, or one here with float64 ({', '.join(present)}), got {name}"
        )
    return torch.device(wanted)

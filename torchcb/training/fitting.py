"""The Lightning Trainer that `train` uses: one process, and silent."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException


def make_trainer(
    device: torch.device, folder: Path, logger: Logger, callbacks: list[Callback]
) -> Trainer:
    """Writes no file, so that callbacks which it cannot take are refused with nothing lost."""
    with _quiet():
        try:
            return Trainer(
                accelerator=device.type,
                devices=[device.index] if device.type == "cuda" else 1,
                plugins=[LightningEnvironment()],  # one process, also inside a SLURM or MPI job
                default_root_dir=folder,  # in a SLURM job it resumes any hpc_ckpt_* found there
                logger=logger,
                callbacks=callbacks,
                profiler=_NoProfiler(),
                max_epochs=-1,  # the stream's length is a guess if the agent moves its boundaries
                log_every_n_steps=1,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
            )
        except (MisconfigurationException, RuntimeError) as error:
            if "callback" not in str(error):
                raise
            raise ValueError(f"callbacks: {error}") from None


def fit(trainer: Trainer, module: LightningModule) -> None:
    # Lightning answers SIGTERM between batches, as StopOnSignal does, but by raising.
    with _quiet(), suppress(SIGTERMException):
        trainer.fit(module)


class _NoProfiler(PassThroughProfiler):
    """Lightning's own idle profiler makes a generator for each of a step's 25 or so hooks."""

    _idle = nullcontext()

    def profile(self, action_name: str) -> Any:
        return self._idle


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide Lightning's tips and warnings, which concern a Trainer that the user did not set up."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)

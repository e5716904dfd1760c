"""Writing to TensorBoard."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from torchcb.training.events import EventWriter

MAX_BUCKETS = 256


class Dashboard(Logger):
    """A TensorBoard logger that writes straight into a folder, from its first use on.

    Args:
        folder: Where the event file goes.
        first_round: Points from this round on, left by an earlier attempt, are to be dropped.
    """

    name = version = ""

    def __init__(self, folder: Path, first_round: int = 0) -> None:
        super().__init__()
        self.folder, self.first_round = folder, first_round

    @cached_property
    def experiment(self) -> Any:
        self.folder.mkdir(parents=True, exist_ok=True)
        return EventWriter(self.folder, self.first_round)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # One event for all the tags costs little more than one for each would.
        summary = Summary()
        for tag, value in metrics.items():
            summary.value.add(tag=tag, simple_value=value)
        self.experiment.file_writer.add_summary(summary, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        log_settings([self], params, ())


def log(loggers: Iterable[Logger], values: Mapping[str, Any], round: int) -> None:
    """Log numbers as scalars, and vectors as histograms where the logger is TensorBoard's."""
    vectors = {tag: v for tag, v in values.items() if isinstance(v, Tensor) and v.ndim}
    scalars = {tag: float(value) for tag, value in values.items() if tag not in vectors}
    for logger in loggers:
        if scalars:
            logger.log_metrics(scalars, step=round)
        if writer := _writer(logger):
            for tag, weights in vectors.items():
                _log_histogram(writer, tag, weights.numpy(force=True), round)


def log_settings(loggers: Iterable[Logger], settings: dict[str, Any], tags: Sequence[str]) -> None:
    """Fill the hyperparameter table, whose metrics follow the latest values of `tags`."""
    for logger in loggers:
        if writer := _writer(logger):
            for summary in hparams(settings, dict.fromkeys(tags, 0)):
                writer.file_writer.add_summary(summary)
        else:
            logger.log_hyperparams(settings)


def _writer(logger: Logger) -> Any:
    writer = getattr(logger, "experiment", None)
    return writer if isinstance(writer, SummaryWriter) else None


def _log_histogram(writer: Any, tag: str, weights: np.ndarray, round: int) -> None:
    """A bar centred on each index. Many indices share a bar."""
    index = np.arange(len(weights))
    starts = index[:: -(-len(weights) // MAX_BUCKETS)]
    writer.add_histogram_raw(
        tag,
        min=-0.5,
        max=len(weights) - 0.5,
        num=weights.sum(),
        sum=(weights * index).sum(),
        sum_squares=(weights * index**2).sum(),
        bucket_limits=(np.append(starts[1:], len(weights)) - 0.5).tolist(),
        bucket_counts=np.add.reduceat(weights, starts).tolist(),
        global_step=round,
    )

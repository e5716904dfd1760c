"""Writing to TensorBoard."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from torchcb.monitoring.events import EventWriter, scalars_in, write_histograms, write_scalars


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
        write_scalars(self.experiment, metrics, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        log_settings([self], params, ())


def log(loggers: Iterable[Logger], values: Mapping[str, Any], round: int) -> None:
    """Log numbers as scalars, and vectors as histograms where the logger is TensorBoard's."""
    scalars = scalars_in(values)
    for logger in loggers:
        if scalars:
            logger.log_metrics(scalars, step=round)
        if writer := _writer(logger):
            write_histograms(writer, values, round)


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

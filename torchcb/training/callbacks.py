"""The callbacks that fill the dashboard. Each skips what an agent or an environment lacks."""

import time
from typing import Any

from lightning import Callback, Trainer

from torchcb.monitoring import monitors
from torchcb.monitoring.monitor import Values, warn_on_error
from torchcb.training.dashboard import log_settings
from torchcb.training.module import BanditModule
from torchcb.training.monitor import Monitor


class Regret(monitors.Regret, Monitor):
    __doc__ = monitors.Regret.__doc__


class OracleLoss(monitors.OracleLoss, Monitor):
    __doc__ = monitors.OracleLoss.__doc__


class ActionDistribution(monitors.ActionDistribution, Monitor):
    __doc__ = monitors.ActionDistribution.__doc__


class ActionShares(monitors.ActionShares, Monitor):
    __doc__ = monitors.ActionShares.__doc__


class Examination(monitors.Examination, Monitor):
    __doc__ = monitors.Examination.__doc__


class Speed(Monitor):
    """Logs speed/rounds_per_second."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        super().on_train_start(trainer, module)
        self.mark = module.stream.position, time.perf_counter()

    def report(self, recent: Values, total: Values, module: BanditModule) -> Values:
        (before, then), self.mark = self.mark, (module.stream.position, time.perf_counter())
        return {"speed/rounds_per_second": (self.mark[0] - before) / (self.mark[1] - then)}


class Hyperparameters(Callback):
    """Logs the settings of the agent and the environment, beside the regret and the reward."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if module.stream.position == 0:
            with warn_on_error(self):
                settings = {k: v for k, v in module.settings().items() if ".spec" not in k}
                log_settings(trainer.loggers, settings, ("regret/cumulative", "reward/average"))

"""The callbacks that fill the dashboard. Each skips what an agent or an environment lacks."""

import time
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from torchcb.functional.weighting import count_allowed, gaps, masked
from torchcb.training.dashboard import log_settings
from torchcb.training.module import BanditModule, Step
from torchcb.training.monitor import Monitor, RowMonitor, Rows, Values, warn_on_error


class Regret(Monitor):
    """Logs regret/cumulative, regret/recent, reward/average and reward/recent."""

    def measure(self, step: Step, module: BanditModule) -> Values:
        return step.sums

    def report(self, recent: Values, total: Values, module: BanditModule) -> Values:
        return {
            "regret/cumulative": total["regret"],
            "regret/recent": recent["regret"],
            "reward/average": total["reward"] / module.stream.position,
            "reward/recent": recent["reward"],
        }


class OracleLoss(RowMonitor):
    """Logs the oracle's square loss on rows that it has yet to learn from.

    The tags are oracle/loss_average and oracle/loss_recent. Where the true means are known, it
    adds oracle/error_recent, the mean of E_p (prediction - mean)^2, and for SquareCB
    theory/expected_regret with the theory/lemma_2_bound that holds above it.
    """

    def measure(self, step: Step, module: BanditModule) -> Values:
        return {"loss": step.sums["loss"]} if "loss" in step.sums else {}

    def rows(self, step: Step) -> Rows:
        if "loss" not in step.sums or step.rounds.means is None:
            return {}
        probs, extras, mask = step.decision.probs, step.decision.extras, step.decision.context.mask
        # A copy, since an environment may give a view of means that it later changes.
        rows = {"probs": probs, "means": step.rounds.means.to(probs, copy=True)}
        rows |= {key: extras[key] for key in ("predictions", "scores", "gamma") if key in extras}
        return rows if mask is None else rows | {"mask": mask}

    def add_up(self, rows: Rows, module: BanditModule) -> Values:
        probs, means, mask = rows["probs"], rows["means"], rows.get("mask")
        if mask is not None:
            means = means.where(mask, 0)
        sums = {"error": (rows["predictions"] - means).square_().mul_(probs).sum()}
        if "gamma" in rows:
            regrets = gaps(means, mask) if mask is None else gaps(means, mask).where(mask, 0)
            error = (rows["scores"] - means).square_().mul_(probs).sum(1)
            gamma, others = rows["gamma"], count_allowed(probs, mask) - 1
            others = others.squeeze(1) if isinstance(others, Tensor) else others
            # The lemma says nothing of uniform play, or of the share that a floor moves to it.
            bound = 2 * others / gamma + gamma / 4 * error
            if module.agent.floor:
                bound += module.agent.floor * regrets.sum(1)
            sums["bound"] = torch.where(gamma > 0, bound, regrets.amax(1)).sum()
            sums["regret"] = regrets.mul_(probs).sum()
        return sums

    def report(self, recent: Values, total: Values, module: BanditModule) -> Values:
        values = {}
        if "loss" in recent:
            values["oracle/loss_average"] = total["loss"] / module.stream.position
            values["oracle/loss_recent"] = recent["loss"]
        if "error" in recent:
            values["oracle/error_recent"] = recent["error"]
        if "bound" in recent:
            values["theory/lemma_2_bound"] = total["bound"]
            values["theory/expected_regret"] = total["regret"]
        return values


class ActionDistribution(RowMonitor):
    """Logs recent means of the distribution that actions are drawn from.

    exploration/actions is its histogram, exploration/entropy its entropy in nats,
    exploration/mass the probability off its likeliest action, and exploration/gamma SquareCB's.
    exploration/bonus is the share of rounds in which the bonus changed the top action.
    """

    def rows(self, step: Step) -> Rows:
        probs, extras = step.decision.probs, step.decision.extras
        if probs.ndim != 2:
            return {}
        rows = {"probs": probs} | ({"gamma": extras["gamma"]} if "gamma" in extras else {})
        if {"scores", "predictions"} <= extras.keys():
            mask = step.decision.context.mask
            rows |= {name: masked(extras[name], mask) for name in ("scores", "predictions")}
        return rows

    def add_up(self, rows: Rows, module: BanditModule) -> Values:
        # Event files hold float32, in which this is several times faster.
        probs = rows["probs"].float()
        sums: Values = {
            "actions": probs.sum(0),
            "mass": len(probs) - probs.amax(1).sum(dtype=torch.float64).item(),
            "entropy": -probs.clamp_min(1e-30).log_().mul_(probs).sum().item(),
        }
        if "scores" in rows:
            scores, predictions = rows["scores"], rows["predictions"]
            # An action that is top by both measures has no gap in either.
            sums["bonus"] = (gaps(scores) + gaps(predictions)).amin(1).sign().sum()
        return sums | ({"gamma": rows["gamma"].sum()} if "gamma" in rows else {})

    def report(self, recent: Values, total: Values, module: BanditModule) -> Values:
        return {f"exploration/{name}": value for name, value in recent.items()}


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

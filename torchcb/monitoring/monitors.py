"""The monitors of runs and ledgers alike. Each skips what an agent or an environment lacks."""

from collections import Counter

import torch
from torch import Tensor

from torchcb.core import Decision
from torchcb.functional.weighting import count_allowed, gaps, masked
from torchcb.monitoring.monitor import Monitor, Played, Player, RowMonitor, Rows, Values

#: The most actions that get a chart each, and the most characters of a name in its title.
MAX_NAMES, MAX_CHARACTERS = 128, 100
#: Where more actions than this were played, a newcomer needs a share of one in so many.
CROWD = 32


def oracle_loss(decision: Decision, reward: Tensor) -> dict[str, float]:
    """The sum of the square errors as "loss", if there were predictions. A slate has their mean."""
    if (predictions := decision.extras.get("predictions")) is None:
        return {}
    index = decision.extras.get("cell", decision.action).view(len(decision), -1)
    error = predictions.gather(1, index).cpu().flatten() - reward.cpu().flatten()
    return {"loss": error.nan_to_num().square().sum().item() / index.shape[1]}


class Regret(Monitor):
    """Logs regret/cumulative, regret/recent, reward/average and reward/recent.

    TensorBoard opens on the first tags by name, so at_a_glance/ repeats two of them.
    """

    def measure(self, step: Played, module: Player) -> Values:
        return step.sums

    def report(self, recent: Values, total: Values, module: Player) -> Values:
        values = {
            "reward/average": total["reward"] / (self.logged - self.first),
            "reward/recent": recent["reward"],
            "at_a_glance/reward": recent["reward"],
        }
        if "regret" in total:
            values["regret/cumulative"] = values["at_a_glance/regret"] = total["regret"]
            values["regret/recent"] = recent["regret"]
        return values


class OracleLoss(RowMonitor):
    """Logs the oracle's square loss on rows that it has yet to learn from.

    The tags are oracle/loss_average and oracle/loss_recent. Where the true means are known, it
    adds oracle/error_recent, the mean of E_p (prediction - mean)^2, and for SquareCB
    theory/expected_regret with the theory/lemma_2_bound that holds above it.
    """

    def measure(self, step: Played, module: Player) -> Values:
        return {"loss": step.sums["loss"]} if "loss" in step.sums else {}

    def rows(self, step: Played) -> Rows:
        if "loss" not in step.sums or step.rounds is None or step.rounds.means is None:
            return {}
        if step.decision.slots or "cell" in step.decision.extras:
            return {}
        probs, extras, mask = step.decision.probs, step.decision.extras, step.decision.context.mask
        # A copy, since an environment may give a view of means that it later changes.
        rows = {"probs": probs, "means": step.rounds.means.to(probs, copy=True)}
        rows |= {key: extras[key] for key in ("predictions", "scores", "gamma") if key in extras}
        return rows if mask is None else rows | {"mask": mask}

    def add_up(self, rows: Rows, module: Player) -> Values:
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

    def report(self, recent: Values, total: Values, module: Player) -> Values:
        values = {}
        if "loss" in recent:
            values["oracle/loss_average"] = total["loss"] / (self.logged - self.first)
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
    Of a slate, it shows the first place.
    """

    def rows(self, step: Played) -> Rows:
        probs, extras = step.decision.probs, step.decision.extras
        probs = probs[:, 0] if step.decision.slots else probs
        if probs.ndim != 2:
            return {}
        rows = {"probs": probs} | ({"gamma": extras["gamma"]} if "gamma" in extras else {})
        if {"scores", "predictions"} <= extras.keys():
            mask = step.decision.context.mask
            rows |= {name: masked(extras[name], mask) for name in ("scores", "predictions")}
        return rows

    def add_up(self, rows: Rows, module: Player) -> Values:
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

    def report(self, recent: Values, total: Values, module: Player) -> Values:
        return {f"exploration/{name}": value for name, value in recent.items()}


class ActionShares(Monitor):
    """Logs share/NAME, the share of the recent rounds in which each named action was played.

    Where actions are many, or come and go, the rarely played ones add up in shares_elsewhere.
    """

    def begin_at(self, round: int) -> None:
        super().begin_at(round)
        self.shown: set[str] = set()

    def measure(self, step: Played, module: Player) -> Values:
        decision, schema = step.decision.places(), module.agent.schema
        if decision.context.requests is not None:
            return Counter(map(str, decision.names))
        if not (schema and schema.actions) or decision.action.ndim != 1:
            return {}
        plays = decision.action.bincount().tolist()
        return {name: count for name, count in zip(schema.actions, plays, strict=False) if count}

    def report(self, recent: Values, total: Values, module: Player) -> Values:
        total.clear()  # it would grow with every name
        for name, share in Counter(recent).most_common(CROWD):
            if len(self.shown) < MAX_NAMES and (len(recent) <= CROWD or share >= 1 / CROWD):
                self.shown.add(name)
        values: Values = dict.fromkeys(map(_tag, self.shown), 0.0)
        for name, share in recent.items():
            tag = _tag(name) if name in self.shown else "shares_elsewhere"
            values[tag] = values.get(tag, 0.0) + share
        return values

    def state_dict(self) -> Values:
        return super().state_dict() | {"shown": sorted(self.shown)}

    def load_state_dict(self, state_dict: Values) -> None:
        super().load_state_dict(state_dict)
        self.shown = set(state_dict["shown"])


class Examination(Monitor):
    """Logs examination/place_N, how often each place of a slate is looked at, as it is learned."""

    def report(self, recent: Values, total: Values, module: Player) -> Values:
        examination = getattr(module.agent, "examination", None)
        rates = examination.rates[:MAX_NAMES].tolist() if examination else []
        return {f"examination/place_{place}": rate for place, rate in enumerate(rates)}


def _tag(name: str) -> str:
    """A tag is UTF-8, which half an emoji is not."""
    return "share/" + name[:MAX_CHARACTERS].encode(errors="backslashreplace").decode()

"""The callback that measures regret against the best policy of a finite class."""

import torch

from torchcb.agents import PolicyClass
from torchcb.core import pick
from torchcb.monitoring.monitor import Values
from torchcb.training.module import BanditModule, Step
from torchcb.training.monitor import Monitor


class PolicyRegret(Monitor):
    """Logs regret/best_policy: what a class's best policy would have earned, less the agent's.

    The best is the best in hindsight on the rounds so far. Both sides are counted in true means
    where the environment knows them, and otherwise in rewards. It can be negative.

    Args:
        policies: The class. By default, the agent's `policy_class`.
        every: As for `Monitor`.
    """

    def __init__(self, policies: PolicyClass | None = None, every: int | None = None) -> None:
        super().__init__(every)
        if not isinstance(policies, PolicyClass | None):
            raise ValueError(f"policies: expected a PolicyClass, got {policies!r:.60}")
        self.policies = policies

    def measure(self, step: Step, module: BanditModule) -> Values:
        policies = getattr(module.agent, "policy_class", None)
        policies = policies if self.policies is None else self.policies.to(module.agent.device)
        if policies is None or step.decision.slots or step.decision.action.is_floating_point():
            return {}
        rounds, decision = step.rounds, step.decision
        means = (rounds.rewards if rounds.means is None else rounds.means).to(decision.probs)
        leads = means - pick(means, decision.action).unsqueeze(1)
        if (mask := decision.context.mask) is not None:
            leads = leads.where(mask, 0)
        sums = policies.earnings(decision.context, leads.unsqueeze(2))
        return {"leads": sums.squeeze(1), "rounds": len(rounds)}

    def report(self, recent: Values, total: Values, module: BanditModule) -> Values:
        regret = self.regret(module.stream.position)
        return {} if regret is None else {"regret/best_policy": regret}

    def regret(self, rounds: int) -> float | None:
        """The regret over a run of `rounds`; None unless every one of them was measured."""
        parts = [part for part in (self.total, self.recent) if part]
        if not parts or sum(part["rounds"] for part in parts) != rounds:
            return None
        return torch.stack([part["leads"] for part in parts]).sum(0).max().item()

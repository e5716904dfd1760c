"""The callback that logs what a reduction's learner is doing."""

from torchcb.monitoring.monitor import Values
from torchcb.reduction.base import BaseReduction
from torchcb.training.module import BanditModule
from torchcb.training.monitor import Monitor


class ReductionState(Monitor):
    """Logs a reduction's `diagnostics` under reduction/, and nothing for other agents.

    All have switches and unused_rewards, and the built-in learners a confidence width.
    Elimination adds active_arms, misspecification and max_leverage, and COBE corruption.
    """

    def report(self, recent: Values, total: Values, module: BanditModule) -> Values:
        if not isinstance(module.agent, BaseReduction):
            return {}
        return {f"reduction/{name}": value for name, value in module.agent.diagnostics().items()}

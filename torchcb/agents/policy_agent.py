"""What the agents over a classification oracle share."""

from torch import Tensor, nn

from torchcb.agents.base import Agent
from torchcb.agents.classifiers import Enumeration, classifier_for
from torchcb.agents.fences import Fences
from torchcb.agents.policies import PolicyClass
from torchcb.core import Decision, Spec
from torchcb.core.checks import check_number
from torchcb.oracles.base import require_scorable

Policies = PolicyClass | nn.Module | int | None


class PolicyAgent(Agent):
    """An agent over a classification oracle.

    Attributes:
        policy_class: A finite class's policies, which `PolicyRegret` measures against; or None.
    """

    policy_class: PolicyClass | None

    def __init__(self, spec: Spec, policies: Policies, lr: float, floor: float, seed: int) -> None:
        require_scorable(type(self).__name__, spec)
        super().__init__(spec, seed, floor)
        self.fences = Fences()
        self.lr = check_number("lr", lr, above=True)
        self.classifier = classifier_for(policies, spec, self.lr, seed)
        finite = self.classifier.policies if isinstance(self.classifier, Enumeration) else None
        vars(self).update(policies=policies, policy_class=finite)  # held by the classifier

    def update(self, decision: Decision, reward: Tensor) -> bool | None:
        self.classifier.update(decision, reward)
        return None

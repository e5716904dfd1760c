"""A linear problem whose action set is a product of one small set for each coordinate."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchcb.core import Context, Spec, generator
from torchcb.core.checks import check_count, check_number, check_shape
from torchcb.core.inputs import check_action
from torchcb.envs.base import Outcome, Rounds, Simulation


class Product(Simulation):
    """An action picks one of m random values for each of d coordinates, and pays <a, theta>.

    Each coordinate has its own hidden centre. `Rounds.means` and `Rounds.rewards` are (B, d, m):
    what each choice adds to the total.

    Args:
        features: d, the number of coordinates.
        actions: m, the number of choices for each.
        noise: The standard deviation of the Gaussian noise.
        seed: Fixes the problem and its rounds.
    """

    def __init__(
        self, features: int = 10, actions: int = 3, noise: float = 0.5, seed: int = 0
    ) -> None:
        self.features = check_count("features", features)
        self.actions = check_count("actions", actions)
        super().__init__(Spec(0, actions, coordinates=features), seed)
        self.noise = check_number("noise", noise)
        theta, centres = torch.randn(2, features, generator=generator(seed, "theta"), device="cpu")
        self.theta, self.centres = normalize(theta, dim=0), centres.tanh()

    def sample(self, count: int, stream: torch.Generator) -> Rounds:
        offsets = 2 * torch.rand(count, self.features, self.actions, generator=stream) - 1
        choices = (0.2 * self.centres[:, None] + 0.8 * offsets) / self.features**0.5
        means = choices * self.theta[:, None]
        noise = self.noise / self.features * torch.randn(count, 1, 1, generator=stream)
        return Rounds(Context(choices=choices), means + noise, means)

    def play(self, rounds: Rounds, action: Tensor) -> Outcome:
        """Pay the (B, d) actions."""
        assert rounds.means is not None
        check_shape("action", action, (len(rounds), self.features))
        check_action(action.flatten(), action.numel(), self.actions)
        chosen = action.to(rounds.means.device).unsqueeze(2)
        regret = rounds.means.amax(2, keepdim=True) - rounds.means.gather(2, chosen)
        reward = rounds.rewards.gather(2, chosen)
        return Outcome(reward.double().sum((1, 2)), regret.double().sum((1, 2)))

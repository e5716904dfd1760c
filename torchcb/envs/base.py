"""The interface of an environment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchcb.core import Context, Spec, Stateful, TensorDict, generator, pick, seeded
from torchcb.core.checks import check_finite, check_rows, check_seed, check_shape
from torchcb.core.inputs import check_action
from torchcb.core.memory import check_memory
from torchcb.core.records import move, take
from torchcb.data import Schema
from torchcb.functional.weighting import masked


@dataclass(eq=False)
class Rounds:
    """B rounds, before they are played. An agent is shown the context alone.

    Attributes:
        context: What the agent sees.
        rewards: (B, K) what each action would pay. For an interval of actions, this and `means`
            hold whatever the environment's own `play` needs.
        means: (B, K) the true mean rewards, where they are known.
    """

    context: Context
    rewards: Tensor
    means: Tensor | None = None

    def __len__(self) -> int:
        return len(self.context)

    def __getitem__(self, rows: slice) -> "Rounds":
        return Rounds(self.context[rows], self.rewards[rows], take(self.means, rows))

    def to(self, device: torch.device | str) -> "Rounds":
        return Rounds(self.context.to(device), self.rewards.to(device), move(self.means, device))


@dataclass(eq=False)
class Outcome:
    """What B played rounds gave.

    Attributes:
        reward: (B,) the rewards, for the agent; (B, m) for slates.
        regret: (B,) the best allowed mean less the played action's mean, for the record.
    """

    reward: Tensor
    regret: Tensor


class Environment(Stateful):
    """A numbered sequence of rounds. Subclasses set `spec` and write `draw`.

    One that reacts to what is played overrides `play`, and keeps its memory in its state.

    Attributes:
        spec: The problem's shape.
        length: The number of rounds there are, or None if they never end.
        checksum: Identifies its data, if it has any, so that a run never resumes on other data.
        schema: How its raw rows are encoded, if it has any. An agent that trains on it keeps that.
        slots: The number of places, if each round is a slate.
    """

    spec: Spec
    length: int | None = None
    checksum: str | None = None
    schema: Schema | None = None
    slots: int | None = None

    def draw(self, start: int, stop: int) -> Rounds:
        """Rounds `start` to `stop - 1`, the same in whatever batches they are drawn."""
        raise NotImplementedError(f"{type(self).__name__} must define draw(start, stop)")

    def play(self, rounds: Rounds, action: Tensor) -> Outcome:
        """Pay the (B,) actions. Where means are unknown, regret is counted on the rewards."""
        values = rounds.rewards if rounds.means is None else rounds.means
        check_shape("rewards", rounds.rewards, (len(rounds), self.spec.actions or "K"))
        check_shape("means", values, rounds.rewards.shape)
        action = action.to(values.device)
        if self.slots:
            return self._play_slates(rounds, values, action)
        check_action(action, len(rounds), values.shape[1])
        if (mask := rounds.context.mask) is not None:
            check_rows("action", action, pick(mask, action), "an allowed action")
            values = values.double().where(mask, -torch.inf)
        reward = pick(rounds.rewards, action).double()
        played = reward if rounds.means is None else pick(values, action)
        regret = values.amax(1).double().sub_(played)
        check_finite("the environment's rewards and means", regret)
        return Outcome(reward, regret)

    def _play_slates(self, rounds: Rounds, values: Tensor, action: Tensor) -> Outcome:
        """Each place pays its action's reward. The best slate has the m best actions."""
        played, best = slate_values(values, rounds.context.mask, action, self.slots or 1)
        regret = (best - played).sum(1).clamp_min(0)
        check_finite("the environment's rewards and means", regret)
        return Outcome(rounds.rewards.gather(1, action).double(), regret)


def slate_values(
    values: Tensor, mask: Tensor | None, action: Tensor, slots: int
) -> tuple[Tensor, Tensor]:
    """Of (B, K) values, those of the checked (B, m) slates, and the m highest that are allowed."""
    check_shape("action", action, (len(values), slots))
    check_action(action.flatten(), action.numel(), values.shape[1])
    check_rows("action", action, (action.sort(1).values.diff() > 0).all(1), "different actions")
    if mask is not None:
        check_rows("action", action, mask.gather(1, action), "an allowed action")
    values = masked(values, mask)
    return values.gather(1, action), values.topk(slots).values


class Simulation(Environment):
    """An endless environment of independent rounds. Subclasses write `sample`.

    Rounds are sampled in fixed blocks, each from its own seed, so batching cannot change them.

    Args:
        spec: The problem's shape.
        seed: Fixes the rounds.
    """

    unsaved = ("_block",)

    def __init__(self, spec: Spec, seed: int = 0) -> None:
        super().__init__()
        self.spec, self.seed = spec, check_seed(seed)
        self._check_size("spec", 1)
        self._block: tuple[int, Rounds] | None = None

    def sample(self, count: int, stream: torch.Generator) -> Rounds:
        """`count` new rounds on the CPU, drawn from `stream`."""
        raise NotImplementedError(f"{type(self).__name__} must define sample(count, stream)")

    def draw(self, start: int, stop: int) -> Rounds:
        if not 0 <= start < stop:
            raise ValueError(f"start, stop: expected 0 <= start < stop, got {start}, {stop}")
        self._check_size("start, stop", stop - start)
        size = max(1, min(4096, 2**20 // self.spec.round_size))
        pieces = [
            self._sampled(index, size)[max(start - index * size, 0) : stop - index * size]
            for index in range(start // size, (stop - 1) // size + 1)
        ]
        parts = {
            name: _join([getattr(piece.context, name) for piece in pieces])
            for name in pieces[0].context.tensors()
        }
        return Rounds(
            replace(Context(**parts), round=torch.arange(start, stop, device="cpu")),
            _join([piece.rewards for piece in pieces]),
            _join([piece.means for piece in pieces]),
        )

    def _check_size(self, name: str, rounds: int) -> None:
        entries = self.spec.round_size  # each is sampled, then copied, with a reward and a mean
        check_memory(name, f"{rounds:,} x {entries:,} numbers of rounds", 16 * rounds * entries)

    def _sampled(self, index: int, size: int) -> Rounds:
        if self._block is None or self._block[0] != index:
            with seeded(self.seed, "sample", index), torch.device("cpu"):
                rounds = self.sample(size, generator(self.seed, "rounds", index))
            if len(rounds) != size:
                raise ValueError(f"sample: expected {size} rounds, got {len(rounds)}")
            self._block = index, rounds
        return self._block[1]


def _join(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], TensorDict):
        return TensorDict(
            {name: _join([part[name] for part in parts]) for name in parts[0].tensors}
        )
    return None if parts[0] is None else torch.cat(list(parts))

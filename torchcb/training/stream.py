"""An environment's rounds, in batches that grow with experience."""

from collections.abc import Callable, Iterator
from typing import Any

from torchcb.core.checks import check_count
from torchcb.envs import Environment, Rounds

#: By default a batch is 1/50 of the rounds so far, up to a cap that bounds memory.
GROWTH = 50
MAX_ROUNDS = 2**14
MAX_ENTRIES = 2**21
ENDLESS_DEFAULT = 10_000


def count_rounds(env: Environment, rounds: int | None) -> int:
    """The rounds asked for, if the environment has them. By default, all that it has."""
    if rounds is None:
        return env.length or ENDLESS_DEFAULT
    if check_count("rounds", rounds) > (env.length or rounds):
        raise ValueError(
            f"rounds: expected at most the {env.length:,} that the environment has, got "
            f"{rounds:,}; to play a table's rows again, ask for more passes"
        )
    return int(rounds)


class RoundStream:
    """A resumable iterable of `Rounds`, for Lightning to use as its training data.

    Args:
        env: Where the rounds come from. Its state is part of the stream's.
        rounds: The total. By default, all of a table's, or 10,000 of an endless environment's.
        batch_size: Rounds in a batch. By default, 2% of the rounds so far.
        boundary: Gives the next round at which a batch must end, if there is one.
    """

    def __init__(
        self,
        env: Environment,
        rounds: int | None = None,
        batch_size: int | None = None,
        boundary: Callable[[int], int | None] | None = None,
    ) -> None:
        if not isinstance(env, Environment):
            raise ValueError(f"env: expected a torchcb.envs.Environment, got {env!r:.60}")
        self.env, self.boundary = env, boundary
        self.rounds = count_rounds(env, rounds)
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self.cap = max(1, min(MAX_ROUNDS, MAX_ENTRIES // env.spec.round_size))
        self.position = self.batches = 0

    def batch_end(self, start: int) -> int:
        """Where the batch that begins at round `start` ends."""
        size = self.batch_size or max(1, min(start // GROWTH, self.cap))
        boundary = self.boundary and self.boundary(start)
        if boundary is not None and boundary <= start:
            raise ValueError(f"next_boundary: expected a round after {start}, got {boundary}")
        return min(start + size, self.rounds, boundary or self.rounds)

    def __iter__(self) -> Iterator[Rounds]:
        while self.position < self.rounds:
            start, stop = self.position, self.batch_end(self.position)
            rounds = self.env.draw(start, stop)
            if len(rounds) != stop - start:
                raise ValueError(f"draw({start}, {stop}): got {len(rounds)} rounds")
            self.position, self.batches = stop, self.batches + 1
            yield rounds

    def __len__(self) -> int:
        # Without a length Lightning fetches a batch ahead, and a checkpoint would skip it.
        count, start = self.batches, self.position
        while start < self.rounds:
            count, start = count + 1, self.batch_end(start)
        return count

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "batches": self.batches, "env": self.env.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env.load_state_dict(state["env"])
        self.position, self.batches = state["position"], state["batches"]

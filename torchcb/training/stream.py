"""An environment's rounds, in batches that grow with experience."""

from collections.abc import Callable, Iterator
from typing import Any

from torchcb.core.checks import check_count
from torchcb.core.memory import check_memory
from torchcb.envs import Environment, Rounds

#: By default a batch is 1/50 of the rounds so far, up to a cap that bounds memory.
GROWTH = 50
MAX_ROUNDS = 2**14
MAX_ENTRIES = 2**21
ENDLESS_DEFAULT = 10_000
#: Beyond this, float64 can no longer count rounds one by one.
LONGEST = 2**53
#: What playing takes for each entry of a round: about eight working copies, in float64.
ENTRY_BYTES = 64


def count_rounds(env: Environment, rounds: int | None) -> int:
    """The rounds asked for, if the environment has them. By default, all that it has."""
    if rounds is None:
        return env.length or ENDLESS_DEFAULT
    if check_count("rounds", rounds) > (env.length or rounds):
        raise ValueError(
            f"rounds: expected at most the {env.length:,} that the environment has, got "
            f"{rounds:,}; to play a table's rows again, ask for more passes"
        )
    if rounds > LONGEST:
        raise ValueError(f"rounds: expected at most {LONGEST:,}, got {rounds:,}")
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
        self._counted = (-1, 0)
        if self.batch_size:
            self.check_fits("batch_size", self.batch_size)

    def check_fits(self, name: str, count: int) -> None:
        """Refuse the option `name` if the `count` rounds that it holds at once would not fit."""
        count, size = min(count, self.rounds), self.env.spec.round_size
        request = f"{count:,} rounds of {size:,} numbers each"
        check_memory(name, request, count * size * ENTRY_BYTES, f"choose a smaller {name}")

    def batch_end(self, start: int) -> int:
        """Where the batch that begins at round `start` ends."""
        return min(start + self._size(start), self._limit(start))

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
        if self._counted[0] != self.position:
            self._counted = self.position, self._count_batches(self.position)
        return self.batches + self._counted[1]

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "batches": self.batches, "env": self.env.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env.load_state_dict(state["env"])
        self.position, self.batches = state["position"], state["batches"]
        self._counted = (-1, 0)

    def _size(self, start: int) -> int:
        return self.batch_size or max(1, min(start // GROWTH, self.cap))

    def _limit(self, start: int) -> int:
        """The first round after `start` at which a batch must end."""
        boundary = self.boundary and self.boundary(start)
        if boundary is not None and boundary <= start:
            raise ValueError(f"next_boundary: expected a round after {start}, got {boundary}")
        return min(self.rounds, boundary or self.rounds)

    def _count_batches(self, start: int) -> int:
        """The batches from `start` on. Once they stop growing, a whole phase is one division."""
        count = 0
        while start < self.rounds:
            size = self._size(start)
            stop = self._limit(start) if size == self._size(self.rounds) else self.batch_end(start)
            count, start = count + -(-(stop - start) // size), stop
        return count

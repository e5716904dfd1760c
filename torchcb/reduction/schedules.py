"""When epochs, phases and batches end, and how well g is known by then."""

import itertools
import math

from torchcb.reduction.learner import VACUOUS


def count_doublings(horizon: int | None) -> int:
    """The number of epochs 1, 1, 2, 4, ... in a run. Without a horizon, more than any run has."""
    return 64 if horizon is None else (horizon - 1).bit_length() + 1


def next_epoch(round: int) -> int:
    """The first power of 2 after `round`."""
    return 1 << round.bit_length()


def first_phase(features: int) -> int:
    """ceil(4 d log log d) + 16, the length of phased elimination's first phase."""
    return 16 + (math.ceil(4 * features * math.log(math.log(features))) if features > 2 else 0)


def next_phase(round: int, features: int) -> int:
    """The first end of a phase after `round`, if phases double afresh in each epoch."""
    start, first = next_epoch(round) // 2, first_phase(features)
    phases = ((round - start) // first + 1).bit_length()
    return min(start + first * (2**phases - 1), next_epoch(round))


def estimation_error(contexts: float, arms: int, epochs: int, delta: float) -> float:
    """sqrt(2 log(2 M N / delta) / n), or `VACUOUS` if that is less.

    With probability 1 - delta, it bounds |<estimated g(theta) - g(theta), theta*>| for all N
    parameters in all M epochs, by Hoeffding's inequality on n contexts.
    """
    if not contexts:
        return VACUOUS
    return min(VACUOUS, math.sqrt(2 * math.log(2 * epochs * arms / delta) / contexts))


def count_batches(horizon: int) -> int:
    """About 2 log2 log2 T, and even: 8 from T = 2,546 to 6.5 million."""
    return 2 * max(1, round(math.log2(math.log2(max(horizon, 2)))))


def paired_grid(horizon: int, batches: int) -> list[int]:
    """The ends of Algorithm 3's batches. Each length u_j = q sqrt(u_(j-1)) is used twice.

    u_1 = q, and the last pair would fill the horizon alone. The grid is cut off there.
    """
    levels = (batches + 1) // 2
    q = (horizon / (2 - batches % 2)) ** (1 / (2 - 2 ** (1 - levels)))
    lengths = [math.ceil(q ** (2 - 2 ** -(index // 2))) for index in range(batches)]
    return [*(end for end in itertools.accumulate(lengths[:-1]) if end < horizon), horizon]


def geometric_grid(horizon: int, batches: int, first: int) -> list[int]:
    """The ends of at most `batches` batches, which grow by one factor from `first` to T."""
    first = min(first, math.ceil(horizon / batches))
    ends = {round(first * (horizon / first) ** (m / (batches - 1))) for m in range(batches - 1)}
    return sorted(ends | {horizon})

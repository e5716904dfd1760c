"""Tell a log that an agent has learned from apart from one whose rows match its own by chance.

Rows with few features are often equal, so a match alone proves nothing. Each test here gives the
logarithm of an e-value: on a log of new rows, that exceeds c with probability at most about 1 / c.
"""

import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchcb.agents import Agent
from torchcb.agents.continuous import offering_played
from torchcb.agents.sketch import (
    CONTEXT_MASK,
    RowSketch,
    as_batch,
    hash_roughly,
    hash_rows,
    with_outcome,
)
from torchcb.core import generator
from torchcb.logs.dropped import shares_of
from torchcb.logs.log import Log
from torchcb.logs.views import readings

#: The e-value at which matching rows are taken for learned ones. The bound is loose for them.
ROW_EVIDENCE = 1e3
#: That for the tests whose bound is tight, which every log with few features faces.
LOG_EVIDENCE = 1e6
#: The most rows in a run, and how many runs of the sample are looked for besides the latest rows.
RUN, RUNS = 128, 8


def refuse_learned_rows(agent: Agent, log: Log) -> None:
    """Refuse a log, read under the agent's schema, if the agent has learned from rows of it."""
    with agent.mutex:
        sketch = copy.deepcopy(agent.row_sketch).cpu()
    if sketch.rows and any(_has_learned(sketch, reading) for reading in readings(log)):
        raise ValueError(
            "log: the agent has learned from some of these rows, so it would look better than it "
            "is. Evaluate an agent that has not with progressive=True (--progressive), which "
            "scores each row before it is learned; or teach one the first part of log.split(), "
            "and evaluate it on the second. If these rows are new and only repeat earlier ones, "
            "as a returning user's may, pass held_out=True (--held-out)"
        )


def _has_learned(sketch: RowSketch, log: Log) -> bool:
    keys, rough, action = (torch.cat(tiles) for tiles in zip(*_hashes(log), strict=True))
    # A ledger logs rows in the order that it learns them, and a warm start learns in time order.
    in_time = log.time_order()
    orders: list[Tensor | slice] = [slice(None)] if in_time is None else [slice(None), in_time]
    if log.copies is not None:
        rows = torch.arange(len(log), device="cpu")[orders[-1]]
        orders.insert(0, rows.repeat_interleave(log.copies[rows]))
    propensity, contexts = torch.as_tensor(log.propensity), keys & CONTEXT_MASK
    if log.interval:  # a density does not bound the chance of a match
        propensity = torch.ones_like(propensity)
    if log.pdrop is not None:  # among the rows that were kept, an action has other chances
        propensity = (propensity / shares_of(log.pdrop)).clamp(max=1)
    groups, last = [contexts] if log.cluster is None else [contexts, log.cluster], orders[-1]
    kept = max(_kept_share(group[last], action[last], propensity[last]) for group in groups)

    known, chance = torch.cat([sketch.sample, sketch.latest]).unique(), propensity.clamp(min=kept)
    by_row = matching_rows(known, keys, action, chance)
    if len(sketch.rough):
        by_row = max(by_row, matching_rows(sketch.rough.unique(), rough, action, chance))
    runs = [(part[:RUN], sketch.stride) for part in sketch.sample.chunk(RUNS)]
    runs.append((sketch.latest[-RUN:], 1))
    if kept and len(keys) <= sketch.rows:  # rare rewards say too little in a short run
        runs.append((sketch.sample, sketch.stride))
    by_log = [
        matching_counts(sketch.sample, keys),
        matching_rewards(sketch.sample, keys, action, log.reward),
    ]
    for order in orders:
        rows = keys[order]
        chance = _chance_in_turn(rows, log.reward[order]) if kept else propensity[order]
        by_log += [matching_run(*run, rows, chance) for run in runs]
    return by_row > math.log(ROW_EVIDENCE) or max(by_log) > math.log(LOG_EVIDENCE)


def _kept_share(group: Tensor, action: Tensor, propensity: Tensor) -> float:
    """The share of rows with the action of their group's last row; 0 if fresh draws explain it.

    Where a user keeps one action, or a period does, a matching action says that much less.
    """
    group, order = group.sort(stable=True)
    follows = group.diff() == 0
    kept = (action[order].diff() == 0)[follows]
    evidence = _bet(kept / propensity[order][1:][follows])
    return kept.double().mean().item() if evidence > math.log(ROW_EVIDENCE) else 0.0


def _chance_in_turn(keys: Tensor, reward: Tensor) -> Tensor:
    """(n,) how often the log has each row's context and reward, after the context before it."""
    before = keys.roll(1) & CONTEXT_MASK
    pairs = with_outcome(keys, torch.zeros_like(keys), reward) + before
    return _copies(pairs) / _copies(before)


def matching_rows(known: Tensor, keys: Tensor, action: Tensor, propensity: Tensor) -> float:
    """Evidence from known rows that are in the log, against those whose context alone is.

    If the log is new, and n of its rows have a known row's context, then one of them has its
    action too with probability at most n p, for the propensity p. If m do, and d of those share
    their reward with another, then by Good and Turing's estimate one has its reward too with
    probability about d / m. So it matches with probability at most

        q = min(1, n p) min(1, (sqrt(d) + 5)^2 / m)

    where the 5 covers the error in d. Seen from the log's side, a row whose context is known
    just once matches with probability at most q = p. On each side a match pays 1 / q, and the
    larger of the two sides' evidence counts.

    Args:
        known: The different hashes that an agent has, sorted.
        keys: (n,) those of the log's rows.
        action: (n,) their actions.
        propensity: (n,) their propensities.
    """
    contexts, context_of_known = (known & CONTEXT_MASK).unique(return_inverse=True)
    context, has_context = _find(keys & CONTEXT_MASK, contexts)
    context, keys, action, propensity = (
        part[has_context] for part in (context, keys, action, propensity)
    )
    if not len(keys):
        return 0.0
    n = context.bincount(minlength=len(contexts))
    _, group, m = (action * len(contexts) + context).unique(return_inverse=True, return_counts=True)
    d = group.bincount((_copies(keys) > 1).double())
    p = group.bincount(propensity) / m
    q = (n[context] * p[group]).clamp(max=1) * ((d.sqrt() + 5).square() / m).clamp(max=1)[group]

    row, matches = _find(keys, known)
    payoff = q.new_zeros(len(known)).index_put_((row[matches],), 1 / q[matches])
    known_once = (context_of_known.bincount() == 1)[context]
    return max(_bet(payoff[n[context_of_known] > 0]), _bet((matches / propensity)[known_once]))


def matching_run(run: Tensor, stride: int, keys: Tensor, chance: Tensor) -> float:
    """Evidence from a run of hashes that the log has once, in the same order and `stride` apart.

    If each new row has at most this `chance` to be what it is, such as its propensity, then they
    make the run in one of n places with probability at most n prod(chance).
    """
    places = max(len(keys) - stride * (len(run) - 1), 0)
    starts = (keys[:places] == run[0]).nonzero().squeeze(1)
    for step, key in enumerate(run):
        starts = starts[keys[starts + step * stride] == key]
        if not len(starts):
            return 0.0
    if len(starts) > 1:  # rows that repeat in a cycle were not drawn at random
        return 0.0
    return -chance[int(starts) :: stride][: len(run)].log().sum().item() - math.log(places)


def matching_rewards(sample: Tensor, keys: Tensor, action: Tensor, reward: Tensor) -> float:
    """Evidence from known contexts whose rewards are the known ones, whenever their actions are.

    That is a log made by drawing new actions for the rows of a table. Each row's reward is set
    against that of another row with its action: if it is new, either is as likely to match.

    Rewards also match where contexts recur and decide them. But if the log's m rows and the
    sample's n have one source, and t contexts are in the log twice, then by Good and Turing's
    estimate at most 2 t n / m of those that are in it once are known. Only far more count.
    """
    copies = _copies(contexts := keys & CONTEXT_MASK)
    lone = (copies == 1) & torch.isin(contexts, sample & CONTEXT_MASK)
    twice = ((copies == 2).sum() / 2).sqrt().add(2).square()  # with room for its error
    if lone.sum() <= 4 * twice * len(sample) / len(keys):
        return 0.0
    rows = lone.nonzero().squeeze(1)
    rows = rows[torch.randperm(len(rows), generator=generator(0, "swap"), device="cpu")]
    rows = rows[action[rows].argsort(stable=True)]
    swapped = with_outcome(keys[rows], action[rows], reward[rows].roll(1))
    own, other = (torch.isin(hashes, sample).double() for hashes in (keys[rows], swapped))
    return _bet(1 + own - other)


def matching_counts(sample: Tensor, keys: Tensor) -> float:
    """Evidence from a log that has just the sampled rows, each as often, in any order.

    New rows have these counts with at most the multinomial probability at their own frequencies.
    """
    if len(keys) != len(sample) or not torch.equal(keys.sort().values, sample.sort().values):
        return 0.0
    n, counts = len(keys), keys.unique(return_counts=True)[1].double()
    return ((counts + 1).lgamma() - counts * (counts / n).log()).sum().item() - math.lgamma(n + 1)


def _hashes(log: Log) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The exact and the rough hashes of each tile, and what its actions are known by."""
    for _, part in log.tiles():
        context, action = part.context, part.action
        if part.interval:
            context, action = (
                offering_played(context, action, part.interval),
                context.round * 0,
            )
        rows = as_batch(context, action, part.reward)
        yield hash_rows(*rows), hash_roughly(*rows), rows[2]


def _copies(values: Tensor) -> Tensor:
    """(n,) how many of the values equal each one, in float64."""
    _, index, counts = values.unique(return_inverse=True, return_counts=True)
    return counts[index].double()


def _bet(payoff: Tensor) -> float:
    """The log of prod(1 - s + s payoff), mixed over the stakes s = 1, 1/2, 1/4, ...

    That is an e-value if each payoff has a mean of at most 1.
    """
    stakes = [2.0**-power for power in range(15)]
    wealth = [(1 - s + s * payoff).log().sum() + math.log(s / 2) for s in stakes]
    return torch.stack(wealth).logsumexp(0).item()


def _find(values: Tensor, ordered: Tensor) -> tuple[Tensor, Tensor]:
    """Each value's place among sorted ones, and whether it is there."""
    places = torch.searchsorted(ordered, values).clamp(max=len(ordered) - 1)
    return places, ordered[places] == values

"""Tell a log that an agent has learned from apart from one whose rows match its own by chance.

Rows with few features are often equal, so a match alone proves nothing. Each test here gives the
logarithm of an e-value: on a log of new rows, that exceeds c with probability at most about 1 / c.
"""

import copy
import math

import torch
from torch import Tensor

from torchcb.agents import Agent
from torchcb.agents.sketch import CONTEXT_MASK, hash_rows
from torchcb.logs.log import Log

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
    if not sketch.rows:
        return
    keys = torch.cat([_hashes(part) for _, part in log.tiles()])
    known, propensity = torch.cat([sketch.sample, sketch.latest]), torch.as_tensor(log.propensity)
    by_row = matching_rows(known.unique(), keys, log.action, propensity)
    by_counts = matching_counts(sketch.sample, keys)
    # A ledger logs rows in the order that it learns them, and a warm start learns in time order.
    orders = [(keys, propensity)]
    if (order := log.time_order()) is not None:
        orders.append((keys[order], propensity[order]))
    runs = [(part[:RUN], sketch.stride) for part in sketch.sample.chunk(RUNS)]
    runs.append((sketch.latest[-RUN:], 1))
    by_run = max(matching_run(*run, *rows) for run in runs for rows in orders)
    if by_row > math.log(ROW_EVIDENCE) or max(by_run, by_counts) > math.log(LOG_EVIDENCE):
        raise ValueError(
            "log: the agent has learned from some of these rows, so it would look better than it "
            "is. Evaluate an agent that has not with progressive=True (--progressive), which "
            "scores each row before it is learned; or teach one the first part of log.split(), "
            "and evaluate it on the second"
        )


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
    _, copy, copies = keys.unique(return_inverse=True, return_counts=True)
    d = group.bincount((copies[copy] > 1).double())
    p = group.bincount(propensity) / m
    q = (n[context] * p[group]).clamp(max=1) * ((d.sqrt() + 5).square() / m).clamp(max=1)[group]

    row, matches = _find(keys, known)
    payoff = q.new_zeros(len(known)).index_put_((row[matches],), 1 / q[matches])
    known_once = (context_of_known.bincount() == 1)[context]
    return max(_bet(payoff[n[context_of_known] > 0]), _bet((matches / propensity)[known_once]))


def matching_run(run: Tensor, stride: int, keys: Tensor, propensity: Tensor) -> float:
    """Evidence from a run of hashes that the log has once, in the same order and `stride` apart.

    New rows play those actions in one of n places with probability at most n prod(propensity).
    """
    places = max(len(keys) - stride * (len(run) - 1), 0)
    starts = (keys[:places] == run[0]).nonzero().squeeze(1)
    for step, key in enumerate(run):
        starts = starts[keys[starts + step * stride] == key]
        if not len(starts):
            return 0.0
    if len(starts) > 1:  # rows that repeat in a cycle were not drawn at random
        return 0.0
    return -propensity[int(starts) :: stride][: len(run)].log().sum().item() - math.log(places)


def matching_counts(sample: Tensor, keys: Tensor) -> float:
    """Evidence from a log that has just the sampled rows, each as often, in any order.

    New rows have these counts with at most the multinomial probability at their own frequencies.
    """
    if len(keys) != len(sample) or not torch.equal(keys.sort().values, sample.sort().values):
        return 0.0
    n, counts = len(keys), keys.unique(return_counts=True)[1].double()
    return ((counts + 1).lgamma() - counts * (counts / n).log()).sum().item() - math.lgamma(n + 1)


def _hashes(log: Log) -> Tensor:
    context = log.context
    return hash_rows(context.x, context.action_features, log.action, log.reward)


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

"""Learning from a log: warm starts, progressive evaluation, and reward models for evaluation."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from torchcb.agents import Agent
from torchcb.core import Context, Decision, Requests, Spec, generator, pick, seeded
from torchcb.core.inputs import count_actions
from torchcb.logs.continuous import check_interval
from torchcb.logs.dropped import shares_of
from torchcb.logs.log import Log
from torchcb.logs.report import left_out
from torchcb.logs.slates import place_extras
from torchcb.oracles import Hashed, Oracle, Ridge
from torchcb.oracles.adapter import predict, undone_on_error, update_oracle

FOLDS = 3
#: The default model of tokens is fitted to about this many rows at most, evenly spread.
HASHED_ROWS = 2**17
#: Rows in one call of `learn`, so that a replay memory sees every row before it is overwritten.
BATCH = 4096
#: In progressive evaluation an agent learns at once this share of the rows so far, up to a limit.
STEP_SHARE, STEP_LIMIT = 0.01, 256


def warm_start(agent: Agent, log: Log) -> None:
    """Have an agent learn from a log, in time order, as if its rounds had just gone by.

    A reduction takes the contexts alone. An agent with an oracle needs no propensities, unless it
    sets `needs_propensities`; any other does. An agent with no `schema` takes the log's.
    """
    if not isinstance(agent, Agent):
        raise ValueError(f"agent: expected a torchcb.Agent, got {type(agent).__name__}")
    check_interval(agent, log)
    if log.position is not None and not agent.takes_slates:
        raise ValueError(f"log: {type(agent).__name__} cannot learn from slates; use SquareCB")
    log, unlabelled = log.under(agent.schema).in_time_order(), log.unlabelled
    if hasattr(agent, "warm_start"):
        agent.warm_start(log.context)  # type: ignore[operator]
    else:
        _replay(agent, restored(log))
    agent.schema = agent.schema or log.schema
    if agent.schema and agent.schema.open and (raw := log.contexts.raw) and raw.naming:
        agent.schema = replace(agent.schema, name=raw.naming)  # live candidates come as the log's
    if unlabelled:
        logging.getLogger(__name__).warning(left_out(unlabelled))


def _replay(agent: Agent, log: Log) -> None:
    needs = getattr(agent, "needs_propensities", not hasattr(agent, "oracle"))
    if needs and log.propensity is None:
        raise ValueError(f"log: {type(agent).__name__} needs propensities, and this log has none")
    # Forgetting goes by rounds, so the log must come after whatever the agent knows already.
    forgets = any(getattr(part, "half_life", None) for part in agent.modules())
    first = agent.rounds if forgets and agent.learned else agent.rounds - len(log)
    places = place_extras(log)
    with _undone_on_error(agent):
        for start, part in _batches(log):
            try:
                rounds = torch.arange(len(part), device="cpu") + first + start
                decision = _as_decision(part, context_for(agent, part), rounds)
                decision.extras = {n: e[start : start + len(part)] for n, e in places.items()}
                if part.seen is None:
                    agent.learn(decision, part.reward)
                elif part.seen.any():
                    agent.learn(decision[part.seen], part.reward[part.seen])
            except ValueError as error:
                if not start:
                    raise
                raise ValueError(f"{error}, counting from row {start} in time order") from error
    agent.rounds = first + len(log)
    with agent.mutex:
        agent.row_sketch.flush()  # the log's x is the caller's, who may overwrite it


@contextmanager
def _undone_on_error(agent: Agent) -> Iterator[None]:
    """An agent that takes new names gets new parts, so the old ones are put back first."""
    with undone_on_error(agent):
        parts = dict(vars(agent))
        try:
            yield
        except BaseException:
            vars(agent).update(parts)
            raise


def _batches(log: Log) -> Iterator[tuple[int, Log]]:
    """Tokens take far more room than the text that they come from, so those go by tiles."""
    if log.spec.tokens:
        return ((rows.start, part) for rows, part in log.tiles())
    return ((start, log[start : start + BATCH]) for start in range(0, len(log), BATCH))


def restored(log: Log) -> Log:
    """With each row repeated to stand in for those like it that were dropped."""
    return log if log.copies is None else log[torch.repeat_interleave(log.copies)]


def context_for(agent: Agent, log: Log) -> Context:
    """The context of a log that is under the agent's schema. It names any actions that are new."""
    context, names = log.context, log.action_names
    if log.contexts.raw and agent.schema and agent.schema.actions and agent.schema.actions != names:
        context.requests = Requests([{}] * len(log), [list(names)] * len(log))
    if log.interval and context.x is None and context.tokens is None:
        context.x = log.reward.new_zeros(len(log), 0)
    elif len(context.tensors()) == 1:  # nothing else says how many rounds there are
        context.mask = log.action.new_ones(len(log), len(names), dtype=torch.bool)
    return context


def widened(values: Tensor, log: Log) -> Tensor:
    """(B, K) values, for requests that may all have fewer actions than the log's K."""
    if not log.has_candidates or values.ndim != 2:
        return values
    return torch.nn.functional.pad(values, (0, max(len(log.action_names) - values.shape[1], 0)))


def _as_decision(log: Log, context: Context, rounds: Tensor) -> Decision:
    context = replace(context, round=rounds)
    count = count_actions(context, None) or len(log.action_names)
    propensity = torch.ones_like(log.reward) if log.propensity is None else log.propensity
    unknown = log.reward.new_tensor(torch.nan).expand(len(log), count)
    probs = unknown if log.probs is None else log.probs[:, :count]
    return Decision(context, log.action, propensity, probs)


class Progressive:
    """A copy of an agent that gives its probabilities for some rows, and then learns from them.

    Its rounds go by as they would if it were playing, and a row is learned only once it was
    settled, if the log says when. The log is in time order, and the calls go through its rows.
    """

    def __init__(self, agent: Agent, log: Log) -> None:
        if not isinstance(agent, Agent):
            raise ValueError(
                f"target: expected an agent, to be evaluated as it learns, got {agent!r:.60}"
            )
        if hasattr(agent, "warm_start"):
            raise ValueError(
                f"progressive: {type(agent).__name__} cannot learn from the rewards in a log"
            )
        with torch.inference_mode(False):
            self.agent, self.rows = copy.deepcopy(agent), 0
        self.log, self.learned = log, 0
        self.due, self.order = _first_informed(log).sort(stable=True)
        copies = torch.ones_like(self.due) if log.copies is None else log.copies
        self.rounds = agent.rounds + torch.nn.functional.pad(copies.cumsum(0), (1, 0))

    def __call__(self, log: Log) -> Tensor:
        """(n, K) probabilities for its log's next rows, each from before the agent learned it."""
        agent, scored, start = self.agent, [], 0
        while start < len(log):
            self._learn_what_is_due()
            part = log[start : start + min(max(int(STEP_SHARE * self.rows), 1), STEP_LIMIT)]
            scored.append(widened(agent.probs(context_for(agent, part)), part))
            start, self.rows = start + len(part), self.rows + len(part)
            agent.rounds = int(self.rounds[self.rows])
        return torch.cat(scored)

    def _learn_what_is_due(self) -> None:
        rows = self.order[self.learned : int(torch.searchsorted(self.due, self.rows, right=True))]
        self.learned += len(rows)
        if not len(rows):
            return
        if self.log.copies is not None:
            rows = rows.repeat_interleave(self.log.copies[rows])
        for start, part in _batches(self.log[rows]):
            rounds = self.rounds[rows[start : start + len(part)]]
            self.agent.learn(_as_decision(part, context_for(self.agent, part), rounds), part.reward)


def _first_informed(log: Log) -> Tensor:
    """(n,) for each row of a log in time order, the first row that could know its reward."""
    if log.settled is None or log.time is None:
        return torch.arange(1, len(log) + 1, device="cpu")
    time = log.time.contiguous()
    later = torch.searchsorted(time, time, right=True)
    return torch.searchsorted(time, log.settled.contiguous()).maximum(later)


class CrossFit:
    """Oracles that between them predict each row of a log without having learned from it.

    Their predictions are drawn towards the mean reward by the one factor in [0, 1] that suits
    those held-out rows best, so that a model which has learned noise adds none to an estimate.

    Args:
        log: The rows. Those of one cluster share a fold.
        build: Makes an oracle from a spec. By default, `Ridge`, or `Hashed` for tokens. For dicts
            of tensors there is no default, and it predicts the mean reward.
        seed: Fixes the folds.
    """

    def __init__(self, log: Log, build: Callable[[Spec], Oracle] | None, seed: int) -> None:
        self.low, self.high = log.reward.min().item(), log.reward.max().item()
        share = None if log.pdrop is None else shares_of(log.pdrop)
        self.mean = (log.reward if share is None else share * log.reward).mean().item()
        self.actions, spec = len(log.action_names), log.spec
        self.fold = _folds(log, generator(seed, "folds"))
        folds = 0 if spec.structured and not build else FOLDS
        with seeded(seed, "cross-fit"):
            self.oracles = [(build or _plain_model)(spec) for _ in range(folds)]
            step = -(-len(log) // HASHED_ROWS) if spec.tokens and not build else 1
            for rows, part in islice(log.tiles(), 0, None, step):
                context = part.context
                context.round += rows.start
                for fold, oracle in enumerate(self.oracles):
                    copies = (self.fold[rows] != fold) * (1 if part.copies is None else part.copies)
                    if len(rest := torch.repeat_interleave(copies)):
                        update_oracle(
                            oracle, context[rest], part.action[rest], part.reward[rest], None
                        )
        agreement = size = 0.0
        #: Tokens are slow to encode again, so each tile's predictions are kept.
        self.kept: dict[int, list[tuple[Tensor, Tensor]]] = {}
        for rows, part in log.tiles():
            held_out = list(self._held_out(rows, part.context))
            if spec.tokens:
                self.kept[rows.start] = held_out
            for own, means in held_out:
                offset = pick(means, part.action[own]).double() - self.mean
                weighed = offset if share is None else offset * share[rows][own]
                agreement += weighed.dot(part.reward[own] - self.mean).item()
                size += weighed.dot(offset).item()
        self.trust = min(max(agreement / (size or 1), 0), 1)

    def __call__(self, rows: slice, log: Log) -> Tensor:
        """(B, K) predictions for this tile, kept within the range of the rewards."""
        predictions = torch.zeros(len(log), self.actions, dtype=torch.float64, device="cpu")
        for own, means in self.kept.get(rows.start) or self._held_out(rows, log.context):
            predictions[:, : means.shape[1]].index_copy_(0, own, means.double())
        predictions.sub_(self.mean).mul_(self.trust).add_(self.mean)
        return predictions.clamp_(self.low, self.high)

    @torch.no_grad()
    def _held_out(self, rows: slice, context: Context) -> Iterator[tuple[Tensor, Tensor]]:
        """Each fold's indices among these rows, and its oracle's predictions for them."""
        for fold, oracle in enumerate(self.oracles):
            if len(own := (self.fold[rows] == fold).nonzero().squeeze(1)):
                yield own, predict(oracle, context[own], None)


def _plain_model(spec: Spec) -> Oracle:
    return Hashed(spec) if spec.tokens else Ridge(spec, 10)


def _folds(log: Log, stream: torch.Generator) -> Tensor:
    """(n,) each row's fold. Clusters are dealt out in turn, since they may be few."""
    if log.cluster is None:
        return torch.randint(FOLDS, (len(log),), generator=stream, dtype=torch.int8, device="cpu")
    clusters, index = log.cluster.unique(return_inverse=True)
    return (torch.randperm(len(clusters), generator=stream, device="cpu") % FOLDS)[index]

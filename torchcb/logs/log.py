"""Past decisions and their rewards."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchcb.core import Context, Decision, Requests, Spec, pick
from torchcb.core.checks import (
    as_tensor,
    check_count,
    check_finite,
    check_number,
    check_range,
    check_rows,
    check_shape,
)
from torchcb.core.records import Rows, take
from torchcb.core.tensor_dict import TensorDict, as_tensor_dict, is_structured
from torchcb.data import Column, Schema
from torchcb.data.columns import among, as_array, as_list, counted
from torchcb.data.encoders import Encoder, Model
from torchcb.data.kinds import check_kinds
from torchcb.data.text import UTF8
from torchcb.logs import formats, views
from torchcb.logs.actions import read_actions
from torchcb.logs.clusters import as_clusters
from torchcb.logs.contexts import Contexts, Fitting
from torchcb.logs.continuous import as_points
from torchcb.logs.dropped import copies_of
from torchcb.logs.fields import MATRICES, action_column, as_choices, rename
from torchcb.logs.slates import as_positions
from torchcb.logs.times import as_times
from torchcb.logs.views import changed, parts_of

#: About how many numbers are in memory at once, as a log is walked through.
TILE = 2**19
#: What the tokens of a row, and of each of its actions, count for in that.
ROW_TOKENS, ACTION_TOKENS = 256, 32
#: The parts that have one number for each row.
VECTORS: tuple[str, ...] = ("action", "chosen", "reward", "propensity", "time", "settled")
VECTORS += ("cluster", "pdrop", "copies", "position", "slate", "seen")


class Log:
    """n logged decisions over K actions. Tensors are not copied, and are kept on the CPU.

    Args:
        features: A data frame or a mapping of names to columns, which are encoded as a `Table`'s
            are; or an (n, ...) array, or a `TensorDict`, which is x as it is; or a context's
            `requests`; or None.
        action: (n,) the actions played, as names or numbers. For requests, places in their lists.
        reward: (n,) their rewards.
        propensity: (n,) the probabilities that they were played with. Evaluation needs them.
        time: (n,) numbers that put the rows in order, or the name of a column of `features`; or
            False if they are in order. By default a column of times is looked for.
        cluster: (n,) values that are equal for rows that are not independent, such as a user's;
            or the name of a column of `features`. Evaluation's intervals allow for them.
        target: (n, K) or (K,) the probabilities of a policy to evaluate, or (n,) its actions.
        model: (n, K) or (K,) predicted rewards, from a model that never saw these rows.
        probs: (n, K) or (K,) the logger's whole distribution, which shows what it could not play.
        mask: (n, K) or (K,) True where an action was allowed.
        action_features: (n, K, d') or (K, d'); or a dict of (n, K, ...) tensors.
        actions: K, or the actions' names in order. By default, whole numbers that start at 0 are
            indices, and may skip none. Anything else is a name, and names are sorted. A value that
            looks like a mistake, such as "Cat" among "cat", is refused unless it is listed here.
        categorical: The names of columns whose numbers stand for categories.
        standardize: Give each column of numbers mean 0 and deviation 1.
        schema: An agent's encoding and action names, to use instead of fitting new ones.
        keep: The names of columns that are features, though they look like an index or an id,
            or are the time or the cluster.
        kinds: Overrides what columns are taken for, as in {"zip": "id"}.
        encoder: What turns text into vectors, as for a `Table`. An agent with no schema takes it.
        pdrop: (n,) the probability with which a row like this was left out of the log. It then
            stands for 1 / (1 - pdrop) rounds.
        settled: (n,) when the logger learned each reward, on the scale of `time`. Progressive
            evaluation learns none sooner. A ledger's log has them.
        unlabelled: How many events were left out of the log for want of a reward.
        position: (n,) each row's place in its slate, from 0, or from 1 if none is 0. A propensity
            is then the action's overall probability in that place.
        slate: With `position`, (n,) values that are equal within a slate. A propensity is then the
            place's probability given the places before it. Slates are the default clusters.
        seen: (n,) False for a place that is known not to have been seen. `warm_start` skips it.
        interval: The lowest and highest action, where that is a number. Propensities are densities.

    Attributes:
        action: (n,) indices into `action_names`. Where each request has its own actions, those
            names are "0", "1" and so on, for the places in its list. With an `interval`, the
            numbers that were played.
        chosen: (n,) such indices, in place of `target`, if that came as actions.
        copies: With `pdrop`, (n,) how many times a learner is shown each row.
        digest: For a ledger's log of encoded rows, that of the schema which encoded them.
    """

    def __init__(
        self,
        features: Any,
        action: Any,
        reward: Any,
        propensity: Any = None,
        *,
        time: Any = None,
        cluster: Any = None,
        target: Any = None,
        model: Any = None,
        probs: Any = None,
        mask: Any = None,
        action_features: Any = None,
        actions: int | Sequence[Any] | None = None,
        categorical: Sequence[str] = (),
        standardize: bool = False,
        schema: Schema | None = None,
        keep: Sequence[str] = (),
        kinds: Mapping[str, str] | None = None,
        encoder: Model = None,
        pdrop: Any = None,
        settled: Any = None,
        unlabelled: int = 0,
        position: Any = None,
        slate: Any = None,
        seen: Any = None,
        interval: tuple[float, float] | None = None,
    ) -> None:
        self.reward = as_tensor("reward", reward, "cpu").double()
        check_shape("reward", self.reward, ("n",))
        check_finite("reward", self.reward)
        if not len(self):
            raise ValueError("log: expected at least one row, got none")
        self.unlabelled = check_count("unlabelled", unlabelled, minimum=0)
        self.interval = Spec(0, None, interval=interval).interval
        self.position = as_positions(position, len(self))
        self.slate = as_clusters(slate, {}, len(self))
        if slate is not None and (position is None or pdrop is not None):
            raise ValueError("slate: expected position beside it, and no pdrop")
        if self.interval:
            others = {"target": target, "model": model, "probs": probs, "mask": mask}
            others |= {"action_features": action_features, "actions": actions, "position": position}
            if given := [name for name, part in others.items() if part is not None]:
                raise ValueError(f"{given[0]}: expected none in a log with an interval of actions")
            points, action, actions = (
                as_points(action, self.interval, len(self)),
                [0] * len(self),
                1,
            )
        self.propensity = self._part("propensity", propensity)
        self.pdrop = self._part("pdrop", pdrop)
        self.seen = None if (seen := self._part("seen", seen)) is None or seen.all() else seen != 0
        self.copies = None if self.pdrop is None else copies_of(self.pdrop)
        played = action if isinstance(action, Column) else action_column("action", as_array(action))
        chosen = as_choices(target, len(self), len(played.categories or ()))
        self.target = None if chosen else self._part("target", target, 1)
        self.model = self._part("model", model, 1)
        self.probs, self.mask = self._part("probs", probs, 1), self._part("mask", mask, 1)
        self.action_features = self._action_features(action_features)
        self.digest: str | None = None
        self.contexts = contexts = Contexts.of(features, len(self))

        if contexts.raw and (sizes := contexts.raw.sizes) is not None:
            actions = next(
                (m.shape[1] for m in parts_of(self, MATRICES).values()), int(sizes.max())
            )
        elif actions is None and schema and contexts.table and action_features is None:
            actions = schema.actions or None
        self.action_names, self.action = read_actions(
            played, actions, parts_of(self, MATRICES), self.propensity, len(self)
        )
        if self.interval:
            self.action_names, self.action = [], points
        self.action_column = played.name
        self._check_play()
        self.chosen = torch.from_numpy(rename(chosen, self.action_names)) if chosen else None

        columns = contexts.columns([name for name in (cluster, time) if isinstance(name, str)])
        self.cluster = self.slate if cluster is None else as_clusters(cluster, columns, len(self))
        times = as_times(time, columns if isinstance(time, str) else contexts.table)
        self.time, self._time_doubt = self._part("time", times.values), times.doubt
        self.settled = self._part("settled", settled)
        if settled is not None and self.time is None:
            raise ValueError("settled: expected the rows' time too, got none")
        roles = [name for name in (*times.columns, cluster) if isinstance(name, str)]
        kept = [*as_list(keep), *as_list(categorical), *check_kinds(kinds, None)]
        for name in among(roles, contexts.table) - among(kept, contexts.table):
            contexts.aside[name] = contexts.table.pop(name)
        contexts.hidden = tuple(
            among([cluster] if isinstance(cluster, str) else [], contexts.aside)
        )
        if contexts.x is None:
            fitting = Fitting(standardize, categorical, keep, kinds, Encoder(encoder))
            vars(self).update(vars(views.encoded(self, schema, fitting)))
        if encoder is not None:
            _check_encoder(Encoder(encoder), self.schema)

    @classmethod
    def from_file(
        cls,
        path: str | PathLike[str],
        encoding: str = UTF8,
        format: str | None = None,
        **options: Any,
    ) -> Self:
        """Read a CSV, Parquet or JSON Lines file, a ledger's log, or one of Vowpal Wabbit's.

        Args:
            path: The file.
            encoding: That of delimited text, such as "cp1252" for Excel's on Windows.
            format: "vw" or "dsjson", for a file whose name does not end so; or "vw-adf", to say
                that Vowpal Wabbit's text has a line for each action.
            options: As for `from_table`.
        """
        return cls._from(formats.read_log(path, encoding, format, options))

    @classmethod
    def from_table(cls, table: Any, **options: Any) -> Self:
        """Read a data frame, or a mapping of names to columns.

        Args:
            table: The columns.
            options: Those of `Log`, where a part is the name of its column, and three more.
                `action`, `reward` and `propensity` default to their own names.
                Pass `propensity=None` for a log without them. A part
                with an entry for each action is a column of lists, an array, or a pattern such as
                "target_*", whose star stands for the action. A pattern passes over a column that
                `features` or `drop` names. `target` may also be a column of chosen actions.

                features: The columns to use as features. By default, all the others.
                drop: Columns to leave out.
                group: For a table with one row for each candidate, the column of its request.
        """
        return cls._from(formats.read_table(table, options))

    @classmethod
    def from_decision(cls, decision: Decision, reward: Any, **options: Any) -> Self:
        """The log of what `Agent.act` returned, and of its rewards.

        A slate has a row for each place, and one that was not seen earns 0. For continuous actions,
        pass the `interval`.
        """
        if slots := decision.slots:
            check_shape(
                "reward", reward := as_tensor("reward", reward, "cpu"), (len(decision), slots)
            )
            seen = ~reward.isnan().flatten()
            reward, decision = reward.flatten().where(seen, 0), decision.places()
            slate = torch.arange(len(decision), device="cpu") // slots
            options = {"position": decision.extras["place"], "slate": slate, "seen": seen} | options
        if (continuous := decision.action.is_floating_point()) and not options.get("interval"):
            raise ValueError("interval: expected the agent's, as interval=agent.spec.interval")
        context = decision.context
        if context.choices is not None:
            raise ValueError("decision: a log cannot hold a product context")
        if context.requests is None and context.tokens is not None:
            raise ValueError(
                "decision: its rows became tokens and were not kept; pass actions to act, or log "
                "the rows yourself with Log(rows, decision.names, reward, decision.propensity)"
            )
        parts: dict[str, Any] = {
            "mask": context.mask,
            "probs": None if continuous else decision.probs,
        }
        if context.requests is None:
            parts["action_features"] = context.action_features
        features = context.x if context.requests is None else context.requests
        return cls(features, decision.action, reward, decision.propensity, **parts | options)

    def __len__(self) -> int:
        return len(self.reward)

    def __getitem__(self, rows: Rows | int) -> Self:
        """Some of the rows, with the whole log's encoding and actions."""
        rows = [rows] if isinstance(rows, int) else rows
        parts = {
            name: take(part, rows) for name, part in parts_of(self, VECTORS + MATRICES).items()
        }
        return changed(self, **parts, contexts=self.contexts[rows], unlabelled=0)

    @property
    def schema(self) -> Schema | None:
        """The encoding of its columns; None if x came as an array."""
        return self.contexts.schema

    @property
    def has_candidates(self) -> bool:
        """Whether each request has its own list of actions."""
        return self.contexts.raw is not None and self.contexts.raw.sizes is not None

    @property
    def spec(self) -> Spec:
        """The shape of the problem, to build an agent from."""
        return views.spec_of(self)

    @property
    def requests(self) -> Requests:
        """The raw rows, and the actions on offer in each. A mask may forbid some of those."""
        return views.requests_of(self)

    @property
    def context(self) -> Context:
        """What the logger saw, encoded. For requests, K is the most that any of these rows has."""
        return views.context_of(self)

    def in_time_order(self) -> Self:
        """The rows from the first to the last."""
        if self._time_doubt:
            raise ValueError(self._time_doubt)
        order = self.time_order()
        return self if order is None else self[order]

    def time_order(self) -> Tensor | None:
        """(n,) the indices that sort the rows by time; None if they are sorted, or have no times.

        Rows of one time keep their order, unless the log runs from the newest to the oldest.
        """
        if self.time is None or bool((self.time.diff() >= 0).all()):
            return None
        if bool((self.time.diff() <= 0).all()):
            return torch.arange(len(self) - 1, -1, -1, device="cpu")
        return self.time.argsort(stable=True)

    def clustered(self, cluster: Any) -> Self:
        """The same log, with these (n,) clusters, or with those of the column of this name."""
        columns = self.contexts.columns([cluster] if isinstance(cluster, str) else [])
        return changed(self, cluster=as_clusters(cluster, columns, len(self)))

    def split(self, share: float = 0.5) -> tuple[Self, Self]:
        """The earliest `share` of the rows, and the rest. No slate is divided."""
        cut = round(check_number("share", share, high=1) * len(self))
        if not 0 < cut < len(self):
            raise ValueError(
                f"share: expected some of {counted(len(self), 'row')} on each side, got {share}"
            )
        ordered = self.in_time_order()
        if ordered.slate is None:
            return ordered[:cut], ordered[cut:]
        _, firsts, index = np.unique(ordered.slate.numpy(), return_index=True, return_inverse=True)
        begins = torch.from_numpy(firsts[index])  # the first row of each row's slate
        if (early := begins <= begins.sort().values[cut - 1]).all():
            raise ValueError(f"share: expected some whole slates on each side, got {share}")
        return ordered[early], ordered[~early]

    def tiles(self) -> Iterator[tuple[slice, Self]]:
        """The rows, in pieces that are small enough to encode."""
        spec, count = self.spec, len(self.action_names)
        tokens = spec.tokens * (ROW_TOKENS + ACTION_TOKENS * count)
        size = max(
            1,
            TILE
            // (
                replace(spec, actions=count or None, tokens=False, interval=None).round_size
                + tokens
            ),
        )
        for start in range(0, len(self), size):
            yield (rows := slice(start, start + size)), self[rows]

    def under(self, schema: Schema | None) -> Self:
        """The log as an agent with this schema reads it: columns and actions go by name."""
        return self if schema is None else views.under(self, schema)

    @classmethod
    def _from(cls, source: formats.Source) -> Self:
        log = cls(**source.arguments)
        log.digest = source.digest
        log.contexts.aside |= source.aside
        log.contexts.hidden = tuple(name for name in source.hidden if name in source.aside)
        return log

    def _part(self, name: str, value: Any, axes: int = 0) -> Tensor | None:
        """A checked tensor with `axes` axes in each row. One that all rows share is repeated."""
        if value is None:
            return None
        part = as_tensor(name, value, "cpu")
        check_finite(name, part)
        if axes and part.ndim == axes:
            part = part.expand(len(self), *part.shape)
        check_shape(name, part, (len(self), "K", "d'")[: axes + 1])
        if name == "propensity" and self.interval:
            check_rows(name, part, part >= 1e-100, "a density above 0")
        elif name == "propensity":
            least = torch.finfo(torch.float32).tiny
            check_range(name, part.double(), least, 1, "above 0 and at most 1")
        return part if axes else part.double()

    def _action_features(self, value: Any) -> Any:
        if not is_structured(value):
            return self._part("action_features", value, 2)
        tensors = as_tensor_dict(TensorDict.of("action_features", value, "cpu"), "action_features")
        if tensors is None or tensors.ndim < 2 or len(tensors) != len(self):
            expected = f"tensors of shape ({len(self)}, K, ...)"
            raise ValueError(f"action_features: expected {expected}, got {tensors}")
        return tensors

    def _check_play(self) -> None:
        if self.mask is not None and self.mask.dtype != torch.bool:
            raise ValueError(f"mask: expected booleans, got {self.mask.dtype}")
        if self.has_candidates and not (offered := views.offered(self)).all():
            self.mask = offered if self.mask is None else self.mask & offered
        if self.mask is not None:
            check_rows("action", self.action, pick(self.mask, self.action), "an allowed action")
        if self.probs is not None and self.propensity is not None:
            agree = (pick(self.probs, self.action) / self.propensity - 1).abs() < 0.01
            check_rows("propensity", self.propensity, agree, "the played action's entry of probs")


def _check_encoder(encoder: Encoder, schema: Schema | None) -> None:
    """Refuse an encoder that would go unused."""
    if not (schema and (schema.open or schema.candidates or "text" in schema.kinds.values())):
        raise ValueError("encoder: expected a column of text; name one in kinds (--kinds)")
    if encoder != schema.encoder:
        raise ValueError(
            f"encoder: expected none beside a schema, which has its own, got {encoder.name!r}"
        )

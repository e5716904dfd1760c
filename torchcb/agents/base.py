"""The interface of an agent, and the checking and sampling that all agents share."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from threading import RLock
from typing import Any

import torch
from torch import Tensor

from torchcb.agents.catalogue import admitting, ask, needs_view
from torchcb.agents.continuous import (
    as_played,
    offering_cells,
    played_within,
    rows_alone,
    without_actions,
)
from torchcb.agents.explanation import explanation
from torchcb.agents.fences import Fences
from torchcb.agents.sketch import RowSketch
from torchcb.core import Context, Decision, Requests, Spec, Stateful, generator, pick, seeded
from torchcb.core.checks import (
    Range,
    check_number,
    check_range,
    check_rows,
    check_seed,
    check_shape,
)
from torchcb.core.inputs import (
    build_context,
    check_context,
    check_feedback,
    check_spec,
    count_actions,
    has_names,
    refuse_several,
    seen_places,
)
from torchcb.core.memory import TILE, check_memory
from torchcb.core.randomness import Draws, derive_seed
from torchcb.functional import count_cells, sample, with_floor
from torchcb.functional.smoothing import MOST_CELLS

#: What acting holds for each action of each round: about eight float64 numbers.
BYTES_AN_ACTION = 64


class Agent(Stateful):
    """Acts on contexts and learns from rewards. Subclasses write `policy` and `update`.

    Threads may share an agent: its calls take turns.

    Args:
        spec: The problem's shape, to check inputs against.
        seed: Fixes every draw.
        floor: The least probability that an allowed action gets.

    Attributes:
        rounds: The number of decisions made.
        learned: The number of rewards given to `learn`.
        updates: The number of changes of policy.
        schema: The `torchcb.data.Schema` of the table or log that it learned from, if any.
        row_sketch: Hashes of the rows that it learned from, which `evaluate` refuses.
        fences: What clips freak rewards before `update` sees them, if anything does.
        mutex: Held while it acts, learns or is saved.
    """

    #: Whether its choices depend on `spec.horizon`, so that its run cannot be extended.
    needs_horizon = False
    #: Whether it plays product contexts, and overrides `decide` to do so.
    takes_products = False
    #: Whether it fills slates, and allows for position as it learns from their places.
    takes_slates = False
    #: Whether it plays a spec's `interval`.
    takes_intervals = False
    #: Whether what it has learned still holds once it is rebuilt for more actions.
    can_grow = False
    unsaved: tuple[str, ...] = ("schema", "mutex", "fences")

    seed: int
    rounds: int
    learned: int
    updates: int
    anchor: Tensor

    def __init__(self, spec: Spec | None = None, seed: int = 0, floor: float = 0.0) -> None:
        super().__init__()
        check_spec(spec, required=False)
        if spec and spec.interval and not self.takes_intervals:
            name = type(self).__name__
            raise ValueError(f"spec: {name} cannot play an interval of actions; use SquareCB")
        self.spec, self.mutex = spec, RLock()
        self.schema: Any = None
        most = 1 / MOST_CELLS if spec and spec.interval else 1  # each cell gets the floor
        self.floor = check_number("floor", floor, high=most)
        self.register_number("seed", check_seed(seed))
        for counter in ("rounds", "learned", "updates"):
            self.register_number(counter, 0)
        self.stream, self._draws = generator(self.seed, "act"), Draws(self.seed, "sample")
        self.fences: Fences | None = None
        self.row_sketch = RowSketch()
        self.register_buffer("anchor", torch.empty(0), persistent=False)

    def policy(self, context: Context) -> Tensor:
        """(B, K) probabilities, 0 where masked. Changes no state."""
        raise NotImplementedError(f"{type(self).__name__} must define policy(context)")

    def update(self, decision: Decision, reward: Tensor) -> bool | None:
        """Learn from (B,) checked rewards. Returns False if the policy stays as it was."""
        raise NotImplementedError(f"{type(self).__name__} must define update(decision, reward)")

    def decide(self, context: Context) -> Decision:
        """Choose actions. Override it to attach `extras`, or to draw them another way."""
        return self.draw(context, self._checked_probs(context, self.policy(context)))

    def decide_slates(self, context: Context, slots: int) -> Decision:
        """Choose `slots` different actions for each round. Few agents can."""
        raise ValueError(f"slots: {type(self).__name__} cannot fill a slate; use SquareCB")

    def next_boundary(self, round: int) -> int | None:
        """The first round after `round` at which a training loop must end its batch, if any."""
        return None

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    def act(
        self,
        x: Any = None,
        action_features: Any = None,
        mask: Any = None,
        choices: Any = None,
        *,
        actions: Any = None,
        slots: int | None = None,
    ) -> Decision:
        """Choose an action for each of B rounds.

        Args:
            x: (B, ...) features, as a tensor or an array; or a whole `Context`. An agent with a
                `schema` also takes raw rows, by name: a data frame, a dict or a list of dicts.
            action_features: (K, d') for all the rounds, or (B, K, d').
            mask: (K,) or (B, K) booleans, True where an action is allowed.
            choices: (B, d, m), for a product context.
            actions: With raw rows, the actions on offer, as names or as dicts of columns: one
                list, or one for each row. The decision's K axis follows those lists.
            slots: Fill a slate of so many places in each round, with different actions.
        """
        with self._turn(), self._modes("act"):
            context = self.as_context(x, action_features, mask, choices, actions=actions)
            if needs_view(self.schema, context):
                with admitting(self, context) as view:
                    decision = view.as_offered(self._decide(view.context, slots))
            else:
                decision = self._decide(context, slots)
                decision.catalogue = self.schema and self.schema.actions
            self.rounds += len(decision)
        return decision

    def probs(
        self,
        x: Any = None,
        action_features: Any = None,
        mask: Any = None,
        choices: Any = None,
        *,
        actions: Any = None,
    ) -> Tensor:
        """The (B, K) probabilities with which `act` would play. Changes no state."""
        with self._turn(), self._modes("act"):
            context = self.as_context(x, action_features, mask, choices, actions=actions)
            return ask(self, context, Agent.figures)["probability"]

    def explain(
        self, x: Any = None, action_features: Any = None, mask: Any = None, *, actions: Any = None
    ) -> list[dict[Any, dict[str, Any]]]:
        """Why it would play as it does: for each row, each action's figures under its name.

        Those are its "probability" and, where the agent has them, its "prediction", "width" and
        "bonus", and the "columns" that add most to a linear model's prediction. Changes no state.
        """
        with self._turn(), self._modes("act"):
            context = self.as_context(x, action_features, mask, actions=actions)
            figures = ask(self, context, lambda agent, own: agent.figures(own))
            return explanation(context, figures, self.schema)

    def figures(self, context: Context) -> dict[str, Tensor]:
        """The (B, K) tensors that `explain` reports, by name."""
        probs = self._checked_probs(context, self.policy(context))
        return {"probability": self.floored(context, probs)}

    def learn(self, decision: Decision, reward: Any) -> None:
        """Learn from the (B,) rewards of any earlier decision.

        Those of slates are (B, m), with NaN or None for a place that was not seen.
        """
        if not isinstance(decision, Decision):
            raise ValueError(f"decision: expected what act returned, got {decision!r:.60}")
        if decision.action.device != (device := self.device):
            decision = decision.to(device)
        if (decision.slots or "place" in decision.extras) and not self.takes_slates:
            name = type(self).__name__
            raise ValueError(f"decision: {name} cannot learn from slates; use SquareCB")
        checks: list[Range] = []
        if decision.slots:
            decision, reward = seen_places(decision, reward)
        elif self.spec and self.spec.interval:
            decision, *checks = as_played(decision, self.spec.interval)
        least = torch.finfo(decision.propensity.dtype).tiny
        checks.append(("propensity", decision.propensity, least, 1, "a probability above 0"))
        with self._turn(), self._modes("learn"):
            context, action, actions = decision.context, decision.action, decision.probs.shape[-1]
            named = needs_view(self.schema, context, decision.catalogue)
            spec = self._any_actions() if named else self.spec
            reward = check_feedback(context, action, reward, spec, *checks, actions=actions)
            if not reward.shape[0]:
                return
            if named:
                with admitting(self, context, decision.catalogue) as view:
                    self._learn(view.own(decision), reward)
            else:
                self._learn(decision, reward)

    def reseed(self, seed: int) -> None:
        """Make other draws from here on, and keep all that was learned."""
        with self.mutex:
            self.seed = check_seed(seed)
            self._draws.discard()
            for place, module in self.named_modules():
                for name, stream in vars(module).items():
                    if isinstance(stream, torch.Generator):
                        stream.manual_seed(derive_seed(self.seed, place, name, self.rounds))

    def draw(self, context: Context, probs: Tensor, **extras: Tensor) -> Decision:
        """Sample from `probs`, once it is floored."""
        probs = self.floored(context, probs)
        if self.spec and self.spec.interval:
            uniform = self._draws.take(2 * len(context)).view(-1, 2)
            extras["cell"], point, density = played_within(probs, uniform, self.spec.interval)
            return Decision(without_actions(context), point, density, probs, extras)
        action = sample(probs, self._draws.take(len(context)))
        return Decision(context, action, pick(probs, action), probs, extras)

    def floored(self, context: Context, probs: Tensor) -> Tensor:
        if not self.floor:
            return probs
        if self.floor * (actions := probs.shape[-1]) > 1:  # masks may yet leave room for it
            most = actions if context.mask is None else int(context.mask.sum(1).max())
            if self.floor * most > 1:
                expected = f"at most 1/{most} for {most} actions"
                raise ValueError(f"floor: expected {expected}, got {self.floor}")
        return with_floor(probs, self.floor, context.mask)

    def _decide(self, context: Context, slots: int | None) -> Decision:
        return self.decide(context) if slots is None else self.decide_slates(context, slots)

    def _learn(self, decision: Decision, reward: Tensor) -> None:
        changed = self._update_within_fences(decision, reward)
        self.row_sketch.add(decision, reward)
        self.learned += reward.shape[0]
        self.updates += changed is not False

    def _update_within_fences(self, decision: Decision, reward: Tensor) -> bool | None:
        if (fences := self.fences) is None:
            return self.update(decision, reward)
        action = decision.action if decision.action.ndim == 1 else decision.action[:, 0]
        clipped, change = fences.clip(action, reward)
        changed = self.update(decision, clipped)
        fences.commit(reward.shape[0], change)
        return changed

    def _checked_probs(self, context: Context, probs: Tensor) -> Tensor:
        if self._all_built_in:
            return probs
        name, probs = f"{type(self).__name__}.policy", probs.double()
        if context.choices is None:
            check_shape(name, probs, (len(context), self.count_actions(context)))
        total = probs.sum(-1, keepdim=True)
        check_rows(name, probs, probs >= 0, "probabilities")
        check_rows(name, total, (total - 1).abs() < 1e-4, "rows that add up to 1")
        if context.mask is not None:
            check_rows(name, probs, context.mask | (probs == 0), "0 for a masked action")
        return probs / total

    def count_actions(self, context: Context) -> int | str:
        """K as the context or the spec gives it, or the letter where neither does."""
        return count_actions(context, self.spec) or "K"

    def allowed(self, context: Context) -> Tensor:
        """The (B, K) mask; all True where the context has none."""
        if context.mask is not None:
            return context.mask
        shape = len(context), int(self.count_actions(context))
        return torch.ones(shape, dtype=torch.bool, device=context.device)

    def check_horizon(self, context: Context) -> None:
        """Refuse rounds beyond the horizon, if it needs one."""
        horizon = self.needs_horizon and self.spec and self.spec.horizon
        if horizon and self.rounds + len(context) > horizon:
            check_range("round", context.round, 0, horizon - 1, f"below {horizon} (horizon)")

    def as_context(
        self,
        x: Any = None,
        action_features: Any = None,
        mask: Any = None,
        choices: Any = None,
        *,
        actions: Any = None,
    ) -> Context:
        """The arguments of `act` as a checked copy, numbered as the agent's next rounds."""
        parts = {"action_features": action_features, "mask": mask, "choices": choices}
        parts = {name: part for name, part in parts.items() if part is not None}
        if parts and (actions is not None or isinstance(x, Context | Requests)):
            raise ValueError(f"{next(iter(parts))}: expected it, or a Context or actions, got both")
        given = self._encoded(x if actions is None else Requests.of(x, actions)) | parts
        if given.get("choices") is not None and not self.takes_products:
            raise ValueError(f"choices: {type(self).__name__} cannot play a product context")
        if self.spec and self.spec.interval:
            context = build_context(rows_alone(given, parts), self.rounds, self.device)
            context = offering_cells(context, count_cells(self.learned), self.spec.interval)
        else:
            context = build_context(given, self.rounds, self.device)
        named = needs_view(self.schema, context)
        check_context(context, self._any_actions() if named else self.spec)
        size, count = len(context), self.count_actions(context)
        if not size:
            raise ValueError("x: expected at least one row, got none")
        if isinstance(count, int) and size * count > TILE:
            request = f"{size:,} rounds of {count:,} actions"
            check_memory("x", request, BYTES_AN_ACTION * size * count, "act on fewer at a time")
        return context

    def _encoded(self, x: Any) -> dict[str, Any]:
        """The parts of the context that x stands for."""
        schema = self.schema
        if isinstance(x, Context):
            return vars(x)
        if isinstance(x, Requests):
            if not (schema and (schema.open or schema.actions or schema.candidates)):
                raise ValueError(
                    "actions: this agent has learned from no table, so it knows no names; "
                    "use torchcb.Bandit()"
                )
            return vars(schema.context(x))
        if schema and (schema.open or schema.candidates) and (x is None or has_names(x)):
            raise ValueError("actions: expected those on offer, as in actions=['a', 'b'], got none")
        if schema and schema.columns and has_names(x):
            return vars(schema.context(x))
        if self.spec is None:  # there is no shape to tell rows from inputs by
            refuse_several(x)
        return {"x": x}

    def _any_actions(self) -> Spec | None:
        return self.spec and replace(self.spec, actions=None)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"mutex": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"mutex": RLock()})

    def _turn(self) -> AbstractContextManager:
        return nullcontext() if torch.compiler.is_compiling() else self.mutex

    def _modes(self, role: str) -> AbstractContextManager:
        """Gradients for learning alone, whatever the caller's mode, and a fork for users' code."""
        if torch.compiler.is_compiling():
            return nullcontext()
        if self._closed_form and not torch.is_inference_mode_enabled():
            # As fast as inference mode, but its tensors are ordinary ones.
            return torch._C._AutoDispatchBelowADInplaceOrView()
        with ExitStack() as modes:
            # Tensors made in inference mode could not be trained on later.
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.set_grad_enabled(role == "learn"))
            modes.enter_context(self._fork(role, self.learned if role == "learn" else self.rounds))
            return modes.pop_all()

    def _fork(self, role: str, count: int) -> AbstractContextManager:
        """A user's code may draw from torch's global generator, so it gets a seeded fork of it."""
        if self._all_built_in:
            return nullcontext()
        return seeded(self.seed, role, count, device=self.device)

"""The agent to start with: raw rows and named actions in, names out."""

from collections.abc import Mapping

from torchcb import oracles
from torchcb.agents import SquareCB
from torchcb.data import Schema
from torchcb.data.encoders import Encoder, Model
from torchcb.data.kinds import check_kinds

__all__ = ["Bandit"]


class Bandit(SquareCB):
    """SquareCB over the default oracle, with no spec and nothing to fit first.

    `act(rows, actions=...)` takes any columns and actions, which may change from call to call.

    Args:
        seed: Fixes the draws of actions.
        floor: The least probability that an offered action gets.
        encoder: What turns text into vectors: the name or the folder of a sentence-transformers
            model, or a function from n texts to an (n, e) array. By default, hashed n-grams.
        kinds: Overrides what columns are taken for, as in {"zip": "id"}.
        half_life: A reward counts half as much after so many rounds. By default, none is forgotten.
        gamma_scale: As for `SquareCB`.
        optimism: As for `SquareCB`.
    """

    def __init__(
        self,
        seed: int = 0,
        floor: float = 0.0,
        encoder: Model = None,
        kinds: Mapping[str, str] | None = None,
        half_life: float | None = None,
        gamma_scale: float | None = None,
        optimism: float | None = None,
    ) -> None:
        schema = Schema(kinds=check_kinds(kinds, None), open=True, encoder=Encoder(encoder))
        oracle = oracles.default(schema.spec(), seed=seed, half_life=half_life)
        super().__init__(oracle, "adaptive", gamma_scale, optimism, floor, seed=seed)
        self.schema, self.kinds, self.half_life = schema, schema.kinds, half_life

    @property
    def encoder(self) -> Model:
        return self.schema.encoder.model

"""The records, checks, state and randomness that the rest of torchcb is built on."""

from torchcb.core.randomness import generator, seeded
from torchcb.core.records import Context, Decision, Spec, pick
from torchcb.core.requests import Requests
from torchcb.core.state import Float64, Stateful
from torchcb.core.tensor_dict import TensorDict

__all__ = [
    "Context",
    "Decision",
    "Float64",
    "Requests",
    "Spec",
    "Stateful",
    "TensorDict",
    "generator",
    "pick",
    "seeded",
]

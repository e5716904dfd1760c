"""An agent's figures for some rounds, by the names of the actions and of the columns."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from torchcb.core import Context
from torchcb.core.requests import name_of

#: So many of the columns that contribute most are reported.
COLUMNS = 5


def explanation(
    context: Context, figures: dict[str, Tensor], schema: Any
) -> list[dict[Any, dict[str, Any]]]:
    """What `explain` returns, from (B, K) figures and (B, K, n) "of_rows" and "of_actions"."""
    size, actions = figures["probability"].shape
    values = {name: figure.tolist() for name, figure in figures.items()}
    terms = [values.pop(name, None) for name in ("of_rows", "of_actions")]
    rounds = []
    for row in range(size):
        own, explained = context[row : row + 1], {}
        offer = own.requests.actions[0] if own.requests else (schema and schema.actions)
        for place, action in enumerate(offer or range(actions)):
            if own.mask is None or own.mask[0, place]:
                entry = {name: value[row][place] for name, value in values.items()}
                if terms[0] is not None and terms[1] is not None:
                    entry["columns"] = _largest(
                        own, place, schema, terms[0][row][place], terms[1][row][place]
                    )
                explained[name_of(action, place)] = entry
        rounds.append(explained)
    return rounds


def _largest(
    own: Context, place: int, schema: Any, of_row: list[float], of_action: list[float]
) -> dict[str, float]:
    """Each column's terms added up, for the columns with the largest sums."""
    if schema and own.tokens is not None:
        names = schema.token_columns(own.tokens[0], own.requests)
        offered = own.action_tokens
        names += (
            ["action"] * len(of_action)
            if offered is None
            else schema.token_columns(offered[0, place], own.requests)
        )
    else:
        names = _named(schema, len(of_row), "x")
        names += _named(schema and schema.candidates, len(of_action), "action_features")
    sums: dict[str, float] = defaultdict(float)
    for name, term in zip(names, [*of_row, *of_action], strict=True):
        sums[name] += term
    largest = sorted(sums.items(), key=lambda item: -abs(item[1]))
    return {name: total for name, total in largest[:COLUMNS] if total}


def _named(schema: Any, count: int, part: str) -> list[str]:
    if schema and schema.size == count:
        return list(schema.feature_columns())
    return [f"{part}[{index}]" for index in range(count)]

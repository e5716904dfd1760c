"""A table's columns of ids, lists, text and dates, with each different cell hashed once."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from torchcb.core.requests import plain
from torchcb.core.tokens import FIELDS, number_token, token
from torchcb.data.columns import as_text, factorise
from torchcb.data.contexts import CONTENT, NAME, Side, in_words
from torchcb.data.tokens import Bag, Bags, bag_of, joined, text_of


@dataclass(eq=False)
class HashedColumn:
    """Each row's index into the bags, and into the texts if the column has any."""

    codes: np.ndarray
    bags: Bags
    texts: np.ndarray | None

    @classmethod
    def of(cls, name: str, cells: Any, kind: str) -> Self:
        """The kind "name" is that of the column which names the candidates."""
        codes, distinct = factorise(cells)
        bags: list[Bag] = []
        texts = []
        for code, cell in enumerate(distinct):
            try:
                cell = plain(cell, f"column {name!r}")
                if kind == "name":
                    bags.append([(token(NAME, as_text(cell)), 1.0)])
                    texts.append(in_words(cell))
                    continue
                bags.append(bag_of(name, cell, kind))
                texts.append(text_of(name, cell, kind))
            except ValueError as error:
                raise ValueError(f"{error} in row {(codes == code).argmax() + 1}") from None
        return cls(
            codes,
            Bags.of(bags, f"column {name!r}"),
            np.array(texts, object) if any(texts) else None,
        )

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, codes=self.codes[rows])


def tokens_of(
    columns: list[HashedColumn], names: list[str], numbers: np.ndarray, unnamed: bool
) -> Side:
    """The tokens and texts of B rows, from these columns and from (B, p) numbers with `names`.

    Candidates that are `unnamed` get a first token that stands for all the others.
    """
    given = ~np.isnan(numbers)
    ids = np.array(list(map(number_token, names)), np.int64) * given
    bags = [*(c.bags.take(c.codes) for c in columns), (ids, np.where(given, numbers, 0))]
    tokens, values = (np.concatenate(part, 1) for part in zip(*bags, strict=True))
    if unnamed:
        whole = (tokens + values.view(np.int64) * 31).sum(1, keepdims=True) * 0x2545F4914F6CDD1D
        tokens = np.hstack([whole >> 16 << 16 | token(CONTENT, "") & FIELDS - 1, tokens])
        values = np.pad(values, ((0, 0), (1, 0)), constant_values=1)
    texts = zip(*(c.texts[c.codes] for c in columns if c.texts is not None), strict=True)
    return Side(None, torch.from_numpy(tokens), torch.from_numpy(values), list(map(joined, texts)))

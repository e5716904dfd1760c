"""A table's columns of ids, lists, text and dates, with each different cell hashed once."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from torchcb.core.requests import plain
from torchcb.core.tokens import token
from torchcb.data.columns import MISSING, as_text, factorise
from torchcb.data.contexts import NAME, in_words
from torchcb.data.tokens import Bag, Bags, bag_of, text_of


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
                if kind.startswith("date") and str(cell).strip().casefold() in MISSING:
                    cell = None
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

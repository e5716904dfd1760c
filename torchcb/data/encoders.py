"""Turn texts into vectors, once for each."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache
from os import PathLike, fspath
from threading import Lock
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchcb.core.checks import as_tensor, check_finite, check_shape
from torchcb.data.tokens import WORD

#: The length of a vector of n-grams, and how many of a text's characters go into it.
DIMENSIONS, CHARACTERS = 1024, 2000
CACHE_BYTES = 2**27
Model = str | PathLike[str] | Callable[[list[str]], Any] | None


class Encoder:
    """Gives each text a vector, and remembers the latest 128 MiB of those.

    Args:
        model: The name or the folder of a sentence-transformers model; a function from n texts to
            an (n, e) array; or None, for hashed character n-grams.
    """

    def __init__(self, model: Model = None) -> None:
        if not (model is None or isinstance(model, str | PathLike) or callable(model)):
            raise ValueError(f"encoder: expected a model's name or a function, got {model!r:.60}")
        self.model = fspath(model) if isinstance(model, PathLike) else model
        self._cache: OrderedDict[str, Tensor] = OrderedDict()
        self._bytes, self._mutex = 0, Lock()

    @property
    def name(self) -> str | None:
        """What a saved agent calls it."""
        if callable(self.model):
            return getattr(self.model, "__name__", type(self.model).__name__)
        return self.model

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """(n, e) float32, with zeros for an empty text. Some text must not be empty."""
        with self._mutex:
            cache, distinct = self._cache, list(dict.fromkeys(filter(None, texts)))
            if new := [text for text in distinct if text not in cache]:
                cache.update(zip(new, map(torch.clone, self._encode(new)), strict=True))
                self._bytes += sum(_size(text, cache[text]) for text in new)
            for text in distinct:
                cache.move_to_end(text)
            nothing = torch.zeros_like(cache[distinct[0]])
            vectors = torch.stack([cache.get(text, nothing) for text in texts])
            while self._bytes > CACHE_BYTES:
                self._bytes -= _size(*cache.popitem(last=False))
            return vectors

    def _encode(self, texts: list[str]) -> Tensor:
        model = _pretrained(self.model) if isinstance(self.model, str) else self.model or ngrams
        with torch.no_grad():
            vectors = getattr(model, "encode", model)(texts)
        vectors = as_tensor("encoder", vectors, "cpu").float()
        known = next(iter(self._cache.values()), None)
        check_shape("encoder", vectors, (len(texts), "e" if known is None else len(known)))
        check_finite("encoder", vectors)
        return vectors

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoder) and self.name == other.name

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.model,)


def ngrams(texts: list[str]) -> np.ndarray:
    """(n, `DIMENSIONS`) each word's runs of 3 to 5 characters, hashed with a random sign."""
    words = [" " + "  ".join(WORD.findall(text[:CHARACTERS].casefold())) + " " for text in texts]
    codes = np.frombuffer("".join(words).encode("utf-32-le", "surrogatepass"), np.uint32)
    owner = np.repeat(np.arange(len(texts)), list(map(len, words)))
    hashes, within = np.zeros(len(codes), np.uint64), np.ones(len(codes), bool)
    sums = np.zeros(len(texts) * DIMENSIONS)
    for size in range(1, 6):
        last = codes[size - 1 :]
        hashes = (hashes[: len(last)] + last) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
        within = within[: len(last)]
        if size >= 3:
            within = within & (codes[size - 2 : -1] != ord(" "))
            bits = (hashes[within] >> np.uint64(40)).astype(np.int64)
            places = owner[: len(last)][within] * DIMENSIONS + (bits >> 1) % DIMENSIONS
            sums += np.bincount(places, (bits & 1) * 2 - 1, len(sums))
    return (np.sign(sums) * np.sqrt(abs(sums))).reshape(len(texts), DIMENSIONS)


def _size(text: str, vector: Tensor) -> int:
    """The bytes of an entry in the cache. A tensor and its place there take about 1,000 more."""
    return len(text) + vector.nbytes + 1000


@lru_cache(2)
def _pretrained(name: str) -> Any:
    """Only weights are loaded, and none of the model's own code, whoever named it."""
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        advice = "in torchcb's folder, run pip install '.[text]'"
        raise ValueError(f"encoder: {name!r} needs sentence-transformers; {advice}") from error
    try:
        return SentenceTransformer(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise ValueError(f"encoder: the model {name!r} could not be loaded: {error}") from error

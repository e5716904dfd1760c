"""A front page of news, as raw ids."""

from typing import Any

import torch

from torchcb.core import Requests, generator
from torchcb.core.checks import check_count, check_seed
from torchcb.data import Schema
from torchcb.envs.base import Environment, Rounds

SEGMENTS, TOPICS, LIVE, OFFERED, REPLACED, BLOCK = 10, 6, 60, 10, 12, 1000


class News(Environment):
    """Readers click about one article in 50, and articles come and go.

    A request has a reader's `segment` and `publisher`, and offers 10 of the 60 live articles, each
    with an `id`, a `topic` and a `quality`. The log-odds of a click add up the segment's and the
    publisher's taste for the topic, the quality, and a hidden appeal. `context.requests` has the
    raw rows.

    Args:
        publishers: How many there are. The n-th has a share of the readers of about n^-1.2.
        turnover: After each so many rounds, the 12 oldest articles are replaced.
        seed: Fixes the tastes, the articles and the rounds.
    """

    unsaved = ("_block",)

    def __init__(self, publishers: int = 50_000, turnover: int = 10_000, seed: int = 0) -> None:
        super().__init__()
        self.publishers = check_count("publishers", publishers)
        self.turnover, self.seed = check_count("turnover", turnover), check_seed(seed)
        self.schema: Schema = Schema(open=True)
        self.spec = self.schema.spec((0, 1))
        stream = generator(self.seed, "tastes")
        self._of_segments = 0.5 * torch.randn(SEGMENTS, TOPICS, generator=stream, device="cpu")
        self._of_publishers = 0.7 * torch.randn(publishers, TOPICS, generator=stream, device="cpu")
        self._shares = torch.arange(1.0, publishers + 1, device="cpu") ** -1.2
        self._block: tuple[int, list[Any]] | None = None

    def draw(self, start: int, stop: int) -> Rounds:
        if not 0 <= start < stop:
            raise ValueError(f"start, stop: expected 0 <= start < stop, got {start}, {stop}")
        drawn = []
        for index in range(start // BLOCK, (stop - 1) // BLOCK + 1):
            if self._block is None or self._block[0] != index:
                with torch.device("cpu"):
                    self._block = index, self._sample(index)
            drawn += self._block[1][max(start - index * BLOCK, 0) : stop - index * BLOCK]
        rows, offers, rewards, means = map(list, zip(*drawn, strict=True))
        context = self.schema.context(Requests(rows, offers))
        context.round += start
        return Rounds(context, *(torch.tensor(part, device="cpu") for part in (rewards, means)))

    def _sample(self, index: int) -> list[Any]:
        """Each round of a block: its row, its offer, and the articles' rewards and means."""
        stream = generator(self.seed, "rounds", index)
        segment = torch.randint(SEGMENTS, (BLOCK,), generator=stream)
        publisher = self._shares.multinomial(BLOCK, replacement=True, generator=stream)
        oldest = (index * BLOCK + torch.arange(BLOCK)) // self.turnover * REPLACED
        offered = torch.rand(BLOCK, LIVE, generator=stream).argsort(1)[:, :OFFERED]
        numbers, places = (offered + oldest.unsqueeze(1)).unique(return_inverse=True)
        articles, appeals = zip(*map(self._article, numbers.tolist()), strict=True)
        topic = torch.tensor([int(article["topic"][1:]) for article in articles])[places]
        tastes = self._of_segments[segment] + self._of_publishers[publisher]
        means = (-4.6 + tastes.gather(1, topic) + torch.tensor(appeals)[places]).sigmoid()
        rewards = (torch.rand(BLOCK, 1, generator=stream) < means).float()
        readers = zip(segment.tolist(), publisher.tolist(), strict=True)
        rows = [{"segment": f"s{s}", "publisher": f"p{p}"} for s, p in readers]
        offers = [[articles[place] for place in row] for row in places.tolist()]
        return list(zip(rows, offers, rewards.tolist(), means.tolist(), strict=True))

    def _article(self, number: int) -> tuple[dict[str, Any], float]:
        """What a request shows of it, and what it adds to the log-odds."""
        stream = generator(self.seed, "article", number)
        topic = torch.randint(TOPICS, (), generator=stream).item()
        quality, hidden = torch.randn(2, generator=stream).tolist()
        shown = {"id": f"a{number}", "topic": f"t{topic}", "quality": quality}
        return shown, 0.3 * quality + 0.4 * hidden

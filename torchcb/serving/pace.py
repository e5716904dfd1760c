"""How much a ledger's thread learns in one turn, during which calls must wait."""

#: A turn aims at so many seconds of work, and may always take so many decisions.
SECONDS, FEWEST = 0.02, 8


class Pace:
    """Sizes each turn by the speed of the last one, since oracles differ and change.

    Args:
        made: How many decisions the ledger has made so far.
    """

    def __init__(self, made: int) -> None:
        self.made, self.size, self.behind = made, FEWEST, False

    def limit(self, made: int) -> int:
        """While behind, it outnumbers the new decisions, so that a backlog shrinks at any load."""
        new, self.made = made - self.made, made
        return max(self.size, FEWEST + new * self.behind)

    def note(self, learned: int, seconds: float, behind: bool) -> None:
        """Take in how a turn went, and whether it left work."""
        if learned and (behind or seconds > SECONDS):  # a short last turn is mostly fixed cost
            fitting = int(learned * SECONDS / max(seconds, SECONDS / 100))
            self.size = max(FEWEST, min(fitting, 2 * self.size))
        self.behind = behind

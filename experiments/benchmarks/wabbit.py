"""Vowpal Wabbit's SquareCB, and the text that it reads."""

from collections.abc import Sequence


class Wabbit:
    """It runs at its defaults, with a linear model for each action, as --cbify sets it up."""

    def __init__(self, actions: int) -> None:
        from vowpalwabbit import Workspace

        options = "--cb_explore_adf --squarecb -q xa --ignore_linear x --noconstant"
        self.workspace = Workspace(options, quiet=True)
        self.actions = [f"|a action{index}" for index in range(actions)]

    def unlabelled(self, shared: str) -> list[str]:
        return [shared, *self.actions]

    def labelled(self, shared: str, action: int, reward: float, propensity: float) -> list[str]:
        lines = self.unlabelled(shared)
        lines[1 + action] = f"0:{1 - reward}:{propensity} {self.actions[action]}"
        return lines


def shared_line(row: Sequence[float]) -> str:
    return "shared |x " + " ".join(f"column{j}:{value:.6g}" for j, value in enumerate(row) if value)

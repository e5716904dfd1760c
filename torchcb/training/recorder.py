"""A run's exact curves, its checkpoints and its progress bar."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import torch
from lightning import Callback
from tqdm.auto import tqdm

from torchcb.agents import RegressionAgent
from torchcb.core import Decision, seeded
from torchcb.core.files import keep_previous, naming
from torchcb.data import Schema
from torchcb.storage import saving
from torchcb.training.dashboard import Dashboard
from torchcb.training.folder import RunFolder
from torchcb.training.module import BanditModule

ROWS_AT_ONCE = 100


class Recorder(Callback):
    """Keeps a run's folder up to date, and puts a run back as its checkpoint has it.

    Args:
        module: The run.
        folder: Its folder.
        callbacks: The others, whose states go into the checkpoint.
        device: The kind of device that it runs on.
        every: Seconds between checkpoints.
    """

    def __init__(
        self,
        module: BanditModule,
        folder: RunFolder,
        callbacks: Sequence[Callback],
        device: str,
        every: float,
    ) -> None:
        self.module, self.folder, self.callbacks, self.every = module, folder, callbacks, every
        module.checkpointed = True
        self.settings = module.settings() | {"device": device}
        self.dashboard = Dashboard(folder.path)
        self.latest: Decision | None = None
        self.started = self.saved = time.perf_counter()

    def summary(self) -> dict[str, Any]:
        totals = self.module.totals
        return {
            "rounds": self.module.stream.position,
            "regret": totals.regret,
            "reward": totals.reward,
            "oracle_loss": totals.oracle_loss,
            "updates": self.module.agent.updates - self.module.earlier_updates,
            "seconds": time.perf_counter() - self.started,
        }

    def save(self) -> None:
        self.module.check_savable()
        run = {
            "settings": self.settings,
            "rounds": self.module.stream.rounds,
            "seconds": time.perf_counter() - self.started,
            "stream": self.module.stream.state_dict(),
            "delay": self.module.delay.state_dict(),
            "totals": self.module.totals.state_dict(),
            "callbacks": {callback.state_key: callback.state_dict() for callback in self.callbacks},
            "logs": self.folder.log_sizes(),
        }
        saving.write(self.folder.checkpoint, self.module.agent, run=run)
        self.saved, self.kept = time.perf_counter(), self.module.stream.position

    def restore(self) -> None:
        """Go back to the checkpoint, if this is the run that wrote it."""
        saved = saving.read(self.folder.checkpoint, self.folder.previous)
        if "run" not in saved:
            raise ValueError(f"resume: {self.folder.checkpoint} holds an agent, but no run")
        run = saved["run"]
        self._refuse_changes(run["settings"], saved["format"], run["rounds"])
        self.module.agent.load_state_dict(saved["state"])
        if "schema" in saved and (env := self.module.stream.env).schema:
            # The data are the same, and what was learned holds only under the run's own scales.
            schema = Schema.from_plain(saved["schema"], env.schema.encoder.model)
            self.module.agent.schema = env.schema = schema
        self.module.stream.load_state_dict(run["stream"])
        self.module.delay.load_state_dict(run["delay"])
        self.module.totals.load_state_dict(run["totals"])
        for callback in self.callbacks:
            if state := run["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)
        self.started -= run["seconds"]
        self.folder.rewind(run["logs"])

    @contextmanager
    def recording(self, progress: bool) -> Iterator[None]:
        """Open the logs. End with a checkpoint, or else tell the error where the last one is."""
        start, total = self.module.stream.position, self.module.stream.rounds
        self.dashboard.first_round = start and start + 1
        self.rows = [] if self.folder.curves.exists() else [",".join(self.summary())]
        try:
            with (
                closing(self.dashboard.experiment),
                tqdm(initial=start, total=total, disable=not progress, **_bar_style()) as self.bar,
            ):
                yield
                self._flush_and_save()
        except Exception as error:
            with suppress(OSError):
                self._flush()
            error.add_note(f"{self.folder.checkpoint} holds the run after round {self.kept:,}.")
            raise

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        self.latest, summary = outputs["step"].decision, self.summary()
        self.rows.append(",".join("" if cell is None else str(cell) for cell in summary.values()))
        if not self.bar.disable:
            self.bar.set_postfix_str(f"regret {summary['regret']:,.1f}", refresh=False)
            self.bar.update(summary["rounds"] - self.bar.n)
        if time.perf_counter() - self.saved >= self.every:
            self._flush_and_save()
        elif len(self.rows) >= ROWS_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        rows, self.rows = self.rows, []
        with naming(self.folder.curves), self.folder.curves.open("a", newline="") as file:
            file.writelines(f"{row}\n" for row in rows)

    def _flush_and_save(self) -> None:
        if self.module.stream.position == self.kept:
            return
        self._flush()
        self._try_the_oracle()
        keep_previous(self.folder.checkpoint, self.folder.previous)
        self.save()

    def _try_the_oracle(self) -> None:
        """An update that ruins an oracle shows only when it next predicts. Do not save the ruin."""
        agent, latest = self.module.agent, self.latest
        if isinstance(agent, RegressionAgent) and latest and "predictions" in latest.extras:
            context = latest.context[:16].to(agent.device)
            with torch.no_grad(), seeded(agent.seed, "checkpoint", device=agent.device):
                agent.predictions(agent.as_context(context) if "cell" in latest.extras else context)

    def _refuse_changes(self, before: dict[str, Any], format: int, rounds: int) -> None:
        place, total = self.folder.path, self.module.stream.rounds
        if total < rounds or (total > rounds and self.module.agent.needs_horizon):
            why = "a run cannot shrink" if total < rounds else "this agent plans for its horizon"
            raise ValueError(f"resume: rounds is {total}, but {place} has {rounds}, and {why}")
        self.module.refuse_changes(before, format, self.settings, place)


class Announcement(Callback):
    """Prints a text above the progress bar, once the run can no longer be refused."""

    def __init__(self, text: str) -> None:
        self.text = text

    def on_train_start(self, *_: Any) -> None:
        tqdm.write(self.text, sys.stderr)


def _bar_style() -> dict[str, Any]:
    """A bar in a log file is redrawn seldom, since each redraw stays there."""
    return {"unit": " rounds", "miniters": 1, "mininterval": 0.1 if sys.stderr.isatty() else 10}

"""Every agent, oracle and reduction, through each interface that plays rounds."""

import io
import time
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial
from inspect import signature
from tempfile import TemporaryDirectory

import numpy as np
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback

import torchcb
from benchmarks.cells import Cell, Growth, Result, Timing, clocked, mean_seconds, print_grid
from benchmarks.options import Options
from benchmarks.subjects import Subject, exported, find_subjects, oracle_options
from torchcb import cli, envs
from torchcb.envs import Environment

#: K and d.
USUAL = 10, 32
SHAPES = {
    "K = d = 2": (2, 2),
    "K = 10, d = 32": USUAL,
    "K = 1,000": (1000, 32),
    "K = 10,000": (10_000, 32),
    "d = 200": (10, 200),
    "d = 2,000": (10, 2000),
}
#: Every action must be scored, and least squares touches d^2 numbers for a row.
GROWTHS = [
    Growth("p in K", "K = 1,000", "K = 10,000", 10, needed=1),
    Growth("p in d", "d = 200", "d = 2,000", 10, needed=2),
]
BATCH, HORIZON = 50, 10**6


def problem(kind: type[Environment], shape: tuple[int, int]) -> Environment:
    """An environment with K actions and d features, as far as it can be told them."""
    sizes = dict(zip(("actions", "features"), shape, strict=True))
    return kind(**{name: sizes[name] for name in signature(kind).parameters if name in sizes})


@cache
def warm_up() -> None:
    """Make the imports that a first run makes, so that no cell is charged for them."""
    with TemporaryDirectory() as out:
        quietly("train", "--env", "Linear", "--rounds", "30", "--device", "cpu", "--out", out)


def quietly(*arguments: str) -> None:
    """Run the torchcb command in this process."""
    with redirect_stdout(io.StringIO()), redirect_stderr(errors := io.StringIO()):
        if cli.main(arguments):
            raise ValueError(errors.getvalue().strip().splitlines()[-1])


def time_calls(
    subject: Subject, shape: tuple[int, int], size: int, budget: float, before: int
) -> Timing:
    """`act` and `learn` on `size` rounds at once, after two batches of `before` rounds in all."""
    env = problem(subject.problem, shape)
    agent = subject.build(env, HORIZON)

    def step(size: int) -> float:
        rounds = env.draw(agent.rounds, agent.rounds + size)
        start = time.perf_counter()
        decision = agent.act(rounds.context)
        acting = time.perf_counter() - start
        return acting + clocked(agent.learn, decision, env.play(rounds, decision.action).reward)

    for _ in range(2):
        step(max(1, before // 2))
    return Timing(mean_seconds(partial(step, size), budget) / size)


def call_columns(size: int, options: Options) -> dict[str, Cell]:
    timer = partial(time_calls, size=size, budget=0.1 * options.patience, before=2)
    return {name: partial(timer, shape=shape) for name, shape in SHAPES.items()}


def one_row(options: Options) -> None:
    """act and learn, one row at a time."""
    warm_up()
    columns, late = call_columns(1, options), options.count(4000)
    columns[f"After {late:,} rounds"] = partial(columns["K = 10, d = 32"], before=late)
    title = "`act` and `learn`, one row at a time: us a round."
    print_grid(title, find_subjects(), columns, GROWTHS, options, limit=6)


def batches(options: Options) -> None:
    """act and learn, in batches."""
    warm_up()
    title = f"`act` and `learn`, {BATCH} rows at a time: us a round."
    print_grid(title, find_subjects(), call_columns(BATCH, options), GROWTHS, options, limit=4)


def time_train(
    subject: Subject, shape: tuple[int, int], marks: list[int], budget: float, size: int | None
) -> list[Result]:
    """The cost of one run's rounds up to each mark. The last is the run's end."""
    env = problem(subject.problem, shape)
    agent, start, passed = subject.build(env, marks[-1]), time.perf_counter(), []

    def so_far(mark: int) -> Timing:
        seconds = (time.perf_counter() - start) / agent.rounds
        return Timing(seconds, agent.rounds if agent.rounds < mark else None)

    def watch(trainer: Trainer, *_: object) -> None:
        passed.extend(so_far(mark) for mark in marks[len(passed) : -1] if agent.rounds >= mark)
        trainer.should_stop |= time.perf_counter() > start + budget

    callbacks = [LambdaCallback(on_train_batch_end=watch)]
    torchcb.train(agent, env, marks[-1], "run", batch_size=size, device="cpu", callbacks=callbacks)
    return [*passed, *map(so_far, marks[len(passed) :])]


def time_command(subject: Subject, rounds: int) -> Result:
    env = problem(subject.problem, USUAL)
    if subject.oracle and oracle_options(subject.oracle, env.spec):
        return "needs code"
    given = {"env": subject.problem.__name__, "env.actions": USUAL[0], "env.features": USUAL[1]}
    given |= {"agent": subject.agent.__name__, "rounds": rounds, "device": "cpu", "out": "run"}
    for option, part in (("oracle", subject.oracle), ("agent.learner", subject.learner)):
        if part:
            given[option] = part.__name__
    for name, array in subject.options(env).items():
        np.save(name, array)
        given[f"agent.{name}"] = f"{name}.npy"
    arguments = [word for name, value in given.items() for word in (f"--{name}", str(value))]
    return Timing(clocked(quietly, "train", *arguments) / rounds)


def train(options: Options) -> None:
    """torchcb.train and the command torchcb train, with all their logging and checkpoints."""
    warm_up()
    usual, few = options.count(10_000), options.count(20)
    short, long = f"{usual:,} rounds", f"{10 * usual:,} rounds"
    usually = partial(time_train, shape=USUAL, budget=7 * options.patience, size=None)
    large = partial(time_train, marks=[few], budget=options.patience, size=10)
    columns = {
        (short, long): partial(usually, marks=[usual, 10 * usual]),
        **{name: partial(large, shape=SHAPES[name]) for name in ("K = 10,000", "d = 2,000")},
        f"The command, {few:,} rounds": partial(time_command, rounds=few),
    }
    title = (
        f"`torchcb.train`, after imports: us a round. K = {USUAL[0]} and d = {USUAL[1]}; "
        f"the large problems play {few} rounds in batches of 10, so checkpoints weigh most."
    )
    growth = Growth("p in rounds", short, long, 10, needed=0)
    print_grid(title, find_subjects(), columns, [growth], options, limit=8)


def time_environment(kind: type[Environment], shape: tuple[int, int], budget: float) -> Result:
    env, start = problem(kind, shape), 0
    if shape != USUAL and env.spec == problem(kind, USUAL).spec:
        return "fixed"
    first = torchcb.Uniform if kind is not envs.Product else torchcb.ProductReduction
    action = first(env.spec).act(env.draw(0, BATCH).context).action

    def play() -> None:
        nonlocal start
        env.play(env.draw(start := start + BATCH, start + BATCH), action)

    return Timing(mean_seconds(partial(clocked, play), budget) / BATCH)


def environments(options: Options) -> None:
    """The simulated environments alone: draw and play."""
    kinds = {kind.__name__: kind for kind in exported(envs, envs.Simulation)}
    timer = partial(time_environment, budget=0.05 * options.patience)
    columns = {name: partial(timer, shape=shape) for name, shape in SHAPES.items()}
    growths = [Growth(g.title, g.small, g.large, g.factor, needed=1) for g in GROWTHS]
    title = f"`draw` and `play`, {BATCH} rounds at a time: us a round."
    print_grid(title, kinds, columns, growths, options, limit=3)

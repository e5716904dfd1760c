"""torchcb beside other libraries, in one process, taking turns so that all meet the same noise."""

import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch

import torchcb
from benchmarks.markdown import figure, print_row, start_table
from benchmarks.options import Options
from benchmarks.wabbit import Wabbit, shared_line
from torchcb.envs import Rounds, Table

#: Plays the round of that number and learns from it. Returns the action.
Player = Callable[[int], int]
FEATURES, ACTIONS, TURN = 32, 10, 200


def torchcb_player(rounds: Rounds, arrays: bool = False) -> Player:
    agent = torchcb.SquareCB(torchcb.oracles.Ridge(torchcb.Spec(FEATURES, ACTIONS)))
    rows = [row.numpy() if arrays else row for row in rounds.context.x.split(1)]
    rewards = [
        [[reward] if arrays else torch.tensor([reward]) for reward in row]
        for row in rounds.rewards.tolist()
    ]

    def play(round: int) -> int:
        decision = agent.act(rows[round])
        action = decision.action.item()
        agent.learn(decision, rewards[round][action])
        return action

    return play


def wabbit_player(rounds: Rounds, formatted: bool = False) -> Player:
    """Formats a row once, for both calls; or, if it is `formatted`, before the clock starts."""
    rows, rewards = rounds.context.x.tolist(), rounds.rewards.tolist()
    wabbit, draws = Wabbit(len(rewards[0])), random.Random(0)
    lines = list(map(shared_line, rows)) if formatted else []

    def play(round: int) -> int:
        shared = lines[round] if formatted else shared_line(rows[round])
        probs = wabbit.workspace.predict(wabbit.unlabelled(shared))
        (action,) = draws.choices(range(len(probs)), probs)
        lesson = wabbit.labelled(shared, action, rewards[round][action], probs[action])
        wabbit.workspace.learn(lesson)
        return action

    return play


def gittins_player(rounds: Rounds) -> Player:
    import gittins

    state = gittins.create(bits=12, horizon=3600.0)
    rows = [{f"column{j}": v for j, v in enumerate(row)} for row in rounds.context.x.tolist()]
    rewards = rounds.rewards.tolist()
    candidates = [(f"action{index}", {}) for index in range(ACTIONS)]

    def play(round: int) -> int:
        record = gittins.decide(state, rows[round], candidates, float(round), "benchmark")
        gittins.learn(state, record.decision_id, rewards[round][record.chosen], float(round))
        return record.chosen

    return play


#: For each entrant, the module that it needs and what makes its player.
ENTRANTS = {
    "torchcb, tensors": ("torchcb", torchcb_player),
    "torchcb, a NumPy row and a list": ("torchcb", partial(torchcb_player, arrays=True)),
    "Vowpal Wabbit, formatting the row as text": ("vowpalwabbit", wabbit_player),
    "Vowpal Wabbit, given the text": ("vowpalwabbit", partial(wabbit_player, formatted=True)),
    "gittins, given a dict": ("gittins", gittins_player),
}


def one_decision(options: Options) -> None:
    """One act and learn of SquareCB with Ridge, beside Vowpal Wabbit and gittins."""
    total, stream = TURN * options.count(25), torch.Generator().manual_seed(0)
    x = torch.randn(total, FEATURES, generator=stream)
    labels = (x @ torch.randn(FEATURES, ACTIONS, generator=stream)).argmax(1)
    rounds = Rounds(torchcb.Context(x), torch.eye(ACTIONS)[labels])
    players = {name: make(rounds) for name, (needs, make) in ENTRANTS.items() if find_spec(needs)}
    seconds, actions = {name: [] for name in players}, {name: [] for name in players}
    for first in range(0, total, TURN):
        for name, play in players.items():
            start = time.perf_counter()
            actions[name] += map(play, range(first, first + TURN))
            seconds[name].append((time.perf_counter() - start) / TURN)
    title = f"One decision and its reward: d = {FEATURES}, K = {ACTIONS}, {total:,} rounds."
    start_table(title, "Library", "Median, us", "Fastest turn, us", "Mistakes")
    for name in ENTRANTS:
        if name not in players:
            print_row(name, "not installed", "", "")
            continue
        times = (figure(1e6 * pick(seconds[name])) for pick in (statistics.median, min))
        print_row(name, *times, f"{int((torch.tensor(actions[name]) != labels).sum()):,}")


def default_agent(options: Options) -> None:
    """The default agent under torchcb.train on real tables, beside Vowpal Wabbit's Python loop."""
    tables = {path.name.split(".")[0]: Table.from_file(path) for path in options.tables}
    title = "The default agent, with logging: us a round, the median of three runs."
    start_table(title, "Table", "Rounds", "torchcb", "Vowpal Wabbit")
    for name, env in (tables or {"digits": Table.digits()}).items():
        rounds = min(env.length, options.count(10_000))
        timers = [time_train, time_wabbit] if find_spec("vowpalwabbit") else [time_train]
        runs = [[timer(env, rounds) for timer in timers] for _ in range(3)]
        times = [figure(1e6 * statistics.median(t) / rounds) for t in zip(*runs, strict=True)]
        print_row(name, f"{rounds:,}", *[*times, "not installed"][:2])


def time_train(env: Table, rounds: int) -> float:
    agent, train = torchcb.SquareCB(torchcb.oracles.default(env.spec)), torchcb.train
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        train(agent, env, rounds, out, device="cpu")
        return time.perf_counter() - start


def time_wabbit(env: Table, rounds: int) -> float:
    play, start = wabbit_player(env.draw(0, rounds)), time.perf_counter()
    for round in range(rounds):
        play(round)
    return time.perf_counter() - start

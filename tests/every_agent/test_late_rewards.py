"""A reward teaches the decision that it belongs to, once, and at that decision's age."""

import copy
import shutil
from functools import partial

import torch

from torchcb import Ledger, Spec

from .roster import AGENTS, OVER_AN_ORACLE, Network, because, build, every_agent, problem


@every_agent()
def test_a_ledger_joins_by_id_and_once_across_a_restart(name, context, tmp_path):
    agent, reward = build(name), torch.arange(20.0) ** 2
    twin, late = copy.deepcopy(agent), [13, 2, 19, 7, 0]
    with Ledger(agent, window=10, folder=tmp_path, hold=False) as ledger:
        ids = ledger.act(context, now=0)[0]
        assert ledger.reward([ids[4], ids[4]], [reward[4].item(), -5], now=2) == [True, False]
    module = Network(problem(name).spec) if name == "SquareCB-Neural" else None
    with Ledger.load(tmp_path, module) as ledger:
        counted = ledger.reward([ids[row] for row in (4, *late)], reward[[4, *late]], now=3)
    assert counted == [False] + [True] * 5

    decision = twin.act(context)
    for rows in ([4], late):
        twin.learn(decision[rows], reward[rows])
    assert ledger.agent.learned == 6
    ours, expected = (one.state_dict() for one in (ledger.agent, twin))
    floats = [key for key, value in ours.items() if value.is_floating_point()]
    torch.testing.assert_close(*({key: state[key] for key in floats} for state in (ours, expected)))


@every_agent()
def test_a_killed_ledger_has_the_same_agent_again(name, context, tmp_path):
    with Ledger(build(name), 10, tmp_path / "live", checkpoint_every=1e9) as ledger:
        for now in range(0, 25, 5):
            ledger.reward(ledger.act(context, now=now)[0], torch.arange(20.0) / 20, now=now)
        shutil.copytree(tmp_path / "live", tmp_path / "killed")
    module = Network(problem(name).spec) if name == "SquareCB-Neural" else None
    with Ledger.load(tmp_path / "killed", module) as again:
        assert (again.agent.rounds, again.agent.learned, len(again)) == (100, 60, 40)
    states = again.agent.state_dict(), ledger.agent.state_dict()
    torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)


@every_agent(
    [name for name in AGENTS if name.partition("-")[0] in OVER_AN_ORACLE],
    **because(
        "its oracle cannot forget",
        "SquareCB-Kernel",
        *(name for name in AGENTS if name.endswith("NeuralLinear")),
    ),
)
def test_old_rewards_that_come_last_are_still_old(name):
    """Action 0 paid in the first rounds and action 1 in the latest, which are fewer."""
    options = {"budget": 10**6} if name == "ExploreFirst" else {}
    agent = AGENTS[name](
        Spec(0, 2, action_features=2), partial(AGENTS[name].oracle, half_life=100), **options
    )
    old, _, new = (agent.act(torch.empty(n, 0), torch.eye(2)) for n in (400, 600, 200))
    agent.learn(new, new.action == 1)
    agent.learn(old, old.action == 0)
    predictions = agent.act(action_features=torch.eye(2)).extras["predictions"][0]
    assert predictions[1] - predictions[0] > 0.5

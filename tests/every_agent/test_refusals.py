"""Bad settings and bad feedback are refused by name, and change nothing."""

import inspect
import math
import re
from dataclasses import replace

import pytest
import torch

import torchcb

from .roster import CLASSES, build, every_agent

#: Settings, beyond NaN and negative numbers, at which an agent could not explore or learn.
DEGENERATE = {
    "batches": [0],
    "budget": [0, 0.5, None],
    "draws": [0],
    "epsilon": [0, 1.5, "fast"],
    "eta_scale": [0],
    "floor": [2],
    "gamma_scale": [0],
    "learner": ["best"],
    "lr": [0],
    "max_contexts": [0],
    "net_size": [0],
    "penalty": [0],
    "policies": [0, 2.5, "linear", torch.nn.ReLU(), [min, max]],
    "scale": [0],
    "small": ["gain"],
    "temperature": [0, math.inf],
}


@every_agent(CLASSES)
def test_a_degenerate_setting_is_refused_by_name(name):
    for option, parameter in inspect.signature(getattr(torchcb, name)).parameters.items():
        number = re.search(r"(?<!\[)\b(float|int)\b(?!\])", str(parameter.annotation))
        for value in DEGENERATE.get(option, []) + ([math.nan, -1] if number else []):
            with pytest.raises(ValueError, match=f"^{option}: .*expected"):
                build(name, **{option: value})


@pytest.mark.parametrize("policies", [None, torch.nn.Linear(1, 1)])
def test_exp4_refuses_policies_that_it_cannot_list(policies):
    with pytest.raises(ValueError, match=r"^policies: expected"):
        build("EXP4", policies=policies)


@pytest.mark.parametrize(
    ("name", "option"),
    [("LinTS", "draws"), ("EXP4", "policies"), ("PolicyExploreFirst", "policies")],
)
def test_a_setting_that_cannot_fit_in_memory_is_refused_with_its_size(name, option):
    with pytest.raises(ValueError, match=f"^{option}: .* would need [0-9,.]+ GiB"):
        build(name, **{option: 10**13})


def spoiled(values, bad):
    values = values.clone()
    values[7] = bad
    return values


@every_agent()
def test_bad_feedback_is_refused_by_row(name, trained, context, unchanged, device):
    agent, reward = trained.to(device), torch.ones(20)
    decision = agent.act(context)
    with unchanged(agent):
        for bad in (math.nan, math.inf):
            with pytest.raises(ValueError, match=r"^reward: .*row 7"):
                agent.learn(decision, spoiled(reward, bad))
        for bad in (0, 50, -0.5, math.nan):
            with pytest.raises(ValueError, match=r"^propensity: .*row 7"):
                agent.learn(replace(decision, propensity=spoiled(decision.propensity, bad)), reward)
        with pytest.raises(ValueError, match=r"^reward: expected shape \(20,\)"):
            agent.learn(decision, reward[:, None])


@every_agent()
def test_a_context_with_nan_is_refused_by_row(name, trained, context, unchanged):
    part = "action_features" if context.choices is None else "choices"
    with unchanged(trained), pytest.raises(ValueError, match=f"^{part}: .*row 7"):
        trained.act(**{part: spoiled(getattr(context, part), math.nan)})

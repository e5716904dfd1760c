import pytest

import torchcb
from torchcb import Spec
from torchcb.storage import catalogue
from torchcb.testing import check_agent

from .roster import AGENTS, CLASSES, ORACLES, OVER_AN_ORACLE, every_agent, problem


def test_no_agent_and_no_oracle_is_left_out():
    assert sorted(CLASSES) == catalogue.names(torchcb.Agent)
    assert sorted(ORACLES) == catalogue.names(torchcb.Oracle)
    regression = torchcb.agents.RegressionAgent
    over = [n for n in CLASSES if issubclass(getattr(torchcb, n), regression)]
    assert sorted(over) == sorted([*OVER_AN_ORACLE, "LinTS", "LinUCB"])  # those make their own


@every_agent(
    SpannerIGW="it needs action features",
    ProductReduction="it needs a product context",
    SquareCB="check_oracle runs this over each oracle, in the oracles' own tests",
)
def test_conforms_with_features_of_the_round_alone(name, device):
    check_agent(lambda spec: AGENTS[name](spec).to(device), Spec(4, 3))


@every_agent(SquareCB="check_oracle runs this over each oracle, in the oracles' own tests")
def test_conforms_with_action_features(name, device):
    env = problem(name) if name == "ProductReduction" else None
    check_agent(lambda spec: AGENTS[name](spec).to(device), Spec(2, None, 3, (0, 1)), env)


def test_spanner_igw_refuses_actions_without_features():
    with pytest.raises(ValueError, match="SpannerIGW needs action_features"):
        AGENTS["SpannerIGW"](Spec(4, 3))


@every_agent(CLASSES, ProductReduction="it is made for one")
def test_refuses_a_product_context(name):
    with pytest.raises(ValueError, match="product context"):
        AGENTS[name](Spec(0, 2, coordinates=3))

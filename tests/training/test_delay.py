import json

import pytest
import torch

import torchcb
from torchcb.cli import main
from torchcb.envs import Linear
from torchcb.oracles import Ridge
from torchcb.training import BanditModule

ENV = Linear(3, 4)


def new_agent():
    return torchcb.SquareCB(Ridge(ENV.spec, centre=False))  # it does not depend on the batches


@pytest.mark.parametrize(("batch_size", "delay"), [(1, 1), (7, 3), (7, 30), (None, 50)])
def test_the_agent_has_learned_exactly_the_rounds_that_are_old_enough(batch_size, delay, device):
    module, oracle = (
        BanditModule(new_agent().to(device), ENV, 200, batch_size, delay),
        Ridge(ENV.spec, centre=False),
    )
    module.automatic_optimization = False
    for rounds in module.stream:
        step = module.training_step(rounds)["step"]
        assert module.agent.learned == max(module.stream.position - delay, 0)
        early = rounds.context.round < 200 - delay
        oracle.update(
            rounds.context[early], step.decision.action.cpu()[early], step.outcome.reward[early]
        )
    torch.testing.assert_close(module.agent.oracle.fit.solution.cpu(), oracle.fit.solution)


def test_a_delayed_run_resumes_exactly(tmp_path):
    options = {"batch_size": 20, "delay": 35, "device": "cpu"}
    straight, resumed = new_agent(), new_agent()
    whole = torchcb.train(straight, ENV, 200, tmp_path / "a", **options)
    torchcb.train(new_agent(), ENV, 100, tmp_path / "b", **options)
    with pytest.raises(ValueError, match="delay is 5"):
        torchcb.train(new_agent(), ENV, 200, tmp_path / "b", resume=True, **options | {"delay": 5})
    rest = torchcb.train(resumed, ENV, 200, tmp_path / "b", resume=True, **options)
    assert rest.regret == whole.regret
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), rtol=0, atol=0)


def test_the_command_takes_a_delay(tmp_path):
    command = "train --env Linear --oracle Ridge --rounds 50 --batch-size 10 --delay 30 --out"
    assert main([*command.split(), str(tmp_path)]) == 0
    assert json.loads((tmp_path / "result.json").read_text())["updates"] == 2


def test_rounds_of_raw_requests_wait_too(tmp_path):
    env = torchcb.envs.News(publishers=10)
    agent = torchcb.SquareCB(torchcb.oracles.Hashed(env.spec))
    torchcb.train(agent, env, 20, tmp_path, delay=5, device="cpu")
    assert agent.learned == 15

"""The seed and the saved state fix all that an agent does, and acting keeps nothing."""

import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

import torchcb
import torchcb.storage.saving

from .conftest import ROUNDS
from .roster import NO_ACTIONS, Network, build, every_agent, problem


@every_agent()
def test_continues_exactly_from_a_file_that_holds_no_pickled_code(name, play, device, tmp_path):
    env, path = problem(name), tmp_path / "agent.pt"
    agent = build(name, floor=0.0 if env.spec.coordinates else 0.01, seed=3).to(device)
    play(agent, env, 60, batch_size=30)
    torchcb.save(agent, path)
    assert torch.load(path, weights_only=True)["format"] == torchcb.storage.saving.FORMAT
    module = Network(env.spec) if name == "SquareCB-Neural" else None
    loaded = torchcb.load(path, module).to(device)
    assert torch.equal(*(play(one, env, ROUNDS, 60, batch_size=45) for one in (agent, loaded)))
    torch.testing.assert_close(loaded.state_dict(), agent.state_dict(), rtol=0, atol=0)


@every_agent()
def test_seeds_differ_and_repeat(name, play):
    """The floor gives a deterministic agent something to draw."""
    env = problem(name)
    floor = 0.0 if env.spec.coordinates else 0.05
    first, again, other = (
        play(build(name, floor=floor, seed=seed), env, 40, batch_size=20) for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@every_agent()
def test_memory_does_not_grow_with_predictions(name, trained, context):
    """A pickle holds all that the agent can reach, whether or not that is in its state."""
    sizes, kept = [], []
    for _ in range(2):
        for _ in range(5):
            decision = trained.act(context)
            assert trained.probs(context).grad_fn is decision.probs.grad_fn is None
            kept.append(weakref.ref(decision.probs))
        sizes.append(len(pickle.dumps(trained)))
    del decision
    assert not any(reference() is not None for reference in kept)
    assert sizes[1] < sizes[0] + 100  # counters and addresses may gain a digit


@every_agent()
def test_makes_tensors_on_its_own_device(name, context):
    agent, reward = build(name), torch.arange(20.0)
    masked = context[:]
    if context.choices is None:
        masked.mask = torch.ones(20, 6, dtype=torch.bool)
    with torch.device("meta"):
        for given in (context, masked, context):
            agent.learn(decision := agent.act(given), reward)
    assert decision.probs.device.type == "cpu"


@every_agent(**NO_ACTIONS)
def test_replicas_know_the_same_and_draw_apart(name, trained, context, tmp_path):
    def load(**settings):
        module = Network(trained.spec) if name == "SquareCB-Neural" else None
        return torchcb.load(tmp_path / "agent.pt", module, **settings)

    torchcb.save(trained, tmp_path / "agent.pt")
    if name != "LinTS":  # whose probabilities are made of its draws
        assert torch.equal(load(seed=1).probs(context), trained.probs(context))
    replicas = [load(seed=seed, floor=0.15) for seed in (1, 1, 2)]
    many = context[torch.arange(400) % 20]
    first, again, other = (replica.act(many).action for replica in replicas)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    torchcb.save(replicas[0], tmp_path / "agent.pt")
    assert torch.equal(load().act(many).action, replicas[0].act(many).action)


@every_agent()
def test_threads_take_turns(name, context, tmp_path):
    agent = build(name)

    def work(thread):
        for row in range(20):
            agent.learn(decision := agent.act(context[row : row + 1]), [row % 3])
            rounds.append(decision.context.round.item())
        torchcb.save(agent, tmp_path / f"{thread}.pt")

    rounds, interval = [], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, range(3)))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(rounds) == list(range(60))
    assert agent.learned == 60
    assert agent.probs(context).isfinite().all()

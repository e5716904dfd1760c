"""Dicts of tensors, and tokens, on their way to a user's module."""

from collections import UserDict

import pytest
import torch
from torch import nn

import torchcb
from torchcb import Context, Spec, SquareCB, TensorDict
from torchcb.core import seeded
from torchcb.envs import News, Table
from torchcb.oracles import Neural, NeuralLinear, Ridge

BIG = 2**60 + 1  # no float holds it


class Mixed(nn.Module):
    """Ids beside floats."""

    def __init__(self):
        super().__init__()
        with seeded(0):
            self.ids, self.last = nn.Embedding(3, 4), nn.Linear(6, 3)

    def forward(self, x):
        return self.last(torch.cat([self.ids(x["id"] - BIG), x["dense"]], 1))


class Words(nn.Module):
    """It takes a tokenizer's output, and ignores padding only if it looks at the mask."""

    def __init__(self, masks=True):
        super().__init__()
        with seeded(0):
            self.words, self.last = nn.Embedding(4, 4), nn.Linear(4, 3)
        self.masks, self.padded = masks, False

    def forward(self, x):
        mask = x["mask"].unsqueeze(2)
        self.padded |= self.training and not mask.all()
        mask = mask if self.masks else torch.ones_like(mask)
        return self.last((self.words(x["ids"]) * mask).sum(1) / mask.sum(1))


class Items(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(5, 1)
        nn.init.zeros_(self.items.weight)

    def forward(self, x, items):
        return self.items(items["id"])[..., 0] + 0 * items["price"]


def mixed_table(stream, rows=300):
    labels = torch.randint(3, (rows,), generator=stream)
    return Table({"id": labels + BIG, "dense": torch.randn(rows, 2, generator=stream)}, labels)


def sentences(labels, length):
    ids = (labels + 1).unsqueeze(1).expand(-1, length)
    return UserDict(ids=ids, mask=torch.ones_like(ids))


@pytest.mark.parametrize("build", [Neural, lambda module, spec: NeuralLinear(spec, module)])
def test_a_run_over_ids_and_floats_learns_and_resumes_exactly(build, stream, tmp_path):
    env = mixed_table(stream)

    def run(folder, rounds):
        agent = SquareCB(build(Mixed(), env.spec))
        options = {"batch_size": 10, "delay": 5, "device": "cpu", "resume": True}
        return torchcb.train(agent, env, rounds, tmp_path / folder, **options).regret

    half = run("broken", 150)
    assert run("broken", 300) == run("whole", 300) < half + 25  # uniform play would add 100


@pytest.mark.parametrize("masks", [True, False])
def test_lengths_may_change_and_padding_never_changes_an_answer(masks, stream, tmp_path):
    agent, rewards = SquareCB(Neural(module := Words(masks))), []
    for length in (3, 1, 7, 2, 9, 4) * 2:
        labels = torch.randint(3, (10,), generator=stream)
        decision = agent.act(sentences(labels, length))
        agent.learn(decision, reward := decision.action == labels)
        rewards += reward.tolist()
    assert sum(rewards[-40:]) > 35
    assert module.padded == masks
    torchcb.save(agent, tmp_path / "agent.pt")
    loaded, longer = torchcb.load(tmp_path / "agent.pt", Words(masks)), sentences(labels, 20)
    for each in (agent, loaded):
        each.learn(each.act(longer), torch.ones(10))
    torch.testing.assert_close(loaded.state_dict(), agent.state_dict(), rtol=0, atol=0)


def test_actions_may_be_dicts_for_all_the_rounds_or_for_each(stream):
    agent = SquareCB(Neural(Items()))
    for _ in range(10):
        ids = torch.rand(10, 5, generator=stream).argsort(1)[:, :3]
        decision = agent.act(None, {"id": ids, "price": torch.rand(10, 3, generator=stream)})
        agent.learn(decision, ids[range(10), decision.action] == 4)
    shared = {"id": torch.arange(5), "price": torch.full((5,), 0.5)}
    assert agent.probs(None, shared, mask=torch.ones(2, 5).bool())[:, 4].min() > 0.9
    assert agent.bonus.counts.played.count_nonzero() == 5  # by their ids, whatever their prices


class Titles(nn.Module):
    """It scores each action by its title's words, of which 0 is padding."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(5, 1, padding_idx=0)
        nn.init.zeros_(self.words.weight)

    def forward(self, x, items):
        assert (x["id"] >= BIG).all()
        return self.words(items["title"]).sum((2, 3)) + 0 * x["dense"].sum(1, keepdim=True)


def test_dicts_go_through_a_ledger_its_log_evaluation_and_a_warm_start(stream, tmp_path):
    agent, made = SquareCB(Neural(Titles()), floor=0.1), []
    with torchcb.Ledger(agent, window=1, folder=tmp_path) as ledger:
        for now, (actions, length) in enumerate([(3, 2), (4, 1), (2, 3)] * 4):
            x = {"id": BIG + torch.arange(10), "dense": torch.randn(10, 2, generator=stream)}
            titles = torch.randint(1, 5, (10, actions, 1), generator=stream).repeat(1, 1, length)
            ids, decision = ledger.act(x, {"title": titles}, now=now)
            ledger.reward(ids, reward := titles[range(10), decision.action, 0] == 4, now=now)
            made.append((decision, reward))
    with torchcb.Ledger.load(tmp_path, Titles()) as ledger:
        ledger.advance(now=20)
        assert ledger.agent.learned == 120

    log, (decision, reward) = torchcb.Log.from_file(tmp_path / "log.jsonl"), made[1]
    read, given = log[10:20].context, decision.context
    assert torch.equal(read.x["id"], given.x["id"])
    assert torch.equal(read.x["dense"].float(), given.x["dense"])
    assert torch.equal(read.action_features["title"][..., :1], given.action_features["title"])
    assert not read.action_features["title"][..., 1:].any()
    assert log.mask.sum(1)[:30:10].tolist() == [3, 4, 2]
    assert len(torchcb.Log.from_decision(decision, reward).context.x) == 10

    torchcb.warm_start(fresh := SquareCB(Neural(Titles())), log[:60])
    assert fresh.oracle.module.words.weight.argmax() == 4
    assert torchcb.evaluate(log[60:], fresh)["dr"].value > 0.4  # uniform play has 0.25
    with pytest.raises(ValueError, match="has learned from some of these rows"):
        torchcb.evaluate(log, ledger.agent)


def test_a_module_gets_the_tokens_that_it_names(play):
    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(997, 1, padding_idx=0)
            nn.init.zeros_(self.table.weight)

        def forward(self, tokens, action_tokens):
            seen.append((tokens, action_tokens))
            return self.table(action_tokens % 997).sum((2, 3))

    seen, env = [], News()
    agent, context = SquareCB(Neural(Tokens(), env.spec)), env.draw(0, 20).context
    play(agent, env, 40, batch_size=20)
    agent.probs(context)
    assert torch.equal(seen[-1][0], context.tokens)
    assert torch.equal(seen[-1][1], context.action_tokens)
    assert agent.oracle.module.table.weight.any()


@pytest.mark.parametrize(("dtype", "id"), [(torch.float32, 20_000_001), (torch.bfloat16, 1001)])
def test_an_id_that_a_cast_would_round_is_refused(dtype, id):
    agent = SquareCB(Neural(nn.Linear(2, 3).to(dtype)))
    with pytest.raises(ValueError, match=f"pass ids as integers.* got {id}"):
        agent.act(torch.tensor([[id, 0.1]], dtype=torch.float64))
    agent.act(torch.tensor([[256, 0.1]], dtype=torch.float64))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({}, "expected 1 to 256 tensors"),
        ({1: [1]}, "each named by a text"),
        ({"id": [BIG], "dense": torch.ones(2, 2)}, "one first axis"),
        ({"id": [BIG], "dense": [[0, torch.nan]]}, "x.dense: expected finite"),
        ({"id": ["u7"]}, "x.id: expected a tensor"),
        ({"id": [BIG], "dense": [[0.0, 1]], "more": [1]}, "expected parts .* as before"),
    ],
)
def test_a_bad_dict_is_refused_and_loses_nothing(x, message, unchanged):
    agent = SquareCB(Neural(Mixed()))
    agent.learn(agent.act({"id": [BIG], "dense": [[0.0, 1]]}), [1])
    with unchanged(agent.oracle), pytest.raises(ValueError, match=message):
        agent.learn(agent.act(x), [1])


def test_built_in_oracles_refuse_dicts(stream):
    with pytest.raises(ValueError, match="Blend cannot read dicts of tensors"):
        torchcb.oracles.default(mixed_table(stream).spec)
    with pytest.raises(ValueError, match="structured=True"):
        SquareCB(Ridge(Spec(0, 2))).act({"id": [1]})


def test_a_context_slices_its_dicts_and_hashes_ignore_padding():
    ids = torch.tensor([[1, 2, 0], [2, 1, 0], [BIG, 0, 0], [BIG + 1, 0, 0]])
    context = Context({"ids": ids, "a.b": torch.zeros(4)})[1:]
    assert context.tensors().keys() == {"x.ids", "x.a.b", "round"}
    assert torch.equal(context.x["ids"], ids[1:])
    hashes = TensorDict({"ids": ids}).hashes(1)
    assert len(hashes.unique(dim=0)) == 4
    assert torch.equal(hashes, TensorDict({"ids": ids[:, :2]}).hashes(1))

"""Text, its encoders, and how far the names of actions are trusted."""

import json
import zlib

import numpy as np
import pytest
import torch

import torchcb
from torchcb import Bandit, SquareCB, oracles
from torchcb.envs import Table

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = [f"{a}{b}" for a in ("card", "loan", "cash", "fee") for b in ("lost", "late", "limit")]


def words(texts):
    """The sum of a random vector for each word."""
    return [
        sum(np.random.default_rng(zlib.crc32(w.encode())).normal(size=32) for w in text.split())
        for text in texts
    ]


def questions(names, seed, count=600):
    rng = np.random.default_rng(seed)
    topics = rng.integers(len(TOPICS), size=count)
    texts = [f"{TOPICS[t]} w{rng.integers(300)} w{rng.integers(300)}" for t in topics]
    return {"text": texts, "label": [names[topic] for topic in topics]}


def started(agent):
    """Until two rewards differ, it plays uniformly."""
    agent.learn(agent.act([{}, {}], actions=["other"]), [0, 1])
    return agent


def test_true_names_help_and_false_ones_lose_all_trust(play):
    def run(names):
        env = Table(questions(names, 0), "label", encoder=words)
        agent = SquareCB(oracles.default(env.spec))
        return play(agent, env, 600, batch_size=30), agent.oracle.oracles[-1].trend[-1]

    (true, trust), (false, distrust) = run(TOPICS), run(TOPICS[5:] + TOPICS[:5])
    assert trust > 0.1 > distrust == 0
    assert true.sum() < 0.3 * false.sum()
    assert false[-100:].mean() < 0.3


def test_with_nothing_to_download_a_description_guides_a_new_action():
    offers = [{"id": 1, "title": "Refunds and returns"}, {"id": 2, "title": "Delivery tracking"}]
    rows = [{"query": "track my delivery"}, {"query": "refund"}]
    figures = started(Bandit()).explain(rows, actions=offers)
    assert [max(row, key=lambda name: row[name]["prediction"]) for row in figures] == [2, 1]


def test_an_encoder_is_run_once_for_each_text():
    asked = []
    agent = Bandit(encoder=lambda texts: asked.extend(texts) or words(texts))
    for _ in range(3):
        rows = [{"text": "a b"}, {"text": "c"}, {"text": "a b"}, {"text": ""}]
        agent.learn(agent.act(rows, actions=["card_lost", "c"]), [1, 0, 1, 0])
    assert sorted(asked) == ["a b", "c", "card lost"]


@pytest.mark.parametrize("from_table", [False, True])
def test_a_saved_agent_asks_for_its_own_encoder_again(from_table, tmp_path):
    agent, row = Bandit(encoder=words), {"text": "cardlost"}
    if from_table:
        env = Table(questions(TOPICS, 0), "label", encoder=words)
        agent = SquareCB(oracles.default(env.spec))
        agent.schema = env.schema
    agent.learn(agent.act([row] * 4, actions=TOPICS), [0, 1, 0, 1])
    torchcb.save(agent, path := tmp_path / "agent.pt")
    with pytest.raises(ValueError, match=r"encoder: .* your own words"):
        torchcb.load(path)
    twin = torchcb.load(path, encoder=words)
    assert torch.equal(twin.probs(row, actions=TOPICS), agent.probs(row, actions=TOPICS))
    with pytest.raises(ValueError, match="expected vectors of 32 numbers, got 3"):
        torchcb.load(path, encoder=lambda texts: np.ones((len(texts), 3))).act(row, actions=TOPICS)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [(lambda texts: np.ones((5, 2)), "shape"), (lambda texts: [[np.nan]] * len(texts), "finite")],
)
def test_a_broken_encoder_is_named(encoder, message):
    with pytest.raises(ValueError, match=f"encoder: .*{message}"):
        Bandit(encoder=encoder).act({"text": "a"}, actions=["b"])


@pytest.mark.pretrained
def test_a_model_is_saved_by_its_name(tmp_path):
    torchcb.save(started(Bandit(encoder=MODEL)), path := tmp_path / "agent.pt")
    (figures,) = torchcb.load(path).explain(
        {"text": "I want my money back"}, actions=["parcel", "refund", "password"]
    )
    assert max(figures, key=lambda name: figures[name]["prediction"]) == "refund"
    assert path.stat().st_size < 1e6


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass Layer: ..."
    )
    modules = [{"idx": 0, "name": "0", "path": "", "type": "own.Layer"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ValueError, match=r"encoder: .* could not be loaded"):
        Bandit(encoder=tmp_path).act({"text": "a"}, actions=["b"])
    assert not (tmp_path / "ran").exists()

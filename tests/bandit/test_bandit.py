"""`Bandit`, as its users meet it."""

import datetime

import numpy as np
import pandas as pd
import pytest
import torch

import torchcb
from torchcb import Bandit
from torchcb.envs import News


def serve(agent, rows, actions, pays, steps=25):
    """Play batches of rows. Returns the last one's mean reward."""
    for _ in range(steps):
        decision = agent.act(batch := rows(), actions=actions)
        agent.learn(decision, paid := list(map(pays, batch, decision.names)))
    return np.mean(paid)


def share(agent, rows, actions, name):
    return agent.probs(rows, actions=actions)[:, actions.index(name)].mean().item()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


#: How to make a cell that calls for action "a" (True) or "b" (False).
CELLS = {
    "id": lambda a, rng: f"u{2 * rng.integers(20) + a}",
    "whole number as an id": lambda a, rng: 2 * int(rng.integers(20)) + a,
    "number": lambda a, rng: 1e9 + (1 if a else -1) * rng.uniform(0.1, 1),
    "number as text": lambda a, rng: str((1 if a else -1) * rng.uniform(0.1, 1)),
    "ring": lambda a, rng: rng.choice([-1, 1]) * (rng.uniform(0, 1) + 1.5 * a),
    "list": lambda a, rng: [f"t{rng.integers(999)}", "red" if a else "blue"],
    "bars": lambda a, rng: f"t{rng.integers(999)}|{'red' if a else 'blue'}",
    "vector": lambda a, rng: np.array([rng.normal(), a + 0.1 * rng.normal()]),
    "record": lambda a, rng: {"plan": {"paid": a}},
    "text": lambda a, rng: f"order {rng.integers(999)} {'was late' if a else 'is broken'}",
    "chinese": lambda a, rng: f"我的订单{rng.integers(999)}{'太晚了' if a else '坏了'}",
    "weekend": lambda a, rng: (
        datetime.date(2024, 1, 1) + datetime.timedelta(7 * int(rng.integers(200)) + 5 * a)
    ),
    "night": lambda a, rng: f"2024-03-{rng.integers(10, 29)}T{2 if a else 14:02}:15:00+01:00",
}


@pytest.mark.parametrize("kind", CELLS)
def test_it_learns_from_each_kind_of_column(kind, rng):
    wanted = {}

    def rows():
        batch = [({"c": CELLS[kind](a, rng)}, a) for a in (rng.random(40) < 0.5).tolist()]
        wanted.update((id(row), "a" if a else "b") for row, a in batch)
        return [row for row, _ in batch]

    assert serve(Bandit(), rows, ["a", "b"], lambda row, name: name == wanted[id(row)], 12) >= 0.85


def test_actions_and_columns_come_and_go_and_nothing_is_forgotten(rng):
    agent = Bandit()

    def ages():
        return [{"age": age} for age in rng.uniform(0, 80, 30)]

    def pays(row, name):
        return name == (
            "vip" if row.get("plan") == "gold" else "toys" if row["age"] < 40 else "tea"
        )

    serve(agent, ages, ["toys", "tea"], pays, 10)
    plans = lambda: [row | {"plan": rng.choice(["gold", "free"])} for row in ages()]  # noqa: E731
    serve(agent, plans, ["vip", "tea"], pays, 15)
    every = ["tea", "vip", "toys"]
    assert share(agent, {"age": 10, "plan": "gold"}, ["tea", "vip"], "vip") > 0.9
    assert share(agent, {"age": 10}, ["tea", "toys"], "toys") > 0.9
    assert share(agent, {"plan": "free", "age": 70}, every, "tea") > 0.9


def test_a_new_best_action_is_found_among_rare_clicks(rng):
    agent, rates = Bandit(), {"a": 0.05, "b": 0.06, "c": 0.04, "new": 0.15}

    def rows():
        return [{"user": f"u{user}"} for user in rng.integers(500, size=250)]

    for actions in (["a", "b", "c"], list(rates)):
        serve(agent, rows, actions, lambda _, name: rng.random() < rates[name], 20)
    assert share(agent, rows(), list(rates), "new") > 0.8


def test_an_offer_that_seldom_sells_but_earns_most_is_found():
    offers, shares = {"cheap": (0.5, 4), "usual": (0.3, 10), "dear": (0.05, 200)}, []
    for seed in range(3):
        agent, draw = Bandit(seed), np.random.default_rng(seed).random
        pays = lambda _, name, draw=draw: (draw() < offers[name][0]) * offers[name][1]  # noqa: E731
        serve(agent, lambda: [{}] * 200, list(offers), pays, 30)
        shares.append(share(agent, {}, list(offers), "dear"))
    assert np.median(shares) > 0.9


def test_candidates_that_never_recur_are_judged_by_their_columns(rng):
    agent, serial = Bandit(), iter(range(10**6))

    def offer():
        prices = rng.uniform(0, 2, rng.integers(2, 6))
        return [{"id": next(serial), "price": price} for price in prices]

    for _ in range(15):
        decision = agent.act([{}] * 30, actions=(offers := [offer() for _ in range(30)]))
        gaps = [[abs(each["price"] - 1) for each in offer] for offer in offers]
        played = [row[place] for row, place in zip(gaps, decision.action.tolist(), strict=True)]
        agent.learn(decision, -np.array(played))
    assert np.mean(played) < 1.3 * np.mean(list(map(min, gaps)))
    assert decision.names == [o[a]["id"] for o, a in zip(offers, decision.action, strict=True)]
    assert decision.probs.gt(0).sum(1).tolist() == list(map(len, offers))


def test_with_a_half_life_it_follows_a_change(rng):
    agent, rates = Bandit(half_life=100), {"a": 0.8, "b": 0.5}
    for rate, steps in ((0.8, 20), (0.2, 8)):
        rates["a"] = rate
        serve(
            agent,
            lambda: [{"text": "hi"}] * 50,
            ["a", "b"],
            lambda _, a: rng.random() < rates[a],
            steps,
        )
    assert share(agent, {"text": "hi"}, ["a", "b"], "b") > 0.8


@pytest.fixture
def trained(rng):
    def rows():
        return [{"age": age, "query": f"gift for {age:.0f}"} for age in rng.uniform(0, 80, 20)]

    agent, offers = Bandit(), [{"id": "toys", "price": 1.5}, {"id": "tea", "price": 3}]
    serve(agent, rows, offers, lambda row, name: (name == "toys") == (row["age"] < 40), 8)
    return agent, rows(), offers


def test_it_goes_on_alike_after_saving(trained, tmp_path):
    agent, rows, offers = trained
    torchcb.save(agent, path := tmp_path / "agent.pt")
    twin = torchcb.load(path)
    for each in (agent, twin):
        each.learn(each.act(rows, actions=[*offers, "new"]), [0, 0.5] * 10)
    assert torch.equal(twin.probs(rows, actions=offers), agent.probs(rows, actions=offers))
    assert type(twin) is Bandit
    assert path.stat().st_size < 3e6
    assert torchcb.load(path, floor=0.2).probs(rows, actions=offers).min() >= 0.2


def test_the_form_and_the_order_of_its_input_make_no_difference(trained, unchanged):
    agent, rows, offers = trained
    expected = agent.probs(rows, actions=offers)
    with unchanged(agent):
        for given, actions in (
            (pd.DataFrame(rows), pd.DataFrame(offers)),
            ([dict(reversed(row.items())) | {"gap": None} for row in rows], [offers] * 20),
            (list(pd.DataFrame(rows).itertuples(index=False)), tuple(offers)),
        ):
            torch.testing.assert_close(agent.probs(given, actions=actions), expected)
        torch.testing.assert_close(agent.probs(rows, actions=offers[::-1]), expected.flip(1))
        padded = agent.probs([rows[0], {}], actions=[offers, list("abc")])
        torch.testing.assert_close(padded[0, :2], expected[0])


def test_explain_gives_what_act_uses(trained):
    agent, _, offers = trained
    row = {"age": 5.5, "query": "gift for 5"}
    (explained,) = agent.explain(row, actions=offers)
    decision = agent.act(row, actions=offers)
    for place, figures in enumerate(explained.values()):
        assert figures["probability"] == pytest.approx(decision.probs[0, place])
        score = figures["prediction"] + figures["bonus"]
        assert score == pytest.approx(decision.extras["scores"][0, place])
        assert figures["width"] > 0
    assert list(explained) == ["toys", "tea"]
    assert explained["toys"]["columns"]["age"] > 0 > explained["tea"]["columns"]["age"]


def test_a_decision_keeps_its_own_copy_of_the_request():
    row, offer = {"tags": ["a"]}, [{"id": "x"}]
    decision = Bandit().act(row, actions=offer)
    row["tags"].append("b"), offer[0].update(id="y")
    assert (decision.context.requests.rows, decision[0].names) == ([{"tags": ["a"]}], ["x"])


@pytest.mark.parametrize(
    ("rows", "actions", "message"),
    [
        ({"a": 1}, None, "actions: expected those on offer"),
        ({"a": 1}, [], "actions: expected a list"),
        ({"a": 1}, "ab", "actions: expected a list"),
        ({"a": 1}, ["x", {"id": "x"}], "different names, got 'x' twice"),
        ({"a": 1}, [1.5], "a text or a whole number"),
        ([{}, {}], [["x"]] * 3, "one for each of 2 rows, got 3 lists"),
        ({"a": [1, 2], "b": ["u", "v"]}, ["x"], "a dict of equally long lists"),
        ([], ["x"], "at least one row"),
        (torch.zeros(2, 3), ["x"], "rows: expected dicts or a data frame"),
        ({"a": float("inf")}, ["x"], "row 1, 'a': expected a finite number"),
        ({"a": b"raw"}, ["x"], "row 1, 'a': expected a number, a text"),
        ({"a": "x" * 100_001}, ["x"], "at most 100,000 characters"),
        ({"a": list(range(4097))}, ["x"], "at most 4,096 entries"),
        ({"a": [[[[[1]]]]]}, ["x"], "at most 4 levels"),
        ({"a": "|".join(map(str, range(5000)))}, ["x"], "at most 4,096 tokens"),
        ({}, range(10_001), "at most 10,000 in a request"),
        ({"a": list(range(4000))}, range(1000), "at most 4,194,304 pairs"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(rows, actions, message, unchanged):
    with unchanged(agent := Bandit()), pytest.raises(ValueError, match=message):
        agent.act(rows, actions=actions)


def test_tokens_are_the_same_in_every_process_and_release():
    context = Bandit().as_context({"user": "u7", "text": "hi"}, actions=["app"])
    found = context.tokens[0, 0].item(), context.action_tokens.item()
    assert (*found, context.text.nonzero()[:, 1].tolist()) == (
        6052637061691671245,
        158340756869876798,
        [115, 594, 781],
    )


def test_on_the_news_it_beats_uniform_play(play, device):
    env, agent = News(publishers=100), Bandit().to(device)
    means = env.draw(6000, 12_000).means
    regret = play(agent, env, 12_000, batch_size=250)[6000:].sum()
    assert regret < 0.75 * (means.amax(1) - means.mean(1)).sum()

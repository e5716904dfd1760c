"""Tables with ids, lists, text and dates, and with a row for each candidate."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchcb
from torchcb import SquareCB, oracles
from torchcb.cli import main
from torchcb.envs import Table

ROWS = range(120)
COLUMNS = {
    "id": [f"u{row // 2}" for row in range(4000)],
    "list": [f"t{row}|u{row % 3}" for row in ROWS],
    "list ": [[row, row + 1] for row in ROWS],
    "text": [f"my order {row} is late" for row in ROWS],
    "date": ["2024-01-31", "2024-02-01 09:30", None] * 40,
    "date:%d/%m/%Y": ["01/02/2024", "13/02/2024"] * 60,
    "date:%m/%d/%y %H:%M": ["1/2/24 9:30", "2/13/24 10:00"] * 60,
    "date:%H:%M": ["9:30", "23:59"] * 60,
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_each_kind_of_column_needs_no_option(kind):
    frame = pd.DataFrame({"c": COLUMNS[kind]}).assign(label=lambda f: f.index % 2)
    env = Table(frame, "label")
    assert env.schema.kinds == {"c": kind.strip()}
    drawn, given = env.draw(0, len(frame)).context, env.schema.context(frame.to_dict("records"))
    assert sorted(drawn.tokens.tolist()) == sorted(given.tokens.tolist())
    assert len(drawn.tokens.unique(dim=0)) == frame["c"].astype(str).nunique(dropna=False)


def test_a_date_that_reads_two_ways_is_refused_until_its_format_is_given():
    table = {"day": ["01/02/2024", "03/04/2024"]}
    with pytest.raises(ValueError, match=r"the day or the month first.*'date:%d/%m/%Y'"):
        Table(table, [0, 1])
    plain = Table({"day": ["2024-02-01", "2024-04-03"]}, [0, 1])
    told = Table(table, [0, 1], kinds={"day": "date:%d/%m/%Y"})
    assert torch.equal(told.draw(0, 2).context.tokens, plain.draw(0, 2).context.tokens)


def test_a_table_that_needs_no_tokens_gets_none_unless_told():
    table = {"zip": [1, 2, 3] * 9, "tags": ["a|b", "b", "a"] * 9, "label": [0, 1, 1] * 9}
    assert not Table(table, "label").spec.tokens
    assert Table(table, "label", kinds={"zip": "id"}).schema.kinds == {"zip": "id", "tags": "list"}
    with pytest.raises(ValueError, match="kinds: expected one of number, category"):
        Table(table, "label", kinds={"zip": "code"})


@pytest.fixture
def requests():
    """Users like the films of their own parity. K is 2 to 5, and the rows are shuffled."""
    rng, rows = np.random.default_rng(0), []
    for request, user in enumerate(rng.integers(8, size=1200)):
        for place, film in enumerate(rng.choice(40, rng.integers(2, 6), replace=False)):
            genres = f"{['even', 'odd'][film % 2]}|g{film % 5}"
            rows.append((f"r{request}", user, place, film, genres, int(film % 2 == user % 2)))
    columns = ["request", "user", "place", "film", "genres", "liked"]
    return pd.DataFrame(rows, columns=columns).sample(frac=1, random_state=0)


def test_requests_are_played_with_their_own_candidates(requests, play):
    env = Table(requests, rewards="liked", group="request")
    assert (env.schema.columns, env.schema.candidates.name) == (["user"], "film")
    rounds = env.draw(0, env.length)
    mask, sizes = rounds.context.mask, requests.groupby("request")["liked"].agg(["size", "sum"])
    found = zip(mask.sum(1).tolist(), (rounds.rewards * mask).sum(1).tolist(), strict=True)
    assert sorted(found) == sorted(map(tuple, sizes.to_numpy().tolist()))

    agent = SquareCB(oracles.Hashed(env.spec, bits=16))
    assert play(agent, env, 1200, batch_size=40)[-300:].mean() < 0.03
    agent.schema = env.schema
    films = [
        {"film": film, "place": 0, "genres": ["g1", kind]}
        for film, kind in ((98, "even"), (99, "odd"))
    ]
    assert agent.act([{"user": 2}, {"user": 3}], actions=films).names == [98, 99]


def test_candidates_of_numbers_alone_suit_any_oracle(play):
    rng = np.random.default_rng(0)
    table = {"request": np.arange(900) // 3, "price": (price := rng.random(900))}
    env = Table(table, rewards=-price, group="request")
    assert env.spec == torchcb.Spec(0, None, 1, env.spec.reward_range)
    assert play(SquareCB(oracles.Ridge(env.spec)), env, 300)[-100:].mean() < 0.01


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": "film", "rewards": "absent"}, "one column named 'absent'"),
        ({"rewards": None, "labels": "liked"}, "with group, expected one column"),
        ({"group": "row"}, "several rows for a value of 'row'"),
        ({"encoder": "any"}, "encoder: expected a column of text"),
    ],
)
def test_what_cannot_be_played_as_requests_is_refused(change, message, requests):
    with pytest.raises(ValueError, match=message):
        Table(
            requests.assign(row=requests.index), **{"rewards": "liked", "group": "request"} | change
        )


def test_the_command_says_what_it_made_of_each_column(requests, tmp_path, capsys):
    requests.to_csv(path := tmp_path / "requests.csv", index=False)
    options = "--group request --rewards liked --kinds user=id --rounds 30 --batch-size 10 --out"
    main(["train", "--data", str(path), *options.split(), str(out := tmp_path / "run")])
    said = "".join(capsys.readouterr())
    for part in ("1 id: user", "candidates, named by film", "1 list: genres"):
        assert part in said
    main(["train", "--out", str(out), "--resume", "--rounds", "40"])
    assert torchcb.load(out / "checkpoint.pt").rounds == 40

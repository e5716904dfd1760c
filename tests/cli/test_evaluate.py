import json

import numpy as np
import pandas as pd
import pytest

import torchcb
from torchcb.cli import main


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    city, action = rng.choice(["Oslo", "Lima"], 600), rng.choice(["tea", "cola"], 600)
    right = city == "Oslo"
    table = {"timestamp": "late", "city": city, "action": action, "propensity": 0.5}
    table |= {"reward": ((action == "tea") == right) * 1, "target_tea": right * 1}
    return pd.DataFrame(table | {"target_cola": 1 - right, "model_tea": 0.25, "model_cola": 0.25})


def run(capsys, frame, tmp_path, *options):
    frame.to_csv(path := tmp_path / "log.csv", index=False)
    status = main(["evaluate", str(path), *options])
    return status, *capsys.readouterr()


def test_json_is_keyed_by_estimator(capsys, frame, tmp_path):
    options = "--target", "target_*", "--model", "model_*", "--json"
    status, out, err = run(capsys, frame, tmp_path, *options)
    found = json.loads(out)
    assert status == 0
    assert all(list(estimate) == ["value", "low", "high"] for estimate in found.values())
    assert found["ips"]["value"] == pytest.approx(2 * frame.reward.mean())
    assert found["dm"] == {"value": 0.25, "low": None, "high": None}
    assert "is better" in err
    assert json.loads(run(capsys, frame, tmp_path, "--json")[1]) == found
    more = json.loads(run(capsys, frame, tmp_path, "--json", "--diagnostics")[1])
    assert more["diagnostics"]["largest_weight"] == 2


def test_without_a_model_one_is_fitted_unless_declined(capsys, frame, tmp_path):
    frame = frame.drop(columns=["model_tea", "model_cola"])
    assert json.loads(run(capsys, frame, tmp_path, "--json")[1])["dm"]["value"] > 0.9
    assert "dm" not in json.loads(run(capsys, frame, tmp_path, "--json", "--model", "none")[1])


def test_a_saved_agent_and_uniform_play_can_be_targets(capsys, frame, tmp_path):
    log = torchcb.Log.from_table(frame[:200], features=["city"], drop=["timestamp"])
    torchcb.warm_start(agent := torchcb.SquareCB(torchcb.oracles.Ridge(log.spec)), log)
    torchcb.save(agent, path := tmp_path / "agent.pt")
    assert "is better" in run(capsys, frame[200:], tmp_path, "--agent", str(path))[1]
    assert "cannot rank" in run(capsys, frame, tmp_path, "--target", "uniform")[1]


def test_an_agents_features_are_not_taken_for_a_model(capsys, frame, tmp_path):
    frame = frame.drop(columns=["model_tea", "model_cola"]).rename(columns={"city": "model_city"})
    log = torchcb.Log.from_table(frame[:200], features=["model_city"], drop=["timestamp"])
    torchcb.warm_start(agent := torchcb.SquareCB(torchcb.oracles.Ridge(log.spec)), log)
    torchcb.save(agent, path := tmp_path / "agent.pt")
    assert "is better" in run(capsys, frame[200:], tmp_path, "--agent", str(path))[1]


def test_an_ordinary_column_is_not_taken_for_a_model_or_a_target(capsys, frame, tmp_path):
    frame = frame.iloc[:, :5].assign(model_version=3, target_group=frame.city).drop(columns="city")
    assert "cannot rank" in run(capsys, frame, tmp_path, "--target", "uniform")[1]
    assert "expected --target, --agent" in run(capsys, frame, tmp_path)[2]


@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        ("model_version", 3, ["--target", "uniform"]),
        ("model_version", 3, []),
        ("target_group", "A", []),
        ("target_group", 1, []),
    ],
)
def test_one_among_a_patterns_columns_is_named(capsys, frame, tmp_path, name, value, options):
    mixed = frame.assign(**{name: value})
    assert f"column {name!r}: it fits the pattern" in run(capsys, mixed, tmp_path, *options)[2]
    expected = run(capsys, frame, tmp_path, *options)
    assert run(capsys, mixed, tmp_path, *options, "--drop", name) == expected


def test_a_column_of_chosen_actions_is_a_target(capsys, frame, tmp_path):
    frame = frame.drop(columns=["model_tea", "model_cola"])
    chosen = frame.assign(choice=np.where(frame.target_tea, "tea", "cola"))
    assert run(capsys, chosen, tmp_path, "--target", "choice") == run(capsys, frame, tmp_path)
    assert "'city': expected one of the" in run(capsys, frame, tmp_path, "--target", "city")[2]


def test_codes_need_actions_and_times_are_no_features(capsys, frame, tmp_path):
    frame = frame.iloc[:, :5].assign(action=(frame.action == "tea") * 10)
    frame["when"] = [f"day {row} at noon" for row in range(len(frame))]
    options = "--target", "uniform", "--json", "--time", "when"
    assert "--actions" in run(capsys, frame, tmp_path, *options)[2]
    for actions, share in ((["0", "10"], 1), (["20"], 0.1)):
        found = json.loads(run(capsys, frame, tmp_path, *options, "--actions", *actions)[1])
        assert found["ips"]["value"] == pytest.approx(share * frame.reward.mean())


def test_a_missing_propensity_column_is_refused(capsys, frame, tmp_path):
    frame = frame.rename(columns={"propensity": "p"})
    status, _, err = run(capsys, frame, tmp_path)
    assert status == 1
    assert "'propensity' among timestamp, city, action, p, reward" in err
    assert run(capsys, frame, tmp_path, "--propensity", "p")[0] == 0


def test_the_report_lists_the_actions(capsys, frame, tmp_path):
    assert "2: cola, tea\n" in run(capsys, frame, tmp_path)[1]
    assert "Actions: cola, tea\n" in run(capsys, frame, tmp_path, "--json")[2]


@pytest.mark.parametrize("column", ["action", "choice"])
def test_letters_in_another_case_are_no_new_actions(capsys, frame, tmp_path, column):
    frame = frame.iloc[:, :5].assign(action=frame.action.str[0], choice="t")
    frame.loc[300:, column] = frame[column].str.upper()
    status, _, err = run(capsys, frame, tmp_path, "--target", "choice")
    assert status == 1
    assert f"column {column!r}: expected" in err
    assert "in row 301" in err


def test_a_counter_can_be_kept(capsys, frame, tmp_path):
    frame = frame.iloc[:, :5].assign(reward=np.arange(600) // 300)
    options = "--target", "uniform"
    plain, counted = run(capsys, frame, tmp_path, *options), frame.assign(X=range(600))
    assert run(capsys, counted, tmp_path, *options) == plain
    status, out, _ = run(capsys, counted, tmp_path, *options, "--keep", "X")
    assert status == 0
    assert out != plain[1]


def test_clusters_widen_the_intervals_and_are_no_features(capsys, frame, tmp_path):
    frame = frame.iloc[:, :5].assign(user_id=frame.reward * 1000 + np.arange(600) % 10)
    options = "--target", "uniform", "--json", "--diagnostics"
    plain = json.loads(run(capsys, frame, tmp_path, *options, "--drop", "user_id")[1])
    found = json.loads(run(capsys, frame, tmp_path, *options, "--cluster", "user_id")[1])
    assert found["diagnostics"]["clusters"] == 20
    assert found["snips"]["value"] == plain["snips"]["value"]
    assert found["snips"]["high"] > plain["snips"]["high"] + 0.15


def test_progressive_evaluation_goes_in_time_order(capsys, frame, tmp_path):
    frame = frame.iloc[:, 1:5].assign(time=np.arange(600) * 60)
    log = torchcb.Log.from_table(frame)
    agent = torchcb.SquareCB(torchcb.oracles.Ridge(log.spec))
    agent.schema = log.schema
    torchcb.save(agent, path := tmp_path / "agent.pt")
    options = "--agent", str(path), "--progressive"
    expected = f"{torchcb.evaluate(log, agent, progressive=True)}\n"
    assert run(capsys, frame[::-1], tmp_path, *options)[1] == expected
    assert "is better" in expected
    assert "expected --agent" in run(capsys, frame, tmp_path, "--progressive")[2]


def test_an_agent_is_refused_on_its_own_rows(capsys, frame, tmp_path):
    frame = frame.iloc[:, 1:5].assign(size=np.random.default_rng(0).normal(size=600))
    log = torchcb.Log.from_table(frame[:300], standardize=True)
    torchcb.warm_start(agent := torchcb.SquareCB(torchcb.oracles.Ridge(log.spec)), log)
    torchcb.save(agent, path := tmp_path / "agent.pt")
    status, _, err = run(capsys, frame[250:], tmp_path, "--agent", str(path))
    assert status == 1
    assert "--progressive" in err
    assert run(capsys, frame[250:], tmp_path, "--agent", str(path), "--held-out")[0] == 0
    assert run(capsys, frame[300:], tmp_path, "--agent", str(path))[0] == 0


def test_a_log_in_excels_encoding_gives_the_same_estimates(capsys, frame, tmp_path):
    frame = frame.replace("Oslo", "Tromsø")
    _, expected, _ = run(capsys, frame, tmp_path, "--json")
    frame.to_csv(path := tmp_path / "excel.csv", index=False, encoding="cp1252")
    assert main(["evaluate", str(path), "--json", "--encoding", "cp1252"]) == 0
    assert capsys.readouterr().out == expected


def test_vowpal_wabbits_log_is_known_by_its_name_or_its_format(capsys, tmp_path):
    text = "shared | u\n0:-1:0.5 | a\n| b\n\n| a\n| b\n\n| a\n0:0:0.25 | b\n| c\n"
    for name, options in (("log.vw", []), ("log.txt", ["--format", "vw"])):
        (path := tmp_path / name).write_text(text)
        assert main(["evaluate", str(path), "--target", "uniform", "--json", *options]) == 0
        out, err = capsys.readouterr()
        assert json.loads(out)["ips"]["value"] == 0.5
        assert "1 unlabelled event" in err
        assert "up to 3 a request" in err
    options = "--format", "vw"
    assert main(["evaluate", str(path), *options, "--agent", "Bandit", "--progressive"]) == 0
    assert main(["evaluate", str(path), *options]) == 1
    assert "--target uniform" in capsys.readouterr().err


def test_a_row_for_each_candidate_gives_the_same_estimates(capsys, frame, tmp_path):
    expected = json.loads(run(capsys, frame, tmp_path, "--json")[1])
    long = pd.concat(
        frame.iloc[:, :5].assign(
            request=frame.index, drink=name, target=frame[f"target_{name}"], model=0.25
        )
        for name in ("tea", "cola")
    )
    found = json.loads(
        run(capsys, long, tmp_path, "--json", "--group", "request", "--model", "model")[1]
    )
    assert found == {name: pytest.approx(estimate) for name, estimate in expected.items()}


@pytest.mark.parametrize("grouped", [False, True])
def test_a_saved_bandit_reads_every_column(capsys, frame, tmp_path, grouped):
    frame, group = frame.iloc[:, 1:5].assign(size=np.arange(600) % 97 / 2), {}
    if grouped:
        frame = pd.concat(frame.assign(request=frame.index, drink=d) for d in ("tea", "cola"))
        group = {"group": "request"}
    torchcb.warm_start(
        agent := torchcb.Bandit(), torchcb.Log.from_table(frame[frame.index < 300], **group)
    )
    torchcb.save(agent, path := tmp_path / "agent.pt")
    options = "--agent", str(path), "--model", "none", *["--group", "request"] * grouped
    assert "is better" in run(capsys, frame[frame.index >= 300], tmp_path, *options)[1]
    assert "has learned from" in run(capsys, frame, tmp_path, *options)[2]


def test_kinds_and_an_encoder_reach_the_agent(capsys, frame, tmp_path, monkeypatch):
    seen = set()

    def encode(texts):
        seen.update(texts)
        return [[len(text), 1.0] for text in texts]

    monkeypatch.setattr("torchcb.data.encoders._pretrained", {"small": encode}.get)
    options = "--agent", "Bandit", "--encoder", "small", "--kinds", "city=text", "--model", "none"
    assert run(capsys, frame[:20], tmp_path, *options)[0] == 0
    assert {"Oslo", "Lima"} <= seen
    options = "--model", "none", "--agent", "Bandit", "--kinds", "city=number"
    assert "'city': expected a number" in run(capsys, frame[:20], tmp_path, *options)[2]


def test_a_column_of_pdrop_weighs_the_rows(capsys, frame, tmp_path):
    frame = frame.assign(lost=0.75 * (frame.reward == 0))
    out = run(capsys, frame, tmp_path, "--target", "uniform", "--pdrop", "lost", "--json")[1]
    clicks = frame.reward.sum()
    assert json.loads(out)["ips"]["value"] == pytest.approx(clicks / (clicks + 4 * (600 - clicks)))


def test_a_candidates_model_is_a_feature(capsys, frame, tmp_path):
    frame = frame.iloc[:30, 1:5]
    long = pd.concat(frame.assign(request=frame.index, model=name) for name in ("tea", "cola"))
    assert run(capsys, long, tmp_path, "--group", "request", "--target", "uniform")[0] == 0

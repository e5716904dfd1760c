import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning import Callback
from torch import nn

import torchcb
from torchcb import SquareCB, train
from torchcb.envs import Linear, Table
from torchcb.oracles import MLP, Neural, Ridge
from torchcb.training import Regret
from torchcb.training.folder import RunFolder


def run(out, rounds=300, env=None, oracle=Ridge, gamma="adaptive", **options):
    env = env or Linear(4, 3)
    agent = SquareCB(oracle(replace(env.spec, horizon=rounds)), gamma=gamma)
    return train(agent, env, rounds, out, **{"device": "cpu"} | options)


class Crash(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if module.stream.position > 200:
            raise RuntimeError("crash")


@pytest.mark.parametrize("batch_size", [None, 1, 64])
def test_a_run_is_the_plain_loop_and_leaves_its_files(batch_size, tmp_path, play, device):
    env = Linear(4, 3)
    agent, plain = SquareCB(Ridge(env.spec)), SquareCB(Ridge(env.spec)).to(device)
    result = train(agent, env, 200, tmp_path, batch_size=batch_size, device=device)
    regret = play(plain, env, 200, batch_size=batch_size).cumsum(0)
    assert result.regret == pytest.approx(regret[-1].item(), rel=1e-12)
    assert agent.device.type == "cpu"

    saved = json.loads((tmp_path / "result.json").read_text())
    assert saved | {"out": tmp_path} == vars(result)
    rows = list(csv.DictReader((tmp_path / "curves.csv").read_text().splitlines()))
    assert len(rows) == result.updates == plain.updates
    for row in rows:
        assert float(row["regret"]) == pytest.approx(regret[int(row["rounds"]) - 1].item())
    x = torch.ones(1, 4)
    assert torch.equal(torchcb.load(tmp_path / "checkpoint.pt").probs(x), agent.probs(x))


def test_a_run_prints_nothing_and_leaves_the_global_generator_alone(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = torch.get_rng_state()
    folders = [run(None, 5, oracle=MLP).out for _ in range(2)]
    assert folders == [tmp_path / "runs/Linear-1", tmp_path / "runs/Linear-2"]
    assert capfd.readouterr() == ("", "")
    assert torch.equal(torch.get_rng_state(), before)


def test_a_crashed_run_resumes_exactly(tmp_path, events, device):
    options = {"oracle": MLP, "device": device, "batch_size": 7}
    whole = run(tmp_path / "whole", **options)
    with pytest.raises(RuntimeError, match="crash"):
        run(tmp_path / "broken", checkpoint_every=0, callbacks=[Crash()], **options)
    assert not (tmp_path / "broken/result.json").exists()
    resumed = run(tmp_path / "broken", resume=True, **options)
    assert replace(resumed, out=whole.out, seconds=whole.seconds) == whole
    assert events(resumed.out)["regret/recent"] == events(whole.out)["regret/recent"]


def test_a_finished_run_can_be_resumed_and_extended(tmp_path):
    first = run(tmp_path / "a", 100, batch_size=10)
    assert run(tmp_path / "a", 100, batch_size=10, resume=True).regret == first.regret
    longer = run(tmp_path / "a", 200, batch_size=10, resume=True)
    assert longer.regret == run(tmp_path / "b", 200, batch_size=10).regret > first.regret


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rounds": 10}, "rounds is 10"),
        ({"batch_size": 2}, "batch_size is 2"),
        ({"gamma": 5}, "agent.gamma is 5"),
        ({"oracle": MLP}, "agent.oracle is MLP"),
        ({"oracle": lambda spec: Ridge(spec, penalty=2)}, "agent.oracle.penalty is 2"),
        ({"env": Linear(4, 3, seed=1)}, "env.seed is 1"),
        ({"resume": False}, "holds a run"),
    ],
)
def test_any_other_change_is_refused_and_touches_no_file(change, message, tmp_path):
    run(tmp_path, 20)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=message):
        run(tmp_path, **{"rounds": 20, "resume": True} | change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_other_data_and_a_longer_horizon_are_refused(tmp_path):
    x, labels = torch.eye(40), torch.arange(40) % 2
    run(tmp_path, 20, Table(x, labels), gamma="theorem")
    with pytest.raises(ValueError, match="was run on other data"):
        run(tmp_path, 20, Table(x, 1 - labels), gamma="theorem", resume=True)
    with pytest.raises(ValueError, match="horizon"):
        run(tmp_path, 30, Table(x, labels), gamma="theorem", resume=True)


def test_a_folder_in_use_is_refused(tmp_path):
    with RunFolder(tmp_path).claimed(False), pytest.raises(ValueError, match="another process"):
        run(tmp_path, resume=True)


def test_mistakes_are_refused_before_any_file_is_written(tmp_path):
    with pytest.raises(ValueError, match="more passes"):
        run(tmp_path, 2000, Table.digits())
    with pytest.raises(ValueError, match="float64"):
        run(tmp_path, device="mps")
    assert not list(tmp_path.iterdir())


def test_an_agent_with_too_few_actions_is_refused(tmp_path):
    with pytest.raises(ValueError, match="the environment's 3 actions, got 2"):
        run(tmp_path, oracle=lambda spec: Neural(nn.Linear(4, 2)))


def test_event_files_sort_in_the_order_of_the_attempts(tmp_path, events, monkeypatch):
    for rounds, clock in ((2, 2e9), (4, 1e9)):  # another machine's clock may be behind
        monkeypatch.setattr("time.time", lambda clock=clock: clock)
        run(tmp_path, rounds, resume=True)
    assert [round for round, _ in events(tmp_path)["regret/recent"]] == [1, 2, 3, 4]


def test_a_callback_replaces_the_default_of_its_class(tmp_path, events):
    run(tmp_path, 20, callbacks=[Regret(every=5)])
    assert [round for round, _ in events(tmp_path)["regret/recent"]] == [5, 10, 15, 20]


def test_an_agent_that_moves_its_boundaries_plays_every_round(tmp_path):
    class Wary(SquareCB):
        def next_boundary(self, round):
            return round + 1 if self.rounds > 5 else None

    env = Linear(4, 3)
    result = train(Wary(Ridge(env.spec)), env, 160, tmp_path, device="cpu")
    assert result.rounds == result.updates == 160


def test_a_trained_agent_refuses_a_table_that_is_encoded_otherwise(tmp_path):
    first, second = (Table({"c": cells}, cells) for cells in (["a", "b"], ["b", "a"]))
    agent = SquareCB(Ridge(first.spec))
    for name in ("a", "b"):
        train(agent, first, out=tmp_path / name, device="cpu")
    with pytest.raises(ValueError, match="with categories"):
        train(agent, second, out=tmp_path / "c", device="cpu")
    assert agent.schema == first.schema


def test_a_second_table_must_be_encoded_as_the_first(tmp_path):
    first = Table({"x": [-1.0, 1.0] * 50}, ["low", "high"] * 50)
    train(agent := SquareCB(Ridge(first.spec)), first, out=tmp_path / "a", device="cpu")
    rows = {"x": [1.5, 0.5, 1.0, -1.0] * 25}, ["high", "high", "high", "low"] * 25
    with pytest.raises(ValueError, match=r"mean .*schema=agent\.schema"):
        train(agent, Table(*rows), out=tmp_path / "b")
    second = Table(*rows, schema=agent.schema)
    assert set(second.draw(0, 100).context.x.flatten().tolist()) == {-1, 0.5, 1, 1.5}
    assert train(agent, second, out=tmp_path / "b", device="cpu").regret < 5
    with pytest.raises(ValueError, match="expected the actions"):
        Table(rows[0], ["high", "middling"] * 50, schema=agent.schema)


class Unloadable(Callback):
    def state_dict(self):
        return {"mean": np.float64(1)}


def test_state_that_would_not_load_is_refused_before_the_first_round(tmp_path):
    with pytest.raises(ValueError, match=r"state_dict: .*numpy"):
        run(tmp_path, callbacks=[Unloadable()])


def test_a_relative_folder_does_not_follow_the_working_directory(tmp_path, monkeypatch):
    class Wander(Callback):
        def on_train_batch_end(self, *_):
            monkeypatch.chdir(elsewhere)

    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    assert (run("out", 20, callbacks=[Wander()]).out / "result.json").exists()
    assert torchcb.load(tmp_path / "out/checkpoint.pt").rounds == 20
    assert not any(elsewhere.iterdir())

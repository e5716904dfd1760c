import gzip
import json
import random

import pytest
import torch

import torchcb
from torchcb import Log, evaluate, warm_start
from torchcb.logs import parse_vw
from torchcb.logs.formats import lines

SINGLE = """1:2:0.4 |user age:30 city:Oslo |tags a b
| no label
3:-0.5:0.25 'second| c

2 3:0:1 seen|user:2 new age:3 age:1
"""
MULTI = """shared |User user=Tom
|Action news
7:-1:0.5 |Action sport |id 3
 |Action music

shared |User user=Ann
|Action news
|Action sport


0:0.5:0.25 | a
| b
"""
EVENT = {
    "_label_cost": -1,
    "_label_probability": 0.75,
    "_label_Action": 2,
    "_labelIndex": 1,
    "Timestamp": "2021-02-04T16:31:29.2460000Z",
    "a": [2, 1],
    "c": {
        "User": [{"id": "u1", "age": 30}, {"pro": True, "_note": "no feature"}],
        "vector": [0.5, 2],
        "_text": "a few words",
        "_multi": [{"_tag": "tea", "i": {"hot": 1}}, {"_tag": "cola", "name": "Cola"}],
    },
    "p": [0.75, 0.25],
}


@pytest.fixture
def read(tmp_path):
    def read(text, name="log.vw", **options):
        if not isinstance(text, str):
            text, name = "\n".join(map(json.dumps, text)), "log.dsjson"
        (path := tmp_path / name).write_bytes(text.encode())
        return Log.from_file(path, **options)

    return read


def without(event, *keys):
    return {key: value for key, value in event.items() if key not in keys}


def test_single_lines(read):
    log = read(SINGLE)
    assert (log.action_names, log.action.tolist(), log.unlabelled) == (list("123"), [0, 2, 2], 1)
    assert (log.reward.tolist(), log.propensity.tolist()) == ([-2, 0.5, 0], [0.4, 0.25, 1])
    assert log.mask.tolist() == [[True] * 3, [True] * 3, [False, True, True]]
    assert log.requests.rows == [
        {"tags": ["a", "b"], "user.age": 30, "user.city": "Oslo"},
        {"features": ["c"]},
        {"user.new": 2, "user.age": 8},
    ]
    assert evaluate(log, "uniform")["ips"].value == pytest.approx((-2 / 1.2 + 0.5 / 0.75) / 3)


def test_single_lines_may_count_from_0_or_be_given_their_actions(read):
    assert read("0:1:0.5 | a\n1:0:0.5 | b").action_names == ["0", "1"]
    assert read(SINGLE, actions=5).action_names == list("12345")
    assert read(SINGLE, actions=list("xyz")).requests.names([0, 2, 2]) == list("xzz")
    with pytest.raises(ValueError, match="line 3: expected actions from 1 to 2"):
        read(SINGLE, actions=2)
    with pytest.raises(ValueError, match="pass actions"):
        read("1:0:0.5 | a\n1:1:0.5 | b")


def test_a_line_for_each_action(read):
    log = read(MULTI)
    assert (log.action.tolist(), log.reward.tolist(), log.unlabelled) == ([1, 0], [1, -0.5], 1)
    assert log.requests.rows == [{"User": ["user=Tom"]}, {}]
    assert log.requests.actions[0][1] == {"Action": ["sport"], "|id": ["3"]}
    assert log[1].context.action_tokens.shape[:2] == (1, 2)
    report = evaluate(log, "uniform")
    assert report["ips"].value == pytest.approx((1 / 1.5 - 0.5 / 0.5) / 2)
    assert (report.unlabelled, report.candidates, report.unsupported) == (1, 3, 0)
    assert "1 unlabelled event" in str(report)


def test_events_with_no_shared_line_are_told_from_single_lines(read):
    assert read("0:1:0.5 | a\n| b\n\n| a\n0:0:0.5 | b\n").has_candidates
    assert not read("1:1:0.5 | a\n2:0:0.5 | b\n\n| a\n| b\n").has_candidates
    assert not read("1:1:0.5 | a\n\n2:0:0.5 | b\n\n").has_candidates
    assert read("1:1:1 | a\n\n2:0:1 | b\n\n", format="vw-adf").has_candidates


@pytest.mark.parametrize("text", [SINGLE, MULTI])
def test_the_form_of_the_file_makes_no_difference(read, tmp_path, monkeypatch, text):
    expected = read(text)
    (packed := tmp_path / "log.VW.gz").write_bytes(gzip.compress(text.encode()))
    monkeypatch.setattr(lines, "BLOCK", 7)
    windows = "\ufeff" + text.replace("\n\n", "\n \n").replace("\n", "\r\n").rstrip()
    for log in (Log.from_file(packed), read(windows), read(text, "log.txt", format="vw")):
        assert vars(log.requests) == vars(expected.requests)
        assert evaluate(log, "uniform", False) == evaluate(expected, "uniform", False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1:x:0.5 | a", "a finite number as the cost, got 'x'"),
        ("1:nan:0.5 | a", "as the cost"),
        ("1:1 | a", "action:cost:probability"),
        ("1:1:0.5:2 | a", "action:cost:probability"),
        ("ccb shared | a", "action:cost:probability"),
        ("1:1:0 | a", "a probability above 0"),
        ("1:1:1.5 | a", "at most 1, got 1.5"),
        ("1:1:0.5 2:0:0.5 | a", "one action with a cost"),
        ("red:1:0.5 | a", "a whole number as each action"),
        ("1:1:0.5| a", "a space after '1:1:0.5'"),
        ("1:1:0.5\t| a", "a space after"),
        ("1:1:0.", "features after a '|'"),
        ("1:1:0.5 | a:1:2", "the value of 'a', got '1:2'"),
        ("1:1:0.5 | a:1,5", "the value of 'a'"),
        ("| a:NaN", "the value of 'a'"),
        ("1:1:0.5 | a:1e99", "the value of 'a'"),
        ("1:1:0.5 |u:big a", "the scale of 'u'"),
        ("1:1:0.5 |:2 a", "a namespace's name"),
        ("1:1:0.5 | " + "a " * 5000, "at most 4,096 entries"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_line_is_refused_with_its_number(read, monkeypatch, line, message):
    monkeypatch.setattr(lines, "BLOCK", 32)
    with pytest.raises(ValueError, match="line 6: ") as error:
        read(SINGLE + line + "\n" + SINGLE)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("music\n\n", "music\n", "line 5: expected the shared line first"),
        (" |Action music", "0:0:0.5 | music", "line 4: expected one cost in an event"),
        ("Ann\n", "Ann\n\n", "line 6: expected a line for each action"),
        ("shared |User user=Ann", "shared|User", "line 6: expected a space after 'shared'"),
    ],
)
def test_a_bad_event_is_refused_with_its_line(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(MULTI.replace(old, new))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("| a\n| b\n", {}, "a label such as"),
        ([{"a": [1]}], {}, "a _label_cost on some line"),
        (MULTI, {"actions": 3}, "actions: expected none"),
        (MULTI, {"reward": "click"}, "reward: expected none"),
        (MULTI, {"drop": ["Usr"]}, "drop: expected a column or a namespace"),
        (MULTI, {"format": "json"}, "format: expected one of"),
    ],
)
def test_what_cannot_apply_is_refused(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


def test_namespaces_can_be_dropped_chosen_or_made_the_cluster(read):
    assert read(SINGLE, drop="user").requests.rows[0] == {"tags": ["a", "b"]}
    assert read(SINGLE, features=["*.age"]).requests.rows[0] == {"user.age": 30}
    events = "".join(f"{1 + i % 2}:0:0.5 |u id:u{i % 3}\n" for i in range(9))
    assert read(events, cluster="u.id").cluster.tolist() == [0, 1, 2] * 3


def test_dsjson(read):
    earlier = without(EVENT, "_labelIndex", "_label_Action", "_label_probability")
    earlier |= {"Timestamp": "2021-02-04T16:00:00Z", "a": [1, 2], "_label_cost": 2, "pdrop": 0.5}
    log = read([EVENT, without(EVENT, "_label_cost"), EVENT | {"_skipLearn": True}, earlier])
    assert (log.action.tolist(), log.propensity.tolist(), log.unlabelled) == ([1, 0], [0.75] * 2, 2)
    assert (log.probs.tolist(), log.pdrop.tolist()) == ([[0.25, 0.75], [0.75, 0.25]], [0, 0.5])
    assert log.in_time_order().reward.tolist() == [-2, 1]
    row = {"User.id": "u1", "User.age": 30, "User.pro": True, "vector.0": 0.5, "vector.1": 2}
    assert log.requests.rows[0] == row | {"_text": "a few words"}
    assert log.requests.actions[0] == [{"id": "tea", "i.hot": 1}, {"id": "cola", "|name": "Cola"}]
    assert read([EVENT, EVENT | {"p": [0.5, 0.5]}]).probs is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_labelIndex": 2}, "below the 2 actions"),
        ({"_label_probability": 0}, "above 0"),
        ({"_label_cost": "high"}, "_label_cost"),
        ({"pdrop": 1}, "pdrop"),
        ({"c": {}}, "below the 0 actions"),
        ({"c": EVENT["c"] | {"_slots": [{}]}}, "got slots"),
    ],
)
def test_bad_dsjson_is_refused_with_its_line(read, change, message):
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        read([EVENT, EVENT | change, EVENT])


def test_a_torn_line_of_dsjson_is_refused(read):
    with pytest.raises(ValueError, match="line 3: "):
        read(json.dumps(EVENT) + "\n\n" + json.dumps(EVENT)[:-9], "log.dsjson")


@pytest.mark.parametrize(
    ("text", "name"),
    [(SINGLE, "a.vw"), (MULTI, "a.vw"), (f"{json.dumps(EVENT)}\n" * 2, "a.dsjson")],
    ids=["single", "multi", "dsjson"],
)
def test_a_damaged_file_is_refused_as_it_is_read_or_is_wholly_usable(read, text, name):
    rng, refused = random.Random(0), 0
    for _ in range(150):
        damaged = list(text)
        for _ in range(rng.randint(1, 3)):
            piece = rng.choice([*"|: \t\n'-.e019é\"{}[],", "", "nan", "shared", "1e999"])
            damaged[rng.randrange(len(damaged))] = piece
        try:
            log = read("".join(damaged), name)
        except ValueError:
            refused += 1
        else:
            assert len(log.context) == len(log)
    assert 20 < refused < 150


def test_an_agent_learns_from_the_text_and_then_acts_on_it(read):
    rng, events = random.Random(0), []
    for _ in range(600):
        user, topics = rng.choice("ab"), rng.sample("abc", rng.choice([2, 3]))
        offer, played = [f"|A topic={topic}" for topic in topics], rng.randrange(len(topics))
        offer[played] = f"0:{-(topics[played] == user)}:{1 / len(topics)} {offer[played]}"
        events.append("\n".join([f"shared |U user={user}", *offer]))
    earlier, later = read("\n\n".join(events)).split()
    warm_start(agent := torchcb.Bandit(), earlier)
    assert evaluate(later, agent).verdict == "better"
    with pytest.raises(ValueError, match="has learned from"):
        evaluate(earlier, agent)
    row, actions = parse_vw("shared |U user=b\n|A topic=a\n|A topic=c\n|A topic=b")
    assert agent.probs(row, actions=actions)[0, 2] > torch.tensor(0.8)

import pytest

from torchcb.serving.pace import FEWEST, SECONDS, Pace


def test_turns_settle_at_their_length_as_the_cost_of_a_decision_changes():
    pace = Pace(0)
    for each in (1e-5, 5e-4, 1e-4):
        for _ in range(12):
            size = pace.limit(0)
            pace.note(size, seconds := 0.002 + each * size, behind=True)
        assert seconds == pytest.approx(SECONDS, rel=0.1)


def test_a_slow_oracle_outpaces_the_traffic_only_while_it_is_behind():
    pace = Pace(100)
    assert pace.limit(600) == FEWEST
    pace.note(FEWEST, 1.0, behind=True)
    assert pace.limit(900) == 300 + FEWEST

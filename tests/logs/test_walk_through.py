import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "from_log_to_live.py"


def test_the_new_agent_wins_on_both_logs(capsys):
    runpy.run_path(str(SCRIPT), run_name="__main__")
    past, live = capsys.readouterr().out.split("on the live log")
    assert "The target is better" in past
    assert "The target is worse" in live

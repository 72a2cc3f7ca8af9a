import json

from offmap_models.checks.inspection import _channels_text
from tests.datasets import write_lerobot


def test_recorded_names_and_rate_are_shown(tmp_path, cli):
    names = ("--names", "cos, sin,speed", "--names", "action=torque", "--rate", 20)
    assert cli("record", "Pendulum-v1", "--episodes", 1, "--max-steps", 5, "--out", tmp_path, *names).status == 0
    text = cli("inspect", tmp_path).out
    assert "(cos, sin, speed)" in text and "(torque)" in text and "rate: 20 Hz" in text
    wrong = cli("record", "Pendulum-v1", "--episodes", 1, "--out", tmp_path, "--names", "cos,sin")
    assert wrong.status == 2 and "3 values, but 2 names" in wrong.err


def test_gaps_and_what_is_left_out_are_shown(tmp_path, cli):
    write_lerobot(tmp_path, change=lambda row: row["index"] not in (12, 13) and row | {"next.reward": 1.0})
    text = cli("inspect", tmp_path).out
    assert "before row 3 of" in text and "2 steps are missing" in text and "(a label): next.reward" in text
    facts = json.loads(cli("inspect", tmp_path, "--json").out)["logs"]
    assert [(gap["episode"], gap["row"], gap["missing"]) for gap in facts["gaps"]] == [(f"{tmp_path}[1]", 3, 2)]


def test_a_robots_many_channels_take_one_short_line():
    text = _channels_text([f"state.joint{number}.{kind}" for number in range(26) for kind in ("jump", "bias", "stuck")])
    assert text.startswith("78, such as state.joint0.jump") and len(text) < 160

"""Staging faults in logs, and counting what is caught."""

from dataclasses import replace

import numpy as np
import pytest

from offmap_models.drills.faults.joints import FAULTS
from offmap_models.drills.faults.staging import Stage
from offmap_models.drills.held_out import NoneHeldOut, drill_all, find_held_out
from offmap_models.drills.log_drill import run_trials, stage_faults
from offmap_models.drills.log_report import drill_facts
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.replay import replay
from tests.servos import JOINTS, demonstrations, logged


@pytest.fixture(scope="module")
def nominal(servos):
    return [np.concatenate(list(each.steps(servos.spaces))) for each in demonstrations(range(100, 104))]


def test_each_fault_changes_one_reading_as_it_says(servos, nominal):
    stage, steps = Stage.of(servos.spaces, nominal), nominal[0]
    for name, staged in stage_faults(stage, steps, FAULTS, 2, [0]):
        joint, rows = JOINTS.index(staged.feature), np.arange(staged.onset, staged.onset + 60)
        logged_readings, spread = steps["observation"]["state"], stage.spreads[joint]
        true, last, read = (
            logged_readings[rows, joint],
            logged_readings[rows[0] - 1, joint],
            staged.steps["observation"]["state"],
        )
        assert 60 <= staged.onset <= 180 and abs(true[29] - last) >= spread / 2
        np.testing.assert_array_equal(np.delete(read, joint, 1), np.delete(logged_readings[rows], joint, 1))
        np.testing.assert_array_equal(staged.steps["action"], steps["action"][rows])
        found, expected = {
            "frozen": (read[:, joint], last),
            "jammed": (read[:, joint].mean(), last),
            "weak": (read[:, joint] - last, 0.7 * (true - last)),
            "slip": (abs(read[:, joint] - true), spread / 4),
            "drift": (abs(read[29, joint] - true[29]), spread / 4),
            "shake": (abs(read[:, joint] - true).max(), spread / 10 * np.sin(np.pi / 3)),
            "late": (read[:, joint], logged_readings[rows - 4, joint]),
        }[name]
        np.testing.assert_allclose(found, expected, atol=1e-3 if name == "jammed" else 1e-5, err_msg=name)


def test_a_trial_halts_where_a_replay_of_the_whole_faulty_episode_does(servos, nominal):
    steps = nominal[1]
    staged = [each for _, each in stage_faults(Stage.of(servos.spaces, nominal), steps, FAULTS, 1, [0])]
    _, trials = run_trials(Detector(servos), [steps], [staged])
    whole = [np.concatenate([steps[: each.onset], each.steps]) for each in staged]
    results = replay(servos, [logged("copy", each["observation"]["state"], each["action"]) for each in whole])
    assert [(each.onset + trial.delay, trial.finding.kind) for each, trial in zip(staged, trials, strict=True)] == [
        (result.halt_step, result.finding.kind) for result in results
    ]


def test_the_drill_tells_a_working_model_from_a_blind_one(servos):
    episodes = demonstrations(range(100, 106))
    facts = drill_facts(drill_all(find_held_out(servos, episodes)[0], 6, offsets=True))
    assert {name: (each["caught"], each["named"]) for name, each in facts["faults"].items()} == dict.fromkeys(
        FAULTS, (6 - facts["false_halts"],) * 2
    )
    # The encoder's noise is 5e-4, and a joint's spread 0.6.
    assert list(facts["smallest_offsets"]) == list(JOINTS)
    assert all(2e-3 < size < 0.1 for size in facts["smallest_offsets"].values())
    calibration = servos.calibrations["model"]
    blind = replace(calibration, thresholds=replace(calibration.thresholds, threshold=1e9))
    held_out, _ = find_held_out(replace(servos, calibrations={"model": blind}), episodes)
    assert set(drill_all(held_out, 6).caught().values()) == {0}


def test_no_episode_is_tried_with_scores_that_were_fitted_on_it(servos):
    [(_, tried)], note = find_held_out(servos, demonstrations(range(18, 23)))
    assert (len(tried), note) == (3, "left out 2 episodes that the model was fitted on")
    held_out, note = find_held_out(servos, demonstrations(range(10)))
    assert [len(episodes) for _, episodes in held_out] == [2] * 5 and "fitted on the others" in note
    with pytest.raises(NoneHeldOut):
        find_held_out(servos, demonstrations(range(2)))


def test_the_whole_drill_runs_on_the_episodes_that_the_model_was_calibrated_on(servos):
    facts = drill_facts(drill_all(find_held_out(servos, demonstrations(range(10)))[0], 5, offsets=True))
    assert list(facts["smallest_offsets"]) == list(JOINTS)
    assert all(2e-3 < size < 0.1 for size in facts["smallest_offsets"].values())

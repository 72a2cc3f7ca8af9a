"""The words for each kind of finding. Halts, replay and the console all use these."""

import math
from collections import defaultdict
from typing import NamedTuple

from offmap.protocol.finding import Finding


class _Words(NamedTuple):
    """`what` happened, with the fields of `_fields` in braces, and what to `check` next."""

    what: str
    check: str


_SCENE = "Look at the ringed part of the picture, then at that place in the workspace."
_CAMERA = "Check that camera, its lens, its mount and its cable."
_LIGHT = "Check the lights and the camera's exposure."
_WORDS = {
    "stuck": _Words(
        "{feature} has read exactly {observed} for {duration}, though it should have moved to {expected}",
        "A reading that repeats exactly points to the encoder, its cable or its driver.",
    ),
    "unanswered": _Words(
        "{feature} has not moved for {duration}: it reads {observed}, and is commanded to {expected}",
        "Look for something that blocks the joint, then check its brake and drive.",
    ),
    "jump": _Words(
        "{feature} jumped to {observed}, where {expected} was expected",
        "Look for a collision, or a slipped belt or encoder.",
    ),
    "shaking": _Words(
        "{feature} has been moving far less smoothly than usual for about {duration}",
        "Look for a loose part, a noisy sensor or changed gains.",
    ),
    "bias": _Words(
        "{feature} has been too {direction} for about {duration}: it reads {observed}, where {expected} was expected",
        "Look for an added load, a weak drive or a drifting sensor.",
    ),
    "lag": _Words(
        "{feature} has been falling behind for about {duration}: it reads {observed}, where {expected} was expected",
        "Look for friction, a weak drive or a delay on its bus.",
    ),
    "repeats": _Words(
        "{feature} is stuck at {observed}, where {expected} was expected", "Check that sensor and its driver."
    ),
    "unexpected": _Words(
        "{feature} is {observed}, where {expected} was expected", "Check that sensor, and what moves it."
    ),
    "off": _Words(
        "{feature} has been off for about {duration}: it reads {observed}, where good cycles have {expected}",
        "Look for a collision, a stop, or a lost or added load.",
    ),
    "strayed": _Words(
        "{feature} has left the level that it kept: it reads {observed}, and had been at about {expected}",
        "Look for lost power, a leak or overheating, then check that sensor.",
    ),
    "effort": _Words(
        "{feature} has had to be set otherwise than usual for the same motion, for about {duration}",
        "Look for a damaged or weak motor, or an added load.",
    ),
    "weak_motor": _Words(
        "{feature} gives about {observed_share} of its command",
        "Check that motor, its drive and its gearing, then look for an added load.",
    ),
    "weak_motors": _Words(
        "all motors give about {observed_share} of their commands",
        "Check the power supply, then look for an added load.",
    ),
    "late_commands": _Words(
        "commands act {observed_steps} late", "Look for a new buffer, a busy bus or a slow loop before the motors."
    ),
    "sensor_bias": _Words(
        "{feature} reads about {difference} too {direction}", "Check that sensor's mount and its zero."
    ),
    "unexplained": _Words(
        "the motion departs from the model, and no weak motor, late command or sensor bias explains it",
        "Look for a change in the load, the ground or the surroundings.",
    ),
    "gap": _Words(
        "there is a gap in the steps: {observed} s passed between two of them, where {expected} s is usual",
        "Look for dropped messages, an overloaded computer or a clock that was set.",
    ),
    "rate": _Words(
        "steps arrive at {observed_rate} Hz, but the model was trained at {expected_rate} Hz",
        "Run the loop at the model's rate, give `time` in seconds, or train at this rate.",
    ),
    "calm": _Words(
        "the world has become easier to predict than usual",
        "Look for something that is gone, or a sensor that has stopped.",
    ),
    "surprise": _Words("the model did not expect this step", "Compare the last steps with what the model expected."),
    "empty_grasp": _Words(
        "{feature} closed on nothing: it reads {observed}, and in good attempts an object stops it at about {expected}",
        "Check where the object lies, and what the policy's cameras see.",
    ),
    "dropped": _Words(
        "{feature} lost what it held: it has closed to {observed}, and in good attempts it stays at about {expected} "
        "until it is told to open",
        "Look for the object, then check the fingers and the force of the grip.",
    ),
    "skipped": _Words(
        "a step of the task was skipped: good attempts first bring {feature} to about {expected}, and this one came no "
        "nearer than {observed}",
        "Compare the scene with the demonstrations.",
    ),
    "no_progress": _Words(
        "the task has made no progress for {duration}; good attempts move on from here within {usual}",
        "Check that the policy still runs, and that its inputs are fresh.",
    ),
    "circling": _Words(
        "{feature} has been going back and forth for {duration} with no progress; good attempts move on from here "
        "within {usual}",
        "Compare the scene with the demonstrations: the policy may not have seen it before.",
    ),
    "overtime": _Words(
        "the attempt has lasted {duration}; good attempts end within {usual}",
        "Check whether the task is done, and that the loop calls reset.",
    ),
    "off_course": _Words(
        "the attempt is off course: {feature} reads {observed}, and at this point of the task good attempts have about "
        "{expected}",
        "Compare the scene with the demonstrations, and check the policy's cameras.",
    ),
    "overrun": _Words(
        "the attempt has gone on for {duration}, and no good attempt took over {usual}",
        "Check that the policy is not stuck, and that the loop calls reset for each attempt.",
    ),
    "pressing": _Words(
        "{feature} has been pressing against something for {duration}: it reads {observed}, and is commanded to "
        "{expected}",
        "Move the arm back or remove the obstacle, then check that the motor is not hot.",
    ),
    "noisy": _Words('"{key}" differs a little everywhere, as with noise', _CAMERA),
    "darker": _Words(
        'the light in "{key}" has dimmed: its brightness is {observed}, where {expected} was expected', _LIGHT
    ),
    "brighter": _Words(
        'the light in "{key}" has grown: its brightness is {observed}, where {expected} was expected', _LIGHT
    ),
    "unrecognised": _Words(
        'the model does not recognise the ringed part of "{key}"',
        "Look in the ring for something that is missing, or is not where it belongs.",
    ),
    "changed": _Words(
        'after {action}, the ringed part of "{key}" did not change as expected',
        "Look in the ring for something that is stuck, or no longer responds to the agent.",
    ),
    "swapped": _Words(
        '"{key}" changed as if {feature} were swapped',
        "Check how the controls are wired, and how actions are numbered.",
    ),
    "wrong_view": _Words(
        'the last action did not lead to the view that was expected in "{key}"',
        "Check that the controls do what they should, and that nothing has moved the agent.",
    ),
    "absent": _Words(
        'what usually moves in the ringed part of "{key}" has not moved for {duration}',
        "Look in the ring for something that is missing, or has stopped.",
    ),
    "odd_motion": _Words(
        'what "{key}" shows has been moving unlike the training episodes for about {duration}',
        "Look for a change in the load, the friction or the motors, or for something that pushes the agent.",
    ),
    "camera_frozen": _Words(
        '"{key}" has shown the same picture for {observed} s, though the robot moved',
        "Check that camera's driver and cable.",
    ),
    "camera_dark": _Words('"{key}" has gone dark: its brightness is {observed}, where {expected} is usual', _LIGHT),
    "camera_bright": _Words('"{key}" is washed out: its brightness is {observed}, where {expected} is usual', _LIGHT),
    "camera_covered": _Words('the ringed part of "{key}" is covered', "Look for something on or in front of the lens."),
    "camera_blurred": _Words(
        '"{key}" is out of focus: it is {observed_share} as sharp as usual', "Clean the lens, and check its focus."
    ),
    "camera_moved": _Words('"{key}" has moved: its whole picture has shifted', "Check that camera's mount."),
    "camera_lagging": _Words(
        '"{key}" is about {observed} s behind the joints', "Check that camera's driver, buffers and link."
    ),
    "sudden_change": _Words('something appeared or vanished in the ringed part of "{key}"', _SCENE),
    "unfamiliar_object": _Words('the ringed part of "{key}" shows something that no training episode showed', _SCENE),
    "unexpected_scene": _Words('the ringed part of "{key}" is not as the robot\'s pose and motion predict', _SCENE),
}
# The client finds these, and words them itself.
_POLICY = "Check the policy's checkpoint, its units and the order of its joints."
_CHECKS = {"wild_command": _POLICY, "command_jump": _POLICY, "silent": "Check that topic's node, driver and link."}
_OTHER = _Words("{subject} is not as expected ({kind})", "Compare the last steps with what the model expected.")


def sentence(finding: Finding, step: int, rate: float | None) -> str:
    """For a finding that was made at `step`, by a model with that `rate`."""
    return _WORDS.get(finding.kind, _OTHER).what.format_map(defaultdict(lambda: "?", _fields(finding, step, rate)))


def advice(finding: Finding) -> str:
    """What to check next."""
    return _CHECKS.get(finding.kind) or _WORDS.get(finding.kind, _OTHER).check


def _fields(finding: Finding, step: int, rate: float | None) -> dict[str, str]:
    steps = step + 1 - (step if finding.first_step is None else finding.first_step)
    fields = {
        "kind": finding.kind,
        "key": finding.key or "",
        "feature": finding.feature or "",
        "action": finding.feature or "the last action",
        "subject": finding.feature or finding.key or "the step",
        "duration": _duration(steps, rate),
    }
    if finding.expected is not None:
        fields["usual"] = _duration(finding.expected, rate)
    digits = _digits(finding.observed, finding.expected)
    for name, value in {"observed": finding.observed, "expected": finding.expected}.items():
        if value is not None:
            rate_text = f"{1 / value:.3g}" if value > 0 else "no steady number of"
            fields |= {name: f"{value:.{digits}g}", f"{name}_share": f"{value:.0%}", f"{name}_rate": rate_text}
    if finding.observed is not None:
        fields["observed_steps"] = "one step" if finding.observed == 1 else f"{finding.observed:g} steps"
    if finding.observed is not None and finding.expected is not None:
        difference = finding.observed - finding.expected
        fields |= {"difference": f"{abs(difference):.3g}", "direction": "high" if difference > 0 else "low"}
    return fields


def _duration(steps: float, rate: float | None) -> str:
    if not rate:
        return f"{steps:,.0f} step{'s' * (steps != 1)}"
    return f"{steps / rate:.2g} s" if steps < 10 * rate else f"{steps / rate:,.0f} s"


def _digits(first: float | None, second: float | None) -> int:
    """Enough to show two digits of the difference, up to the seven that a float32 has."""
    if first is None or second is None or not 0 < abs(first - second) < math.inf:
        return 4
    return min(max(math.ceil(math.log10(max(abs(first), abs(second)) / abs(first - second))) + 2, 4), 7)

"""A simulated arm on a turning base, with the interface of LeRobot's `Robot`."""

import numpy as np

MOTORS = ("shoulder.pos", "elbow.pos", "theta.vel")


class Arm:
    """Each reading moves it one step towards its goals. The motor named by `jammed` stays where it is."""

    name = id = "arm"
    action_features = dict.fromkeys(MOTORS, float)
    observation_features = action_features | {"top": (64, 96, 3)}
    is_connected = False

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.values, self.goals = dict.fromkeys(MOTORS, 0.0), dict.fromkeys(MOTORS, 0.0)
        self.sent, self.jammed = [], None

    def connect(self, calibrate=True):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def get_observation(self):
        for motor in {*MOTORS} - {self.jammed}:
            self.values[motor] += 0.4 * (self.goals[motor] - self.values[motor])
        readings = {motor: self.values[motor] + self.rng.normal(0, 0.05) for motor in reversed(MOTORS)}
        return readings | {"top": np.zeros((64, 96, 3), np.uint8)}

    def send_action(self, action):
        self.sent.append(action)
        self.goals |= action
        return action


def commands(seed):
    rng, goals = np.random.default_rng(seed), np.zeros(3)
    while True:
        goals = 0.95 * goals + rng.normal(0, 4, 3)
        yield dict(zip(MOTORS, goals.tolist(), strict=True))


def write_demonstrations(root, episodes=20, rows=120):
    from tests.datasets import write_lerobot

    robots = [(Arm(seed), commands(100 + seed)) for seed in range(episodes)]

    def demonstrate(row):
        robot, teleoperator = robots[row["episode_index"]]
        observation, action = robot.get_observation(), robot.send_action(next(teleoperator))
        return row | {"observation.state": [observation[motor] for motor in MOTORS], "action": [*action.values()]}

    feature = {"dtype": "float32", "shape": [3], "names": MOTORS}
    features = {"observation.state": feature, "action": feature}
    write_lerobot(root, lengths=[rows] * episodes, change=demonstrate, features=features)

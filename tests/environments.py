"""Gymnasium environments whose answers are known."""

import gymnasium
import jax
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    """The slippery walk of tests/support.py, from position 0."""

    observation_space, action_space = spaces.Discrete(6), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self.position, {}

    def step(self, action):
        move = (2 * action - 1) * (1 if self.random() < 0.8 else -1)
        self.position = max(self.position + move, 0)
        return self.position, 1.0 if self.position == 5 else -0.05, self.position == 5, False, {}

    def random(self):
        return self.np_random.random()


class Quiz(gymnasium.Env):
    """Actions are 3, 4 and 5. The one named by the observation pays 1, and another is masked."""

    action_space = spaces.Discrete(3, start=3)
    observation_space = spaces.Dict(
        {
            "question": spaces.Tuple(
                (spaces.Discrete(3, start=3), spaces.MultiDiscrete([2, 4], start=[-1, 1]))
            ),
            "noise": spaces.Box(-1, 1, (2, 1), np.float64),
            "action_mask": spaces.MultiBinary(3),
        }
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.ask(), {}

    def step(self, action):
        if not self.mask[action - 3]:
            raise RuntimeError("A masked action was taken.")
        reward = float(action == self.answer)
        return self.ask(), reward, False, False, {}

    def ask(self):
        answer, sign, number = self.np_random.integers([0, -1, 1], [3, 1, 5])
        self.answer, self.mask = 3 + answer, np.int8(np.arange(3) != (answer + 1) % 3)
        question, noise = (self.answer, np.array([sign, number])), self.np_random.random((2, 1))
        return {"question": question, "noise": noise, "action_mask": self.mask}


class Aim(gymnasium.Env):
    """The reward is minus the squared distance from the action to the observation."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Box(np.float32([-2, -1]), np.float32([2, 3]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = np.float32(self.np_random.uniform(-1, 1, 2))
        return self.target, {}

    def step(self, action):
        if not self.action_space.contains(action):
            raise RuntimeError(f"{action!r} is not in the space.")
        return self.target, -float(((action - self.target) ** 2).sum()), True, False, {}


class Depot(gymnasium.Env):
    """Every kind of action at once. Each part pays up to 1 for matching the observation."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Dict(
        {
            "dock": spaces.Discrete(2, start=5),
            "loads": spaces.Tuple(
                (spaces.MultiDiscrete([2, 3], start=[-1, 0]), spaces.MultiBinary(2))
            ),
            "speed": spaces.Box(0, 0.1, (), np.float64),
            "units": spaces.Box(10, 210, (1,), np.int16),
        }
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.high = int(self.np_random.integers(2))
        return np.float32([self.high]), {}

    def step(self, action):
        if not self.action_space.contains(jax.tree.map(np.asarray, action)):
            raise RuntimeError(f"{action!r} is not in the space.")
        (trucks, doors), high = action["loads"], self.high
        parts = action["dock"] - 5, trucks[0] + 1, doors[1], 10 * action["speed"]
        reward = (
            sum(1 - abs(part - high) for part in parts)
            + 1
            - abs(action["units"][0] - 60 - 100 * high) / 150
        )
        return np.float32([high]), float(reward), True, False, {}

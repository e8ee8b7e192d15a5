"""Rough rules, of the kind that someone would write in five minutes."""

import jax.numpy as jnp
import numpy as np


def lander(observation):
    """Keep level, and fire the main engine when falling fast. It ignores where the pad is."""
    _, _, _, falling, angle, spin, left_leg, right_leg = observation
    if left_leg and right_leg:
        return 0
    if abs(tilt := angle + 0.5 * spin) > 0.1:
        return 3 if tilt > 0 else 1
    return 2 if falling < -0.4 else 0


def pendulum(observation):
    """Push the way it swings until it could reach the top, and there push back."""
    cosine, sine, speed = observation
    lacking = 15 * (1 - cosine) - speed**2 / 2
    return jnp.clip(jnp.where(cosine > 0.8, -8 * sine - 2 * speed, 0.05 * lacking * speed), -2, 2)


def newsvendor(observation):
    """Order up to the mean demand over the lead time and one more period."""
    mean, pipeline = observation[4], observation[5:]
    return np.clip([(len(pipeline) + 1) * mean - pipeline.sum()], 0, 2000)


def echelons(observation, levels=(128, 276, 567)):
    """For InvManagement: order up to a level at each stage, counting all that is downstream."""
    stock, orders = observation[:3], observation[3:].reshape(10, 3)
    coming = [orders[-lead_time:, stage].sum() for stage, lead_time in enumerate((3, 5, 10))]
    return np.clip(np.array(levels) - np.cumsum(stock + coming), 0, [100, 90, 80]).astype(np.int16)

"""One process, until its policy reaches a threshold: python -m ... WHO ENVIRONMENT SEED

It prints when that was, less the time spent on judging, and the steps. A peer is judged every
10,000 steps, and stops at its first success. We run to the end of a budget, proof included,
and if that falls short start again with twice as much, while the clock goes on.
The peers' settings are those of rejax's configs/gymnax, and of RL Baselines3 Zoo.
"""

import functools
import json
import sys
import time

THRESHOLDS = {"CartPole-v1": 490, "Acrobot-v1": -90}
BUDGETS = {"CartPole-v1": 1e5, "Acrobot-v1": 4e5}
EVERY, MOST, EPISODES = 10_000, 2_000_000, 32
ZOO = {
    "CartPole-v1": (8, 1e5, {"n_steps": 32, "batch_size": 256, "n_epochs": 20}, 0.98, 0.8),
    "Acrobot-v1": (16, 1e6, {"n_steps": 256, "n_epochs": 4}, 0.99, 0.94),
}


class Judge:
    """It ends the process at the first success."""

    def __init__(self, name):
        self.threshold, self.seconds = THRESHOLDS[name], 0.0

    def __call__(self, steps, mean_return):
        began = time.time()
        if mean_return() >= self.threshold:
            print(json.dumps([began - self.seconds, steps]))
            sys.exit()
        self.seconds += time.time() - began


def ours(name, seed, judge):
    import cpi_jax

    problem = cpi_jax.from_gymnax(name)
    budget, steps = BUDGETS[name], 0
    while (steps := steps + budget) <= MOST:
        result = cpi_jax.solve(problem, budget=budget, seed=seed)
        judged = functools.partial(cpi_jax.evaluate, problem, result.policy, rollouts=256)
        if result.certificate.gain_at_least > 0:
            judge(steps, lambda judged=judged: judged().start_return)
        budget *= 2


def rejax(name, seed, judge):
    import jax
    import rejax

    algorithm = rejax.PPO.create(
        env=name,
        agent_kwargs={"activation": "tanh"},
        num_envs=5,
        num_steps=100,
        num_epochs=5,
        num_minibatches=5,
        learning_rate=0.00075,
        max_grad_norm=0.5,
        normalize_observations=name == "Acrobot-v1",
    )
    iterations = EVERY // 500

    @jax.jit
    def train(state):
        return jax.lax.fori_loop(0, iterations, lambda _, x: algorithm.train_iteration(x), state)

    returns = jax.jit(lambda state: algorithm.eval_callback(algorithm, state, state.rng)[1].mean())
    # Weak types would make the second call compile again.
    first = jax.jit(algorithm.init_state)(jax.random.PRNGKey(seed))
    state = jax.device_put(jax.device_get(first))
    for steps in range(EVERY, MOST, EVERY):
        state = jax.block_until_ready(train(state))
        judge(steps, lambda state=state: returns(state))


def sb3(name, seed, judge):
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback, EveryNTimesteps
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

    torch.set_num_threads(1)  # On networks this small, more threads are slower.
    copies, total, options, discount, trace_decay = ZOO[name]
    envs, judged = make_vec_env(name, copies, seed), make_vec_env(name, EPISODES, 10**6)
    if name == "Acrobot-v1":
        envs, judged = VecNormalize(envs), VecNormalize(judged, training=False, norm_reward=False)
    else:
        options = options | {"learning_rate": lambda x: 1e-3 * x, "clip_range": lambda x: 0.2 * x}
    model = PPO("MlpPolicy", envs, gamma=discount, gae_lambda=trace_decay, seed=seed, **options)

    class Judging(BaseCallback):
        def _on_step(self):
            sync_envs_normalization(envs, judged)
            judge(model.num_timesteps, lambda: evaluate_policy(model, judged, EPISODES)[0])
            return True

    model.learn(int(total), EveryNTimesteps(EVERY, Judging()))


if __name__ == "__main__":
    who, name, seed = sys.argv[1:]
    {"ours": ours, "rejax": rejax, "sb3": sb3}[who](name, int(seed), Judge(name))
    sys.exit(f"{who} did not reach {THRESHOLDS[name]} on {name}.")

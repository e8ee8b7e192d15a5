"""Plain loops, for the first policy, the result and a reference, on the same draws."""

import types

import jax
import numpy as np


def serial_chain(result, rule, periods=100_000):
    """The reference is the optimal echelon levels."""
    demands = np.random.default_rng(0).normal(5, 1, periods)

    def cost(act):
        (shop, middle, top, coming), total = (1.0, 6.0, 6.0, 5.0), 0.0
        for demand in demands:
            orders = act(np.float32([shop, middle, top, coming]))
            down, up = min(orders[0], middle), min(orders[1], top)
            shop, middle, top = shop + down - demand, middle + up - down, top + coming - up
            coming, total = orders[2], total + max(7 * shop, -37.12 * shop) + 4 * middle + 2 * top
        return total / periods

    def up_to(levels):
        return lambda state: np.maximum(levels - np.cumsum(state)[[0, 1, 3]], 0)

    return cost(up_to((6, 12, 23.4))), cost(result.agent().act), cost(up_to((6.49, 12.02, 22.71)))


def warehouse(result, rule, episodes=400):
    def cost(act, reset):
        total = 0.0
        for episode in range(episodes):
            random, held, coming, stock = np.random.default_rng(episode), 12, 9, np.full(3, 5)
            reset()
            for demand, willing in zip(
                random.poisson(3, (100, 3)), random.random((100, 40)) < 0.8, strict=True
            ):
                bought, *asked = np.asarray(act(np.int32([held, coming, *stock])))
                shipped = np.array(asked) * min(held, sum(asked)) // max(sum(asked), 1)
                unmet, stock = np.maximum(demand - stock, 0).sum(), np.maximum(stock - demand, 0)
                rushed = min(willing[:unmet].sum(), held - shipped.sum())
                held -= shipped.sum() + rushed
                total += 0.5 * held + stock.sum() + 9 * (unmet - rushed)
                held, coming, stock = held + coming, bought, stock + shipped
        return total / episodes

    agent = result.agent()
    return cost(jax.jit(rule), list), cost(agent.act, agent.reset), np.nan


def knapsack(result, rule, episodes=2000):
    """The reference packs by value for weight. All are moved to its mean over 100,000 more."""

    def packed(act, cases):
        total = 0.0
        for weights, values in cases:
            seen, room = types.SimpleNamespace(weights=weights, values=values), 12.5
            seen.packed_items = np.zeros(50, bool)
            while (allowed := ~seen.packed_items & (weights <= room)).any():
                seen.action_mask = allowed
                item = act(seen)
                seen.packed_items[item] = True
                room = room - weights[item]
                total = total + values[item]
        return total / len(cases)

    def by_ratio(seen):
        return np.argmax(seen.values / seen.weights * seen.action_mask)

    cases = np.random.default_rng(0).random((episodes + 100_000, 2, 50), np.float32) + 1e-9
    acts = (
        (lambda seen: np.argmax(seen.values * seen.action_mask)),
        agent_of(result, rule),
        by_ratio,
    )
    found = np.array([packed(act, np.float64(cases[:episodes])) for act in acts])
    return found + packed(by_ratio, np.float64(cases[episodes:])) - found[-1]


def agent_of(result, rule):
    return result.agent().act if result.certificate.updates else lambda seen: int(rule(seen))


def memory_chain(result, rule, episodes=1000):
    import gymnax

    (env, settings), agent, total = gymnax.make("MemoryChain-bsuite"), result.agent(), 0.0
    for key in jax.random.split(jax.random.key(0), episodes):
        (observation, state), over = env.reset(key, settings), False
        agent.reset()
        while not over:
            observation, state, reward, over, *_ = env.step(
                key, state, agent.act(observation), settings
            )
            total += float(reward)
    return 0.0, total / episodes, 1.0


def environment(env, result, episodes=100):
    def mean_return(act, reset):
        total = 0.0
        for episode in range(episodes):
            observation, over = env.reset(seed=2**31 + episode)[0], False
            reset()
            while not over:
                observation, reward, terminated, truncated, _ = env.step(act(observation))
                total, over = total + reward, terminated or truncated
        return total / episodes

    agent = result.agent()
    env.action_space.seed(0)
    return (
        mean_return(lambda _: env.action_space.sample(), list),
        mean_return(agent.act, agent.reset),
        np.nan,
    )

"""Ways to void a certificate. `experiments/mistakes.py` puts each in, to see its test fail."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax import CPI, InputError, estimate, exact
from cpi_jax._src.base.count import Count
from cpi_jax._src.engine import samples
from cpi_jax._src.engine.meter import Meter
from cpi_jax._src.gate import testing
from cpi_jax._src.methods import optimality
from cpi_jax._src.methods.optimality import conservative_step
from cpi_jax._src.policies.coerce import as_policy
from cpi_jax._src.stats.bounded import Evidence
from experiments.audit.models import as_simulator, model
from experiments.audit.proposers import Careless, Scripted, script
from tests.support import always, holds, mixture, sample, walk

KEY = jax.random.key(0)


@pytest.fixture(scope="module", params=["chooser", "learner"])
def spied(request):
    """From one run: the key of each sampler, and the δ of each test's bounds."""
    keys, levels, split, gather, bounds = [], [], Meter.split, testing.gather, Evidence.bounds

    def spying_split(meter):
        key, meter = split(meter)
        if not isinstance(meter.limit.low, np.integer) or meter.limit.low:  # A pair shares one.
            jax.debug.callback(lambda words: keys.append(words.tobytes()), jax.random.key_data(key))
        return key, meter

    def spying_gather(world, policies, source, tally, *rest):
        found = gather(world, policies, source, tally, *rest)
        levels.extend([tally.levels] * bool(found[0].episodes))
        return found

    def spying_bounds(evidence, delta):
        if np.shape(delta) == (2,):  # On OPT and on 𝔸.
            jax.debug.callback(lambda x: levels.append(x[:1, None]), delta)
        return bounds(evidence, delta)

    table, first = model("random", 0)
    algorithm = CPI(chooser=Careless(), tolerance=1e-3, block_size=512)
    if request.param == "learner":
        tables = np.array(script("drifts", table, first, 0))
        tables[-len(tables) // 2 :] = cpi_jax.solve(table, cpi_jax.Exact()).probabilities
        chooser = cpi_jax.choosers.Learner(Scripted(tables))  # It passes both closing claims.
        table = as_simulator(jax.device_put(table))
        algorithm = CPI(chooser=chooser, gain_from="restart")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Meter, "split", spying_split)
        patch.setattr(testing, "gather", spying_gather)
        patch.setattr(Evidence, "bounds", spying_bounds)
        cpi_jax.solve(table, algorithm, budget=2e6, init=first)
        jax.effects_barrier()
    return keys, levels


def test_no_two_samplers_of_a_run_share_a_key(spied):
    keys, _ = spied
    assert len(set(keys)) == len(keys) > 20


def test_every_bound_of_a_run_takes_a_share_of_delta_of_its_own(spied):
    _, levels = spied
    tests = [each[0, -1] for each in levels if each.size > 1]
    # A bound on OPT is looked at many times, at one level.
    looks = itertools.groupby(each.item() for each in levels if each.size == 1)
    levels = [each for each in levels if each.size > 1] + [np.array([[x]]) for x, _ in looks]
    claimed = sum(each[0, -1] for each in levels)
    assert len(levels) > 3
    assert (np.diff(tests[:-2]) < 0).all()  # The closing test has the rest, for one claim or two.
    assert 0.5 * 0.05 < claimed <= 0.9 * 0.05 * (1 + 1e-6)
    assert sum(map(np.sum, levels)) - claimed <= 0.05 * 0.05 * (1 + 1e-6)


def test_each_block_of_a_test_is_new_and_both_policies_meet_it():
    gamble = walk(step=lambda key, state, _: (state, jax.random.uniform(key), True))
    one, two = (
        cpi_jax.evaluate(gamble, always(1), baseline=always(0), rollouts=n) for n in (4096, 8192)
    )
    assert one.start_gain == two.start_gain == 0
    assert abs(one.start_return - two.start_return) > 1e-5


def delayed_choice(choice_at, paid_at):
    """A line of states. Action 1 in one of them earns 1 further on, and nothing else earns."""
    outcomes = [(s, a, s + 1, 0.0, False) for s in range(choice_at) for a in (0, 1)]
    outcomes += [(choice_at, 0, 0, 0.0, True), (choice_at, 1, choice_at + 1, 0.0, False)]
    outcomes += [
        (s, a, (s + 1) % (paid_at + 1), 1.0 * (s == paid_at), s == paid_at)
        for s in range(choice_at + 1, paid_at + 1)
        for a in (0, 1)
    ]
    state, action, after, reward, ends = zip(*outcomes, strict=True)
    restart = np.arange(paid_at + 1) == 0
    return cpi_jax.tabular(state, action, after, 1.0, reward, ends, discount=0.8, restart=restart)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice_at", "paid_at", "cut"),
    [
        (4, 5, (samples, "WALK_TAIL", 0.6)),
        (0, 3, (optimality, "horizon_after", lambda *_: jnp.int32(2))),
    ],
    ids=["walk", "rollout"],
)
def test_the_bound_on_opt_allows_for_what_lies_beyond_a_cut(choice_at, paid_at, cut, monkeypatch):
    monkeypatch.setattr(*cut)
    table = delayed_choice(choice_at, paid_at)
    never = as_policy(table, np.eye(2)[[0] * table.num_states])
    plan = optimality.Plan(0.0, jnp.inf, 0.0, jnp.float32(1e5), jnp.array(True))

    def bound():
        spending = 0.05, jnp.int32(0), Meter.of(KEY, 10**5)
        return optimality.bound_advantages(table, never, never, plan, *spending, 1024)

    assert (
        0.05
        < exact.analyse(table, never).best_advantage
        <= jax.jit(bound)()[0].best_at_most
        < np.inf
    )


def test_long_episodes_count_as_much_as_short_ones():
    table = cpi_jax.tabular(0, 0, 0, [0.1, 0.9], 1.0, [True, False], discount=0.99)
    policy = as_policy(table, None)

    def block(key):  # The meter can pay for 100 episodes at their full horizon.
        found = sample(table, policy, 4096, 500, limit=100 * 500, key=key)
        return found.lower.mean(where=found.valid)

    means = jax.lax.map(block, jax.random.split(KEY, 200))
    assert means.mean() == pytest.approx(1 / (1 - 0.9 * 0.99), rel=0.02)


def test_states_whose_rollouts_the_budget_cuts_short_are_all_discarded():
    table = cpi_jax.tabular(0, [0, 1], 0, 1.0, [0.0, 1.0], discount=0.5)
    states = samples.States(jnp.zeros(64, jnp.int32), jnp.arange(64) % 2 == 0, jnp.ones(64, bool))

    @jax.jit
    def valid(limit):
        arguments = table, as_policy(table, None), states, Meter.of(KEY, limit), jnp.int32(1)
        return samples.sample_action_values(*arguments, jnp.int32(5))[0].valid.sum()

    assert (valid(30), valid(1000)) == (0, 64)


def test_each_state_comes_from_a_trajectory_of_its_own():
    table = cpi_jax.tabular([0, 1], 0, [0, 1], 1.0, 1.0, discount=0.9)  # A walk never moves.
    states = np.asarray(estimate.states(table, None, KEY, samples=4096).states) - 0.5
    correlations = np.correlate(states, states, "full")[4096:] / 0.25 / 4096
    assert abs(correlations).max() < 5 / 4096**0.5


def twice_alike(key, previous, action):
    """Pays 1, and ends, if the second action is the same as the first."""
    return action, 1.0 * (action == previous), previous >= 0


@pytest.mark.slow
def test_a_mixture_draws_its_member_anew_in_every_lane_and_step():
    problem = cpi_jax.Problem(
        step=twice_alike,
        restart=lambda key: jnp.int32(-1),
        num_actions=2,
        reward_range=(0, 1),
        discount=0.5,
    )
    inner = mixture(always(0), [(1, 0.5)])
    policy = mixture(inner, [(0, 0.5)])  # Action 1 has a chance of ¼.
    found = estimate.returns(problem, policy, KEY, rollouts=20_000, delta=1e-3)
    assert holds(found, 0.5 * (0.25**2 + 0.75**2))
    assert found.high - found.low < 0.02


class AlwaysOne(cpi_jax.choosers.Chooser):
    def choose(self, problem, policy, memory, meter, effort):
        return always(1), memory, meter


@pytest.mark.slow
def test_what_compressing_a_full_mixture_loses_counts_against_the_update(monkeypatch):
    # After one half step, making room gives all back, and a second half step only regains it.
    monkeypatch.setattr("cpi_jax._src.gate.selection.LARGEST_ALPHA", 0.5)
    table = cpi_jax.tabular(0, [0, 1], 0, 1.0, [0.0, 1.0], True, discount=0.5).with_features([[1]])
    found = cpi_jax.run(
        table, CPI(chooser=AlwaysOne(), capacity=1), KEY, budget=1e6, init=always(0)
    )
    assert found.updates == 1
    assert 0 < found.certificate.gain_at_least <= exact.values(table, found.policy)[0]


def test_a_reward_is_that_of_its_outcome_and_not_the_mean():
    # The mean reward, ½ a step, would add up to more than the true range of returns, 0 to 1.
    table = cpi_jax.tabular(0, 0, 0, 0.5, [0.0, 1.0], [False, True], discount=0.99)
    assert table.return_limits() == (0, 1)
    assert holds(estimate.returns(table, None, KEY), 0.5 / (1 - 0.5 * 0.99))


def test_ending_an_episode_earns_nothing_more_whatever_the_sign_of_rewards():
    table = cpi_jax.tabular(0, [0, 1], 0, 1.0, [-1.0, -0.5], [False, True], discount=0.9)
    found = estimate.gain(table, [[0, 1]], KEY, baseline=[[1, 0]])
    assert 9 < found.low <= 9.5 <= found.high


def test_a_discount_that_float32_rounds_to_one_is_refused():
    with pytest.raises(InputError, match="discount of at most"):
        cpi_jax.tabular(0, 0, 0, 1.0, 1.0, discount=1 - 2.5e-8).require_samplable()


def test_a_step_too_small_for_float32_is_not_certified():
    table = cpi_jax.tabular(0, [0, 1], 0, 1.0, [0.0, 1.0], discount=0.99)
    alpha, gain = conservative_step(table, jnp.float32(1e-3))
    assert 1 - alpha == 1
    assert gain <= 0 < conservative_step(table, jnp.float32(10))[1]


def test_the_meter_counts_past_int32():
    def spend(meter):
        return jax.lax.fori_loop(0, 10, lambda _, now: now.charged(10**9), meter)

    meter = jax.jit(spend)(Meter.of(KEY, Count.of(10**10 + 7)))
    assert (int(meter.spent), meter.affordable(100, 1)) == (10**10, 7)


def test_the_mean_of_many_repeats_stays_inside_its_bracket():
    table = cpi_jax.tabular(0, [0, 1], 0, 1.0, [0.0, 0.7], discount=0.5)
    states = samples.States(jnp.zeros(64, jnp.int32), jnp.zeros(64, bool), jnp.arange(64) < 1)

    @jax.jit
    def advantages(repeats):
        arguments = table, as_policy(table, None), states, Meter.of(KEY, 10**6), repeats
        return samples.sample_action_values(*arguments, jnp.int32(5))[0].advantages(0.5)

    for repeats in (1, 4096, 16384):
        lower, upper = advantages(repeats)
        assert lower[0, 1] <= 0.35 <= upper[0, 1]


@pytest.mark.slow
def test_a_policy_that_is_only_weighed_may_not_take_a_forbidden_action():
    problem = walk(observe=lambda state: state["position"], action_mask=lambda _: [True, False])
    with pytest.raises(InputError, match="not allowed"):
        estimate.policy_advantage(problem, None, [[0, 1]] * 6, KEY)

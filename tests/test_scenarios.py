import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import cpi_jax
from cpi_jax import InputError
from cpi_jax._src.app.runs.held_out import Ledger, ledger
from cpi_jax._src.gate.world import World
from cpi_jax._src.world.scenarios import as_scenarios
from cpi_jax.methods import PaperCPI
from experiments.audit.deployed import careful, hasty
from experiments.deployment import trading


@pytest.fixture(autouse=True)
def _empty_ledger(monkeypatch):
    for name, value in vars(Ledger()).items():
        monkeypatch.setattr(ledger, name, value)


def paying(days, restart=lambda key, day: day, **terms):
    """Action 1 earns the day's number, give or take some noise."""

    def step(key, day, action):
        return day, action * (day + 0.01 * jax.random.normal(key)), True

    return cpi_jax.Problem(
        step=step, restart=restart, scenarios=days, num_actions=2, horizon=1, **terms
    )


class Market(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.price = options.pop("price")
        return 0, {}

    def step(self, action):
        return 0, action * self.price, True, False, {}


DAYS = np.random.default_rng(0).normal(1, 1, 300)
WINDOWS = np.lib.stride_tricks.sliding_window_view(DAYS, 7)
KINDS = {
    "simulator": paying,
    "environment": lambda days: cpi_jax.from_gymnasium(
        Market, scenarios=[{"price": x} for x in days]
    ),
}


def certified(problem, **terms):
    return cpi_jax.certify(problem, hasty, baseline=careful, budget=2e4, **terms)


def test_learning_selecting_and_testing_each_have_their_own():
    problem = paying(np.arange(60.0))
    assert set(problem.restart_states(jax.random.key(0), 999).tolist()) == set(range(30))
    world = World(problem.frozen(), 1024)
    for use, places in {"selecting": range(30, 40), "testing": range(40, 60)}.items():
        draw = world.draw(world.source(start=True, use=use), jax.random.key(0), 0, 999, 999, 0, 0)
        found = world.returns(cpi_jax.FunctionPolicy(hasty, 2), draw)
        assert set(np.rint(found.value[found.valid]).tolist()) == set(places)


@pytest.mark.slow
def test_each_held_out_scenario_counts_once():
    for make in KINDS.values():
        found, held_out = certified(make(DAYS)), DAYS[200:]
        assert (found.pairs, found.certificate.scenarios) == (100, 100)
        assert found.gain == pytest.approx(held_out.mean(), abs=1e-3)
        assert 0 < found.certificate.gain_at_least < held_out.mean() - 1.6 * held_out.std() / 10
        assert "100 held-out scenarios" in " ".join(str(found).split())


def test_a_budget_that_pays_for_some_of_them_takes_those_from_their_whole_time():
    days = np.where(np.arange(900) < 700, 2.0, -2.0)
    found = cpi_jax.certify(paying(days), hasty, baseline=careful, budget=200)
    assert (found.pairs, found.gain) == (100, pytest.approx(-2 / 3, abs=0.4))
    assert "from all 300" in found.certificate.assumptions[0]


@pytest.mark.parametrize("mean", [0.2, 3, 40])
def test_counts_that_are_alike_only_by_chance_are_accepted(mean):
    counts = np.random.default_rng(0).poisson(mean, (3000, 7))
    hours = (np.arange(3000)[:, None] + np.arange(7)) % 24
    assert as_scenarios({"counts": counts, "hours": hours})["counts"].shape == (3000, 7)


def test_evaluate_uses_the_held_out_share():
    found = cpi_jax.evaluate(paying(DAYS, held_out=0.5), hasty)
    assert (found.scenarios, found.start_return) == (
        150,
        pytest.approx(DAYS[150:].mean(), abs=1e-3),
    )


def test_with_too_few_for_a_mean_the_claim_is_about_how_many_gain():
    certificate = certified(paying(DAYS[:90] + 2)).certificate
    assert certificate.gain_at_least == -np.inf
    assert 0.7 < certificate.share_won_at_least < 0.05 ** (1 / 30)  # Clopper and Pearson's.


def test_another_test_on_the_same_scenarios_is_not_fresh_evidence():
    deltas = [certified(paying(DAYS), seed=seed).certificate.delta for seed in (0, 0, 1)]
    assert deltas == [0.05, 0.05, 0.1]
    again = certified(paying(DAYS, held_out=0.4)).certificate
    assert (again.delta, again.tests_on_scenarios) == (0.15, 3)
    assert "not fresh evidence" in " ".join(str(again).split())
    assert certified(paying(DAYS + 1)).certificate.delta == 0.05


def test_a_ledger_in_a_folder_lasts_from_one_process_to_the_next(tmp_path):
    counts = []
    for outcome in range(2):
        each = Ledger()
        each.keep_in(tmp_path / "tests")
        counts.append(len(each.enter(paying(DAYS), 0.05, outcome)))
    assert counts == [1, 2]


@pytest.mark.parametrize(
    "days",
    [
        pd.DataFrame({"a": DAYS, "b": 0}),
        [[day, 0] for day in DAYS],
        [{"a": day} for day in DAYS],
        {"a": pd.Series(DAYS), "b": [[1, 2]] * 300},
    ],
    ids=["frame", "rows", "records", "columns"],
)
def test_scenarios_come_as_people_hold_them(days):
    problem = paying(days, lambda key, day: jnp.ravel(jax.tree.leaves(day)[0])[0])
    assert cpi_jax.episode(problem, hasty, scenario=7)["reward"][0] == pytest.approx(
        DAYS[7], abs=0.05
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: paying(DAYS[:20]), "at least 10"),
        (lambda: paying(np.append(DAYS, np.nan)), "Scenario 300 holds NaN"),
        (lambda: paying({"a": DAYS, "b": DAYS[1:]}), "first axis"),
        (lambda: paying(["monday"] * 60), "numbers"),
        (lambda: paying(WINDOWS[::2]), "overlap"),
        (lambda: paying(np.random.default_rng(0).permutation(WINDOWS)), "overlap"),
        (lambda: KINDS["environment"](WINDOWS), "overlap"),
        (lambda: paying(np.tile(WINDOWS[::7], (5, 1))), "copies of others"),
        (lambda: paying(DAYS, lambda key, day: jax.random.choice(key, DAYS)), "does not use"),
        (lambda: paying(None, lambda key: 0.0, held_out=0.5), "Give those too"),
        (
            lambda: cpi_jax.from_gymnasium(
                "CartPole-v1", scenarios=[{"day": n} for n in range(60)]
            ),
            "same episode",
        ),
        (lambda: cpi_jax.solve(paying(DAYS), PaperCPI(epsilon=0.1)), "held out|discounted"),
        (lambda: certified(paying(DAYS), require="P(return < 0) <= 0.01"), "100 scenarios"),
    ],
)
def test_what_would_not_be_held_out_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.slow
def test_a_long_array_without_scenarios_is_named_in_the_assumptions():
    class Replaying(Market):
        prices = DAYS.tolist()

        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed, options={"price": self.prices[seed % 300]})

    replaying = paying(None, lambda key: jax.random.choice(key, DAYS))
    for problem in (replaying, cpi_jax.from_gymnasium(Replaying)):
        assert "an array of 300 entries" in " ".join(certified(problem).certificate.assumptions)
    assert not certified(paying(DAYS)).certificate.assumptions


@pytest.mark.slow
@pytest.mark.optimised
def test_a_pattern_is_proved_and_noise_that_was_learned_by_heart_is_not(tmp_path):
    noise, pattern = (
        cpi_jax.solve(trading.problem(trading.days(600, x, 7)), init=trading.stay_out, budget=3e5)
        for x in (0, 0.5)
    )
    assert noise.certificate.updates == 0
    assert noise.curve["learner_return"].max() > 1
    on_new_days = trading.mean_profit(pattern.policy, trading.days(5000, 0.5, 8))
    assert 0.6 * trading.optimum(0.5) < pattern.certificate.gain_at_least < on_new_days

    cpi_jax.save(pattern, tmp_path)
    ledger._tests.clear()
    problem, policy = trading.problem(trading.days(600, 0.5, 7)), cpi_jax.load(tmp_path).policy
    again = cpi_jax.certify(problem, policy, baseline=trading.stay_out, budget=1e5)
    assert again.certificate.tests_on_scenarios == 2


@pytest.mark.slow
def test_with_few_scenarios_a_run_returns_what_gains_on_most(tmp_path):
    def rule(day, share=0.0):
        return jnp.array([1 - share, share])

    result = cpi_jax.solve(paying(DAYS[:90] + 2), init=rule, tune={"share": (0.0, 1.0)}, budget=2e4)
    assert result.parameters["share"] > 0.9
    assert "gains on most new scenarios" in str(result)
    cpi_jax.save(result, tmp_path)
    assert cpi_jax.load(tmp_path, code={"policy": rule}).certificate == result.certificate


def test_data_that_has_grown_does_not_renew_the_scenarios_that_point_into_it():
    def reading(prices):
        return cpi_jax.Problem(
            step=lambda key, day, action: (day, action * jnp.asarray(prices)[day], False),
            restart=lambda key, day: day,
            scenarios=np.arange(len(prices)),
            num_actions=2,
            horizon=1,
        ).frozen()

    prices, each = np.random.default_rng(0).normal(size=330), Ledger()
    grown = [prices[:300], prices, prices[::-1]]
    assert [len(each.enter(reading(x), 0.05, None)) for x in grown] == [1, 2, 1]

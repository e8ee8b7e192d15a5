import numpy as np
import pytest
import scipy.sparse

import cpi_jax
from cpi_jax import InputError, exact, from_arrays
from tests.support import random_dense


def optimal(*arrays, **options):
    return exact.optimum(from_arrays(*arrays, discount=0.9, **options)).values


@pytest.mark.parametrize("seed", range(12))
def test_random_models_agree_with_quantecon(seed):
    markov = pytest.importorskip("quantecon").markov
    random = np.random.default_rng(seed)
    states, actions = random.choice([2, 5, 30, 150]), random.integers(1, 6)
    discount = random.choice([0, 0.5, 0.95, 0.999])
    moves = random.dirichlet(np.full(states, 0.05), (states, actions))
    rewards = random.normal(size=(states, actions)) * 10.0 ** random.integers(-3, 4)
    rewards[:, 1:][random.random((states, actions - 1)) < 0.3] = -np.inf
    theirs = markov.DiscreteDP(rewards, moves, discount)
    truth = theirs.solve("policy_iteration")
    pairs = theirs.to_sa_pair_form()
    for table in (
        from_arrays(moves, rewards, discount=discount, layout="quantecon"),
        from_arrays(pairs.Q, pairs.R, discount=discount, pairs=(pairs.s_indices, pairs.a_indices)),
    ):
        found = exact.optimum(table)
        assert found.converged
        assert abs(found.values - truth.v).max() <= found.error_bound + 1e-11 * abs(truth.v).max()
        np.testing.assert_array_equal(found.policy.argmax(1), truth.sigma)
        over_five = markov.backward_induction(theirs, 5)[0][0]
        np.testing.assert_allclose(exact.optimum(table, horizon=5).values, over_five, rtol=1e-10)


def test_every_layout_and_reward_shape_gives_one_answer():
    moves, by_pair, _ = random_dense(0)
    by_entry = np.random.default_rng(1).normal(size=moves.shape)
    by_state, sparse = by_pair[:, 0], scipy.sparse.csr_matrix
    truths = [by_pair, (moves * by_entry).sum(2), np.tile(by_state[:, None], 3)]
    pair, entry, state = (optimal(moves, rewards) for rewards in truths)
    toolbox, toolbox_rewards = moves.swapaxes(0, 1), by_entry.swapaxes(0, 1)
    cases = [
        (pair, toolbox, by_pair, {}),
        (state, toolbox, by_state, {}),
        (entry, toolbox, toolbox_rewards, {}),
        (entry, [sparse(m) for m in toolbox], [sparse(r) for r in toolbox_rewards], {}),
        (pair, np.array([sparse(m) for m in toolbox], object), sparse(by_pair), {}),
        (pair, toolbox.tolist(), by_pair.tolist(), {"layout": "pymdptoolbox"}),
        (entry, moves, by_entry, {}),
        (entry, scipy.sparse.coo_array(moves), by_entry, {}),
        (pair, sparse(moves.reshape(18, 6)), by_pair, {"layout": "SAS"}),
        (entry, toolbox.reshape(18, 6), toolbox_rewards.reshape(18, 6), {"layout": "ASS"}),
        (pair, moves, -by_pair, {"costs": True}),
    ]
    for truth, transitions, rewards, options in cases:
        np.testing.assert_allclose(optimal(transitions, rewards, **options), truth, rtol=1e-8)


def test_a_layout_is_never_guessed():
    moves, rewards, _ = random_dense(0, states=3, actions=3)
    with pytest.raises(InputError, match="Name the layout"):
        optimal(moves, rewards)
    swapped = optimal(moves.swapaxes(0, 1), rewards, layout="ASS")
    np.testing.assert_allclose(swapped, optimal(moves, rewards, layout="SAS"))
    assert not np.allclose(swapped, optimal(moves, rewards, layout="ASS"))


def test_masks_and_inputs_left_unchanged():
    moves, rewards, _ = random_dense(0)
    moves = moves.astype(np.float32)
    moves[0, 1], mask = np.nan, np.ones((6, 3), bool)
    mask[0, 1] = mask[5] = False
    copies = [array.copy() for array in (moves, rewards, mask)]
    table = from_arrays(moves, rewards, discount=0.9, mask=mask)
    assert table.mask[0].tolist() == [True, False, True]
    assert table.terminal.tolist() == [False] * 5 + [True]
    assert cpi_jax.solve(table, cpi_jax.Exact()).probabilities[0, 1] == 0
    for array, copy in zip((moves, rewards, mask), copies, strict=True):
        np.testing.assert_array_equal(array, copy)


def test_terminal_states_earn_nothing_whatever_their_rows_say():
    moves = np.array([[[0, 1]], [[0, 1]]])
    assert optimal(moves, [1, 5], terminal=[False, True]).tolist() == [1, 0]


def test_memory_follows_the_non_zeros():
    size = 100_000
    step = scipy.sparse.eye_array(size, k=-1, format="lil")
    step[0] = np.full(size, 1 / size)
    table = from_arrays([step.tocsr(), scipy.sparse.eye_array(size)], np.ones(size), discount=0.5)
    assert len(table.probability) < 6 * size
    assert exact.optimum(table).values == pytest.approx(2)


@pytest.mark.parametrize(
    ("place", "moves", "reward", "complaint"),
    [
        ((1, 2), 0, 0, "State 1, action 2.*sum to 0,"),
        ((1, 2), 0.3, 0, "State 1, action 2.*sum to 1.8"),
        ((1, 2), np.nan, 0, "State 1, action 2.*probability is nan"),
        ((1, 2), 1 / 6, np.nan, "State 1, action 2.*reward is nan"),
        (4, 1 / 6, -np.inf, "State 4.*every action"),
    ],
)
def test_bad_entries_are_refused(place, moves, reward, complaint):
    transitions, rewards, _ = random_dense(0)
    transitions[place], rewards[place] = moves, reward
    with pytest.raises(InputError, match=complaint):
        optimal(transitions, rewards)


@pytest.mark.parametrize(
    ("moves", "rewards", "options", "complaint"),
    [
        ((4, 2, 3), (4, 2), {}, "does not fit"),
        ((2, 4, 4), (2, 4), {}, r"rewards has shape \(2, 4\)"),
        ((2, 4, 4), (4, 2), {"layout": "SAS"}, "does not fit the layout"),
        ((2, 4, 4), (4, 2), {"mask": np.ones((2, 4))}, "mask must"),
        ((4,), (4,), {}, "two or three axes"),
        ((2, 4), (2,), {"pairs": ([0, 9], [0, 0])}, "below 4"),
        ((2, 4), (2,), {"pairs": ([0, 0], [0, 10**12])}, "limit"),
        ((2, 4), (2,), {"pairs": ([0, 0], [1, 1])}, "sum to 2"),
    ],
)
def test_bad_shapes_are_refused(moves, rewards, options, complaint):
    with pytest.raises(InputError, match=complaint):
        optimal(np.full(moves, 0.25), np.zeros(rewards), **options)


def test_users_npz_files(tmp_path):
    moves, rewards, _ = random_dense(0, states=3, actions=3)
    np.savez(tmp_path / "m.npz", Q=moves, R=rewards, beta=0.9)
    found = cpi_jax.read_model(tmp_path / "m.npz", layout="SAS")
    np.testing.assert_allclose(exact.optimum(found).values, optimal(moves, rewards, layout="SAS"))
    np.savez(
        tmp_path / "m.npz", state=["a"], action=[7], next_state=["a"], probability=[1], cost=[2]
    )
    found = cpi_jax.read_model(tmp_path / "m.npz", discount=0.5)
    assert cpi_jax.evaluate(found, "uniform").start_return == 4
    np.savez(tmp_path / "m.npz", P=np.array([{}], object), R=rewards)
    with pytest.raises(InputError, match="pickle"):
        cpi_jax.read_model(tmp_path / "m.npz", discount=0.5)

"""A table as float64 sparse matrices on the host, and the linear solves on them."""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import scipy.sparse

from cpi_jax._src.world.table import TabularMDP

DENSE_SIZE, DIRECT_SIZE = 128, 500
EPSILON = np.finfo(np.float64).eps

Sparse: TypeAlias = scipy.sparse.csr_array


@dataclasses.dataclass(frozen=True)
class Matrices:
    """One table, or several as the blocks of one.

    Attributes:
        moves: row s·A + a holds γ·P(s′|s,a) for the outcomes that do not end the episode.
        rewards: `[states, actions]`, −∞ for an action that is not allowed.
        ending: `[states, actions]`, whether the episode can end.
        first, discount, ends: for each block, its first state, γ, and whether episodes can end.
    """

    moves: Sparse
    rewards: np.ndarray
    ending: np.ndarray
    first: np.ndarray
    discount: np.ndarray
    ends: np.ndarray

    @staticmethod
    def of(table: TabularMDP) -> "Matrices":
        if table not in _KNOWN:
            _KNOWN[table] = _matrices(table)
        return _KNOWN[table]

    @staticmethod
    def joined(parts: Sequence["Matrices"]) -> "Matrices":
        """The models must have one block each, and one number of actions."""
        if len(parts) == 1:
            return parts[0]
        first = np.cumsum([0, *(len(part.rewards) for part in parts)], dtype=np.int32)
        starts = np.cumsum([0, *(part.moves.nnz for part in parts)], dtype=np.int32)
        data = np.concatenate([part.moves.data for part in parts])
        columns = np.concatenate([p.moves.indices + n for p, n in zip(parts, first, strict=False)])
        rows = [part.moves.indptr[:-1] + n for part, n in zip(parts, starts, strict=False)]
        rewards, ending, discount, ends = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("rewards", "ending", "discount", "ends")
        )
        rows_and_end = np.concatenate([*rows, starts[-1:]])
        moves = Sparse((data, columns, rows_and_end), shape=(rewards.size, len(rewards)))
        return Matrices(moves, rewards, ending, first[:-1], discount, ends)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.first, append=len(self.rewards))

    def action_values(self, values: np.ndarray) -> np.ndarray:
        """r + γPV, and −∞ for an action that is not allowed."""
        q = (self.moves @ values).reshape(self.rewards.shape)
        q += self.rewards
        return q

    def under(self, policy: np.ndarray) -> tuple[Sparse, np.ndarray]:
        """The discounted transition matrix and the rewards of a policy's Markov chain."""
        taken = np.flatnonzero(policy)
        starts = np.append(0, np.cumsum(np.count_nonzero(policy, axis=1)))
        mixing = Sparse((policy.ravel()[taken], taken, starts), shape=(len(policy), policy.size))
        return mixing @ self.moves, mixing @ self.rewards.ravel()

    def following(self, actions: np.ndarray) -> tuple[Sparse, np.ndarray]:
        """`under`, for one action in each state."""
        pairs = np.arange(0, self.rewards.size, self.rewards.shape[1]) + actions
        return self.moves[pairs], self.rewards.ravel()[pairs]

    def extrapolated(self, values: np.ndarray, change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where sweeps lead, if the last one made `change`; and each block's largest error.

        All later changes lie between γᵏ times the least and the greatest of this one (MacQueen).
        """
        low, high = (end.reduceat(change, self.first) for end in (np.minimum, np.maximum))
        if self.ends.any():
            low, high = np.where(self.ends, [np.minimum(low, 0), np.maximum(high, 0)], [low, high])
        half = self.discount / (1 - self.discount) / 2
        return values + np.repeat(half * (low + high), self.sizes), half * (high - low)

    def solve(self, moves: Sparse, rewards: np.ndarray, guess: np.ndarray) -> np.ndarray:
        """The values of a discounted chain of this model, to rounding."""
        if len(rewards) > DIRECT_SIZE:
            if abs(rewards + moves @ guess - guess).max() <= 32 * EPSILON * abs(guess).max():
                return guess
            guess = self.sweep(moves, rewards, guess, np.zeros(1))
        return solve_chain(moves, rewards, guess)

    def sweep(
        self, moves: Sparse, rewards: np.ndarray, guess: np.ndarray, accuracy: np.ndarray
    ) -> np.ndarray:
        """The values of a chain of this model, to `accuracy` in each block if that comes quickly.

        A chain that mixes fast needs only a few sweeps, since what is left is nearly constant.
        """
        values, before = guess, np.full(len(self.first), np.inf)
        while True:
            for _ in range(4):
                previous, values = values, moves @ values
                values += rewards
            better, error = self.extrapolated(values, values - previous)
            if not ((error > accuracy) & (error < 0.8 * before)).any():
                return better
            before = error


_KNOWN: "weakref.WeakKeyDictionary[TabularMDP, Matrices]" = weakref.WeakKeyDictionary()


def _matrices(table: TabularMDP) -> Matrices:
    real, mask = np.flatnonzero(table.probability), np.asarray(table.mask)
    columns = table.pair, table.destination, table.probability, table.reward
    pair, destination, probability, reward = (np.asarray(column)[real] for column in columns)
    paid, discount = probability.astype(np.float64) * reward, float(table.discount)
    rewards = np.bincount(pair, paid, mask.size)
    if paid.min() < 0 < paid.max():  # A fair bet must come to exactly nothing.
        rewards[abs(rewards) <= 2 * EPSILON * np.bincount(pair, abs(paid), mask.size)] = 0
    ending, onward = np.zeros(mask.shape, bool), destination >= 0
    ending.ravel()[pair[~onward]] = True
    rows = np.append(0, np.cumsum(np.bincount(pair[onward], minlength=mask.size))).astype(np.int32)
    entries = discount * probability[onward].astype(np.float64), destination[onward], rows
    return Matrices(
        moves=Sparse(entries, shape=(mask.size, len(mask))),
        rewards=np.where(mask, rewards.reshape(mask.shape), -np.inf),
        ending=ending,
        first=np.zeros(1, int),
        discount=np.array([discount]),
        ends=np.array([ending.any()]),
    )


def solve_chain(moves: Sparse, rewards: np.ndarray, guess: np.ndarray | None = None) -> np.ndarray:
    """The V with V = rewards + moves·V.

    Chains that mix fast fill in when factorised but suit a Krylov method; the others are the
    reverse. So a large chain gets a short try at the second before the first.
    """
    if len(rewards) <= DENSE_SIZE:
        return np.linalg.solve(np.eye(len(rewards)) - moves.toarray(), rewards)
    from scipy.sparse.linalg import bicgstab, splu  # Slow to import, and small tables need neither.

    system = scipy.sparse.eye_array(len(rewards), format="csr") - moves
    if len(rewards) > DIRECT_SIZE:
        values = np.zeros(len(rewards)) if guess is None else guess
        for _ in range(4):
            residual = rewards - system @ values
            size = abs(residual).max()
            if size <= 32 * EPSILON * abs(values).max():
                return values
            with np.errstate(all="ignore"):
                change, _ = bicgstab(system, residual / size, rtol=1e-9, maxiter=150)
            if not abs(residual - system @ (size * change)).max() < 0.01 * size:
                break
            values = values + size * change
        if abs(rewards - system @ values).max() <= 4096 * EPSILON * abs(values).max():
            return values  # Long rows round more. Factorising would gain little, at a great cost.
    return splu(system.tocsc()).solve(rewards)

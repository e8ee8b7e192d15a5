"""Paths through a table's states, along edges given as arrays of sources and destinations."""

import numpy as np


def reaching(targets: np.ndarray, source: np.ndarray, destination: np.ndarray) -> np.ndarray:
    """Which states have a path to a target."""
    return np.isfinite(distances_to(targets, source, destination))


def recurrent_classes(exits: np.ndarray, source: np.ndarray, destination: np.ndarray) -> np.ndarray:
    """For each recurrent state, a number that it shares with those that it reaches; else −1.

    A state is recurrent if every path from it can come back, and none reaches an exit.
    """
    import scipy.sparse.csgraph

    graph = scipy.sparse.csr_array((np.ones(len(source)), (source, destination)), (len(exits),) * 2)
    _, part = scipy.sparse.csgraph.connected_components(graph, connection="strong")
    leaky = np.append(part[exits], part[source[part[source] != part[destination]]])
    return np.where(np.isin(part, leaky), -1, part)


def distances_to(targets: np.ndarray, source: np.ndarray, destination: np.ndarray) -> np.ndarray:
    """The fewest steps from each state to a target, or ∞."""
    useful = ~targets[source]
    if not (useful.any() and targets.any()):
        return np.where(targets, 0, np.inf)
    import scipy.sparse.csgraph  # Slow to import, and many tables never get here.

    edges = destination[useful].astype(np.int32), source[useful].astype(np.int32)
    graph = scipy.sparse.csr_array((np.ones(len(edges[0])), edges), (len(targets),) * 2)
    seeds = np.flatnonzero(targets)
    return scipy.sparse.csgraph.dijkstra(graph, indices=seeds, unweighted=True, min_only=True)

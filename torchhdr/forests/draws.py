"""Random numbers for compiled trees: each has its own stream, whatever thread runs it."""

import numpy as np

from torchhdr.core.compiled import kernel


def make_streams(seed: int, n_trees: int) -> np.ndarray:
    """Give each tree's state, as a row of one integer."""
    return np.random.default_rng(seed).integers(2**63, size=(n_trees, 1))


@kernel
def stream_for(seed: int, first: int, second: int) -> np.int64:
    """Give the state of a stream that belongs to this pair of numbers, whenever it is drawn."""
    bits = np.uint64(seed) + np.uint64(first) * np.uint64(0xD1B54A32D192ED03)
    return np.int64(bits + np.uint64(second) * np.uint64(0xAEF17502108EF2D9))


@kernel
def uniform(stream: np.ndarray) -> float:
    """Draw from the open interval (0, 1), by SplitMix64."""
    bits = np.uint64(stream[0]) + np.uint64(0x9E3779B97F4A7C15)
    stream[0] = np.int64(bits)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return (float(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@kernel
def choose(stream: np.ndarray, shares: np.ndarray, total: float) -> int:
    """Draw an index in proportion to its share; never one whose share is 0."""
    remaining, chosen = uniform(stream) * total, 0
    for index in range(len(shares)):
        if shares[index] > 0:
            chosen = index
            remaining -= shares[index]
            if remaining < 0:
                break
    return chosen

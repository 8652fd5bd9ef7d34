"""Hashes 64-bit keys. Stored tables depend on it, so its results must never change."""

import numpy as np

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mix(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: a bijection in which each bit moves all the others."""
    keys = keys.view(np.uint64)
    mixed = keys ^ (keys >> 30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> 27
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> 31
    return mixed

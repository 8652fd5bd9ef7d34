"""Which items each user has, in bounded memory."""

import numpy as np

from shardrec.trainer.data.hashing import GOLDEN, mix

MAX_PAIRS = 1_000_000_000
_PAIRS_PER_WORD = 2
_MOST_WORDS = 1 << 26
_PROBES = 4


class PairFilter:
    """A Bloom filter with each pair's bits in one word. It never misses a pair that was added.

    It also claims a few that were not: about 1 in 1,000 up to 134M pairs, and 1 in 7 at `MAX_PAIRS`, in 512 MiB.
    """

    def __init__(self, pairs: int) -> None:
        self.words = np.zeros(min(_MOST_WORDS, max(1024, pairs // _PAIRS_PER_WORD)), np.uint64)

    def add(self, users: np.ndarray, items: np.ndarray) -> None:
        np.bitwise_or.at(self.words, *self._places(users, items))

    def holds(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        words, bits = self._places(users, items)
        return self.words[words] & bits == bits

    def merge(self, other: "PairFilter") -> "PairFilter":
        self.words |= other.words
        return self

    def _places(self, users: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        hashed = pair_keys(users, items)
        bits = np.zeros(len(hashed), np.uint64)
        for probe in range(_PROBES):
            bits |= np.uint64(1) << (hashed >> np.uint64(6 * probe) & np.uint64(63))
        return ((hashed >> np.uint64(32)) * np.uint64(len(self.words)) >> np.uint64(32)).view(np.int64), bits


def pair_keys(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    return mix(mix(users.view(np.uint64) + GOLDEN) + items.view(np.uint64))

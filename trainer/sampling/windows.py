"""Lays walks and sessions out as blocks, in which a matrix of weights says which centres and contexts are pairs."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardrec.models.retrieval.catalog import SkipGramOptions
from shardrec.trainer.data.rows import Ragged
from shardrec.trainer.sampling.lists import owners_of
from shardrec.trainer.sampling.weighted import WeightedSampler

BLOCK = 32
"""Centres in a block of sessions."""
POWER = 0.75


@dataclass(frozen=True)
class Blocks:
    centres: np.ndarray
    """[blocks, centres]: table rows, with 0 where there is none."""
    contexts: np.ndarray
    """[blocks, contexts]."""
    pairs: np.ndarray
    """[blocks or 1, centres, contexts]: each pair's weight, below zero for a negative."""

    def with_negatives(self, noise: WeightedSampler, options: SkipGramOptions, random: np.random.Generator) -> "Blocks":
        """A block's centres share a few negatives, weighted so that the expected loss is word2vec's."""
        count = options.shared_negatives
        each = self.pairs.sum(axis=2, keepdims=True) * np.float32(-options.negatives / count)
        contexts = np.concatenate([self.contexts, noise.sample((len(self.contexts), count), random)], axis=1)
        return Blocks(self.centres, contexts, np.concatenate([self.pairs, each.repeat(count, axis=2)], axis=2))


def nearness(centres: int, window: int, margin: int = 0) -> np.ndarray:
    """[centres, centres + 2 margin]: the chance that word2vec's window, of a random size, reaches each context."""
    distance = np.abs(np.arange(centres)[:, None] - np.arange(-margin, centres + margin))
    return np.where(distance > 0, np.maximum(window + 1 - distance, 0) / window, 0).astype(np.float32)


def walk_blocks(walks: np.ndarray, window: int) -> Blocks:
    """A block for each walk."""
    pairs = nearness(walks.shape[1], window)[None]
    if not walks[:, -1].all():
        pairs = pairs * ((walks[:, :, None] > 0) & (walks[:, None, :] > 0))
    return Blocks(walks, walks, pairs)


def blocked(values: np.ndarray, margin: int = 0) -> np.ndarray:
    """[blocks, BLOCK + 2 margin], filled up with zeros. There is at least one block."""
    blocks = max(1, -(-len(values) // BLOCK))
    padded = np.pad(values, (margin, blocks * BLOCK - len(values) + margin))
    return sliding_window_view(padded, BLOCK + 2 * margin)[::BLOCK]


def session_blocks(sessions: Ragged, window: int) -> Blocks:
    """The sessions end to end, cut into blocks whose contexts reach over their edges, so that no pair is lost."""
    number = owners_of(sessions).astype(np.int32) + 1
    own = blocked(number)[:, :, None]
    pairs = nearness(BLOCK, window, window) * ((own == blocked(number, window)[:, None, :]) & (own > 0))
    return Blocks(blocked(sessions.values), blocked(sessions.values, window), pairs)

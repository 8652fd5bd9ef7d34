"""Skip-gram: item2vec over sessions, DeepWalk over random walks, and EGES, whose nodes bring side features."""

import numpy as np
import torch

from shardrec.models.inputs import RESERVED_ROWS
from shardrec.models.retrieval.catalog import SkipGramOptions, WalkOptions
from shardrec.models.retrieval.objectives import PAIRS
from shardrec.models.retrieval.sides import WARM
from shardrec.models.retrieval.skip_gram import context_of
from shardrec.trainer.config.schema import Config
from shardrec.trainer.data.datasets import Datasets
from shardrec.trainer.data.reader import ParquetSource
from shardrec.trainer.data.rows import Ragged, Rows
from shardrec.trainer.data.scans import own_rows
from shardrec.trainer.data.stream import Examples, Sampler
from shardrec.trainer.run.fitted import Fitted
from shardrec.trainer.sampling.graph import WALKS, Walks
from shardrec.trainer.sampling.lists import as_lists, spread
from shardrec.trainer.sampling.sessions import split
from shardrec.trainer.sampling.weighted import WeightedSampler
from shardrec.trainer.sampling.windows import POWER, Blocks, session_blocks, walk_blocks
from shardrec.trainer.tasks.item_embeddings.edges import fit_graph, graph_of, session_readers, sessions_of
from shardrec.trainer.tasks.item_embeddings.fitting import fit_items
from shardrec.trainer.tasks.item_embeddings.task import item_task
from shardrec.trainer.tasks.retrieval import COUNTS, item_space, refuse
from shardrec.trainer.tasks.sides import side_columns, sides_of


def chances(fitted: Fitted) -> np.ndarray:
    """Each item's weight as a negative."""
    return fitted.arrays[COUNTS].astype(np.float64) ** POWER


def block_rows(item: str, blocks: Blocks) -> Rows:
    count = len(blocks.centres)
    ids = {item: spread(blocks.centres, count), context_of(item): spread(blocks.contexts, count)}
    return Rows(ids | {PAIRS: blocks.pairs}, count)


def bag_rows(item: str, bags: Ragged) -> Rows:
    """Examples whose vectors are the means of the items in their bags."""
    return Rows({item: bags, context_of(item): np.zeros(len(bags), np.int32)}, len(bags))


def item_inputs(fitted: Fitted[SkipGramOptions], items: np.ndarray) -> Rows:
    """An item that training never reached has no vector."""
    warm = fitted.arrays[COUNTS][items] > 0
    return bag_rows(fitted.options.item, Ragged.of(items[warm], warm))


def fit_sessions(config: Config, data: Datasets) -> Fitted:
    refuse(config, "data.items")
    return fit_items(config, data, session_readers, count_items)


def item2vec_examples(fitted: Fitted[SkipGramOptions]) -> Examples:
    options, noise = fitted.options, WeightedSampler.of(chances(fitted))

    def lay_out(rows: Rows, random: np.random.Generator) -> Rows:
        blocks = session_blocks(split(rows)[0], options.window)
        return block_rows(options.item, blocks.with_negatives(noise, options, random))

    return session_examples(fitted, Sampler(lay_out, growth=None))


def session_examples(fitted: Fitted, sampler: Sampler, booked: str | None = None) -> Examples:
    return Examples(_session_rows(fitted, booked), sampler, tokens=int(fitted.arrays[COUNTS].sum(dtype=np.float64)))


def count_items(fitted: Fitted, booked: str | None = None) -> np.ndarray:
    counts = np.zeros(item_space(fitted).rows, np.int64)
    for rows in own_rows(_session_rows(fitted, booked), fitted.ranks):
        np.add.at(counts, split(rows)[0].values, 1)
    counts[:RESERVED_ROWS] = 0
    return fitted.ranks.sum(torch.from_numpy(counts)).numpy()


def _session_rows(fitted: Fitted, booked: str | None) -> ParquetSource:
    sessions = sessions_of(fitted, booked)
    return ParquetSource(fitted.train, sessions.columns(), sessions.encode, torch.get_num_threads())


def fit_walks(config: Config, data: Datasets) -> Fitted:
    refuse(config, "data.items")
    return fit_graph(config, data)


def fit_with_sides(config: Config, data: Datasets) -> Fitted:
    config.require("data.items")
    return fit_graph(config, data)


def walk_examples(fitted: Fitted[WalkOptions]) -> Examples:
    options, noise, sides = fitted.options, WeightedSampler.of(chances(fitted)), sides_of(fitted)

    def lay_out(rows: Rows, random: np.random.Generator) -> Rows:
        blocks = walk_blocks(rows[WALKS], options.window).with_negatives(noise, options, random)
        return block_rows(options.item, blocks).plus(side_columns(sides, blocks.centres, len(blocks.centres)))

    return Examples(Walks(graph_of(fitted), options.walks, options.length), Sampler(lay_out))


def inputs_with_sides(fitted: Fitted[WalkOptions], items: np.ndarray) -> Rows:
    sides = side_columns(sides_of(fitted), items, len(items))
    return bag_rows(fitted.options.item, as_lists(items)).plus(sides | {WARM: fitted.arrays[COUNTS][items] > 0})


ITEM2VEC = item_task(fit_sessions, item2vec_examples, item_inputs)
DEEPWALK = item_task(fit_walks, walk_examples, item_inputs)
EGES = item_task(fit_with_sides, walk_examples, inputs_with_sides)

"""Skip-gram over sessions, which are streamed like any other rows."""

import numpy as np
import torch

from shardrec.models.inputs import RESERVED_ROWS
from shardrec.models.retrieval.catalog import SkipGramOptions
from shardrec.trainer.config.schema import Config
from shardrec.trainer.data.datasets import Datasets
from shardrec.trainer.data.reader import ParquetSource
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.data.scans import own_rows
from shardrec.trainer.data.stream import Examples, Sampler
from shardrec.trainer.run.fitted import Fitted
from shardrec.trainer.sampling.sessions import split
from shardrec.trainer.sampling.weighted import WeightedSampler
from shardrec.trainer.sampling.windows import session_blocks
from shardrec.trainer.tasks.item_embeddings.edges import session_readers, sessions_of
from shardrec.trainer.tasks.item_embeddings.fitting import fit_items
from shardrec.trainer.tasks.item_embeddings.skip_gram import block_rows, chances, item_inputs
from shardrec.trainer.tasks.item_embeddings.task import item_task
from shardrec.trainer.tasks.retrieval import COUNTS, item_space, refuse


def fit(config: Config, data: Datasets) -> Fitted:
    refuse(config, "data.items")
    return fit_items(config, data, session_readers, count_items)


def examples(fitted: Fitted[SkipGramOptions]) -> Examples:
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


TASK = item_task(fit, examples, item_inputs)

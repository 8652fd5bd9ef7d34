"""Skip-gram over sessions, which are streamed like any other rows."""

import numpy as np
import torch

from shardrec.models.inputs import RESERVED_ROWS
from shardrec.models.retrieval.catalog import SessionSize
from shardrec.trainer.data.batches import Sampler
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.reader import ParquetSource, Source
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.data.scans import own_span
from shardrec.trainer.sampling.sessions import Sessions, split
from shardrec.trainer.sampling.weighted import WeightedSampler
from shardrec.trainer.sampling.windows import session_blocks
from shardrec.trainer.tasks.retrieval import COUNTS
from shardrec.trainer.tasks.skip_gram import SkipGramOptionsT, SkipGramTask


class Item2VecTask(SkipGramTask[SkipGramOptionsT]):
    def training_sessions(self) -> Sessions:
        return self.sessions()

    def count(self, data: Dataset) -> np.ndarray:
        counts = np.zeros(self.space.rows, np.int64)
        for rows in self.source().read([own_span(data.rows, self.ranks)]):
            np.add.at(counts, split(rows)[0].values, 1)
        counts[:RESERVED_ROWS] = 0
        return self.ranks.sum(torch.from_numpy(counts)).numpy()

    def size(self) -> SessionSize:
        return SessionSize(**vars(super().size()), tokens=int(self.arrays[COUNTS].sum(dtype=np.float64)))

    def source(self) -> Source:
        sessions, data = self.training_sessions(), self.dataset(self.config.data.train)
        return ParquetSource(data, sessions.columns(), sessions.encode, torch.get_num_threads())

    def sampler(self) -> Sampler:
        noise = WeightedSampler.of(self.chances())

        def lay_out(rows: Rows, random: np.random.Generator) -> Rows:
            blocks = session_blocks(split(rows)[0], self.options.window)
            return self.block_rows(blocks.with_negatives(noise, self.options, random))

        return Sampler(lay_out, growth=None)


TASK = Item2VecTask

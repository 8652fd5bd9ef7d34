"""Skip-gram over random walks. In EGES, their nodes bring their side features."""

import numpy as np

from shardrec.models.retrieval.catalog import WalkOptions
from shardrec.models.retrieval.sides import WARM
from shardrec.trainer.config.schema import Config
from shardrec.trainer.data.datasets import Datasets
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.data.stream import Examples, Sampler
from shardrec.trainer.run.fitted import Fitted
from shardrec.trainer.sampling.graph import WALKS, Walks
from shardrec.trainer.sampling.lists import as_lists
from shardrec.trainer.sampling.weighted import WeightedSampler
from shardrec.trainer.sampling.windows import walk_blocks
from shardrec.trainer.tasks.item_embeddings.edges import fit_graph, graph_of
from shardrec.trainer.tasks.item_embeddings.skip_gram import bag_rows, block_rows, chances, item_inputs
from shardrec.trainer.tasks.item_embeddings.task import item_task
from shardrec.trainer.tasks.retrieval import COUNTS, refuse
from shardrec.trainer.tasks.sides import side_columns, sides_of


def fit(config: Config, data: Datasets) -> Fitted:
    refuse(config, "data.items")
    return fit_graph(config, data)


def fit_with_sides(config: Config, data: Datasets) -> Fitted:
    config.require("data.items")
    return fit_graph(config, data)


def examples(fitted: Fitted[WalkOptions]) -> Examples:
    options, noise, sides = fitted.options, WeightedSampler.of(chances(fitted)), sides_of(fitted)

    def lay_out(rows: Rows, random: np.random.Generator) -> Rows:
        blocks = walk_blocks(rows[WALKS], options.window).with_negatives(noise, options, random)
        return block_rows(options.item, blocks).plus(side_columns(sides, blocks.centres, len(blocks.centres)))

    return Examples(Walks(graph_of(fitted), options.walks, options.length), Sampler(lay_out))


def inputs_with_sides(fitted: Fitted[WalkOptions], items: np.ndarray) -> Rows:
    sides = side_columns(sides_of(fitted), items, len(items))
    return bag_rows(fitted.options.item, as_lists(items)).plus(sides | {WARM: fitted.arrays[COUNTS][items] > 0})


TASK = item_task(fit, examples, item_inputs)
EGES = item_task(fit_with_sides, examples, inputs_with_sides)

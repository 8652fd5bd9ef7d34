"""Sessions that may end in a booking, of items that each belong to a market."""

import math
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from shardrec.models.errors import UserError, nearest
from shardrec.models.inputs import MISSING_ROW, RESERVED_ROWS, Lookup
from shardrec.models.retrieval.airbnb import own_context_of
from shardrec.models.retrieval.catalog import AirbnbOptions
from shardrec.trainer.config.features import Feature
from shardrec.trainer.config.schema import Config
from shardrec.trainer.data.datasets import Datasets
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.rows import Ragged, Rows
from shardrec.trainer.data.stream import Examples, Sampler
from shardrec.trainer.run.fitted import Fitted, once
from shardrec.trainer.sampling.lists import spread
from shardrec.trainer.sampling.sessions import split
from shardrec.trainer.sampling.weighted import WeightedSampler
from shardrec.trainer.sampling.windows import blocked, session_blocks
from shardrec.trainer.tasks.item_embeddings.edges import session_readers
from shardrec.trainer.tasks.item_embeddings.fitting import fit_items
from shardrec.trainer.tasks.item_embeddings.skip_gram import (
    bag_rows,
    block_rows,
    chances,
    count_items,
    session_examples,
)
from shardrec.trainer.tasks.item_embeddings.task import item_task
from shardrec.trainer.tasks.retrieval import COUNTS
from shardrec.trainer.tasks.sides import sides_of, similar_items


def fit(config: Config, data: Datasets) -> Fitted:
    config.require("data.items")
    options = cast(AirbnbOptions, config.model)

    def readers(config: Config, train: Dataset) -> list[Feature]:
        return [*session_readers(config, train), Feature(type="id", column=options.booked)]

    fitted = fit_items(config, data, readers, partial(count_items, booked=options.booked))
    specs, market = fitted.features.specs, options.market
    if market not in specs or market == options.item:
        raise UserError(f'model.market: data.items has no feature "{market}".{nearest(market, specs)}')
    if specs[market].type != "id":
        raise UserError(f'model.market: "{market}" must be an id. Say so with features.{market}=id')
    for name, spec in specs.items():
        if fitted.features.is_list(name) or not (spec.reads_ids or spec.bucketed):
            raise UserError(
                f'features: airbnb compares items by single ids and bucketed numbers, and "{name}" is neither. '
                "Leave it out, with data.ignore if it was inferred."
            )
    return fitted


def examples(fitted: Fitted[AirbnbOptions]) -> Examples:
    options, markets = fitted.options, sides_of(fitted)[fitted.options.market]
    draws = math.ceil(options.market_negatives)
    noise, local = WeightedSampler.of(chances(fitted)), WeightedSampler.of(chances(fitted), markets)

    def lay_out(rows: Rows, random: np.random.Generator) -> Rows:
        sessions, booked = split(rows)
        chosen = np.repeat(np.arange(len(booked)), np.where(booked == MISSING_ROW, 1, options.oversample))
        sessions = sessions.take(chosen)
        blocks = session_blocks(sessions, options.window)
        centres, booked = blocks.centres, blocked(np.repeat(booked[chosen], sessions.lengths))

        market = np.repeat(markets[centres][..., None], draws, axis=2)
        own = np.concatenate([booked[..., None], local.draw(market, random)], axis=2)
        weights = np.empty(own.shape, np.float32)
        weights[..., 0] = options.booked_context * (booked != MISSING_ROW)
        each = blocks.pairs.sum(axis=2, keepdims=True) * (options.market_negatives / max(draws, 1))
        weights[..., 1:] = -each * (market >= RESERVED_ROWS)

        blocks = blocks.with_negatives(noise, options, random)
        laid = block_rows(options.item, replace(blocks, pairs=np.concatenate([blocks.pairs, weights], axis=2)))
        return laid.plus({own_context_of(options.item): spread(own, len(laid))})

    return session_examples(fitted, Sampler(lay_out, growth=None), options.booked)


def item_inputs(fitted: Fitted[AirbnbOptions], items: np.ndarray) -> Rows:
    item = fitted.options.item
    return bag_rows(item, _similar(fitted).take(items)).plus({own_context_of(item): np.zeros(len(items), np.int32)})


def item_length(fitted: Fitted[AirbnbOptions], lookup: Lookup) -> int:
    return fitted.options.similar if lookup.feature == fitted.options.item else 1


@once
def _similar(fitted: Fitted[AirbnbOptions]) -> Ragged:
    """The market counts most, and then the other features in the order of the config."""
    names = dict.fromkeys([fitted.options.market, *fitted.features.specs])
    keys = [sides_of(fitted)[name] for name in names if name != fitted.options.item]
    return similar_items(keys, fitted.arrays[COUNTS], fitted.options.similar)


TASK = item_task(fit, examples, item_inputs, item_length)

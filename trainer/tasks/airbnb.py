"""Sessions that may end in a booking, of items that each belong to a market."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from shardrec.models.errors import UserError, nearest
from shardrec.models.inputs import MISSING_ROW, RESERVED_ROWS, Lookup, Schema
from shardrec.models.retrieval.airbnb import own_context_of
from shardrec.models.retrieval.catalog import AirbnbOptions
from shardrec.trainer.config.features import Feature
from shardrec.trainer.data.batches import Sampler
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.rows import Ragged, Rows
from shardrec.trainer.features.items import similar_items
from shardrec.trainer.sampling.lists import spread
from shardrec.trainer.sampling.sessions import Sessions, split
from shardrec.trainer.sampling.weighted import WeightedSampler
from shardrec.trainer.sampling.windows import blocked, session_blocks
from shardrec.trainer.tasks.item2vec import Item2VecTask
from shardrec.trainer.tasks.retrieval import COUNTS


class AirbnbTask(Item2VecTask[AirbnbOptions]):
    reads_items = True

    def fit(self) -> None:
        self.config.require("data.items")
        super().fit()
        specs, market = self.features.specs, self.options.market
        if market not in specs or market == self.options.item:
            raise UserError(f'model.market: data.items has no feature "{market}".{nearest(market, specs)}')
        if specs[market].type != "id":
            raise UserError(f'model.market: "{market}" must be an id. Say so with features.{market}=id')
        for name, spec in specs.items():
            if self.features.is_list(name) or not (spec.reads_ids or spec.bucketed):
                raise UserError(
                    f'features: airbnb compares items by single ids and bucketed numbers, and "{name}" is neither. '
                    "Leave it out, with data.ignore if it was inferred."
                )

    def schema(self) -> Schema:
        schema = super().schema()
        return replace(schema, ids=tuple(f for f in schema.ids if f.name == self.options.item), dense=())

    def training_features(self, data: Dataset) -> list[Feature]:
        return [*super().training_features(data), Feature(type="id", column=self.options.booked)]

    def training_sessions(self) -> Sessions:
        return self.sessions(self.options.booked)

    def sampler(self) -> Sampler:
        options, markets, chances = self.options, self.sides[self.options.market], self.chances()
        draws = math.ceil(options.market_negatives)
        noise, local = WeightedSampler.of(chances), WeightedSampler.of(chances, markets)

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
            laid = self.block_rows(replace(blocks, pairs=np.concatenate([blocks.pairs, weights], axis=2)))
            return laid.plus({own_context_of(options.item): spread(own, len(laid))})

        return Sampler(lay_out, growth=None)

    def bags(self, items: np.ndarray) -> Ragged:
        return self._similar.take(items)

    def inference_length(self, lookup: Lookup) -> int:
        return self.options.similar if lookup.feature == self.options.item else 1

    def item_inputs(self, items: np.ndarray) -> Rows:
        return super().item_inputs(items).plus({own_context_of(self.options.item): np.zeros(len(items), np.int32)})

    @cached_property
    def _similar(self) -> Ragged:
        """The market counts most, and then the other features in the order of the config."""
        names = dict.fromkeys([self.options.market, *self.features.specs])
        keys = [self.sides[name] for name in names if name != self.options.item]
        return similar_items(keys, self.arrays[COUNTS], self.options.similar)


TASK = AirbnbTask

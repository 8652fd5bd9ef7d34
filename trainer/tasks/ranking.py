"""One score for each labelled row."""

import logging
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch

from shardrec.models.errors import UserError, nearest
from shardrec.models.inputs import LABEL, WEIGHT
from shardrec.models.objectives import Binary, Objective, SquaredError
from shardrec.models.ranking.collaborative_catalog import PairOptions
from shardrec.sharding.engine import Engine
from shardrec.trainer.config.schema import TOP_K
from shardrec.trainer.data.batches import Sampler
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.reader import ParquetSource, Source
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.data.scans import own_rows
from shardrec.trainer.data.weights import Weights, measure_weights
from shardrec.trainer.features.fit import Target, fit_features
from shardrec.trainer.features.keys import hashed_ids
from shardrec.trainer.metrics.grouped import GroupedMetrics
from shardrec.trainer.metrics.pointwise import BinaryMetrics, Metrics, RegressionMetrics, entropy
from shardrec.trainer.run import warm_start
from shardrec.trainer.run.earlier_run import EarlierRun
from shardrec.trainer.run.progress import Diverged
from shardrec.trainer.sampling.negatives import ITEM, USER, Negatives, down_sampler, identities
from shardrec.trainer.sampling.reservoir import sample_size
from shardrec.trainer.tasks.intercept import WeightedSample
from shardrec.trainer.tasks.item_features import Dependence, dependences
from shardrec.trainer.tasks.label_leaks import label_leaks
from shardrec.trainer.tasks.ranking_features import pruned, ranking_features
from shardrec.trainer.tasks.task import Task

GROUP = "@group"
EVALUATION_NEGATIVES = 99
_INTERCEPT_ROWS = 50_000
_UNEVEN = 0.5
"""Weights that leave less than this effective share of the rows are worth a pass to fit the intercept."""
_NOT_FINITE = "the model's scores are no longer finite. Lower train.lr or tables.lr."
_USEFUL = 0.999
"""A loss above this share of a constant's is no better than it."""

log = logging.getLogger(__name__)


class RankingTask(Task):
    @property
    def target(self) -> Target:
        return Target(self.config.data.label, self.config.data.weight, self.config.train.objective == "binary")

    @property
    def monitor(self) -> str:  # type: ignore[override]
        return "auc" if self.target.binary else "rmse"

    def fit(self) -> None:
        config = self.config
        if config.data.group and not self.target.binary:
            raise UserError("data.group has no effect under squared error.")
        if config.data.top_k != TOP_K and not (config.data.group or config.negatives.draw):
            raise UserError("data.top_k needs data.group.")
        data = self.dataset(config.data.train)
        if config.negatives.draw and not self._only_positives(config.data.train):
            raise UserError(
                f'negatives.draw is for data with only positives, and "{config.data.label}" is not always 1.'
            )
        target = None if config.negatives.draw else self.target
        data.require(target.columns() if target else ())
        if config.start_from:
            earlier = EarlierRun.open(config.start_from, self.ranks)
            warm_start.require_same_model(config, earlier)
            known, limit = earlier.features, config.data.max_vocabulary
            self.features = fit_features(known.specs, data, self.ranks, limit, target, known=known)
            warm_start.remember(self.features, known)
            return
        self.features = self.fit_features(self.ranks.from_leader(lambda: ranking_features(config, data)), data, target)
        valid = self.dataset(config.data.valid) if config.data.valid else None
        self.features = pruned(self.features, config, valid, self.ranks)
        statistics = self.features.statistics
        if target:
            self._name_label_leaks(data)
        if config.negatives.draw:
            self._require_clear_item_features()
            statistics["label_mean"] = 1 / (1 + config.negatives.draw)
        elif config.negatives.already_kept < 1:
            statistics["label_mean"] = _rate_after(statistics["label_mean"], 1 / config.negatives.already_kept)

    def objective(self) -> Objective:
        statistics = self.features.statistics
        if self.target.binary:
            return Binary(statistics["label_mean"], self.config.negatives.kept, self.shift)
        return SquaredError(statistics["label_mean"], statistics["label_deviation"], self.shift)

    def source(self) -> Source:
        return self._labelled(self.config.data.train, positives=bool(self.config.negatives.draw))

    def sampler(self) -> Sampler | None:
        settings = self.config.negatives
        if settings.draw:
            return self.negatives.sampler(settings.draw)
        return down_sampler(settings.keep) if settings.keep < 1 else None

    def row_weight(self) -> float | None:
        settings = self.config.negatives
        if not self.target.weight and settings.keep == 1:
            return None
        weights = self._stored_weights if settings.keep == 1 else self._weights(settings.keep)
        return (1 + (settings.draw or 0)) * weights.mean

    def fit_shift(self, engine: Engine) -> float:
        if not (sample := self._weighted_sample):
            return 0.0
        objective, kept = engine.network.objective, self.config.negatives.already_kept
        mine = [result.predictions.cpu() for _, result in self.infer(engine, sample) if result.predictions is not None]
        predictions = torch.cat([part for parts in self.ranks.gather(mine) for part in parts])
        if not predictions.isfinite().all():
            raise Diverged(_NOT_FINITE)
        return sample.shift(predictions - objective.shift - math.log(kept), objective.score)

    @cached_property
    def _weighted_sample(self) -> WeightedSample | None:
        if not self.target.weight or self.config.negatives.draw:
            return None
        if (weights := self._stored_weights).effective_share >= _UNEVEN:
            return None
        size = sample_size(self.dataset(self.config.data.train).values_per_row(self.features.columns()))
        return WeightedSample.of(self.source(), weights.mean, int(np.clip(size, 4000, _INTERCEPT_ROWS)), self.ranks)

    @cached_property
    def _stored_weights(self) -> Weights:
        return self._weights(keep=1.0)

    def _weights(self, keep: float) -> Weights:
        """What the rows are expected to weigh, if that share of the negatives is kept."""
        target = self.target
        names = [name for name in (target.label if keep < 1 else None, target.weight) if name]

        def weights_of(batch: pa.RecordBatch) -> np.ndarray:
            encoded = target.encode(batch, positives=keep == 1)
            return encoded.get(WEIGHT, 1) * (keep + (1 - keep) * encoded[LABEL])

        return measure_weights(self.dataset(self.config.data.train), names, weights_of, self.ranks)

    def counts(self) -> dict[str, np.ndarray]:
        draw = self.config.negatives.draw
        return self.negatives.recount(self.features.counts, draw) if draw else self.features.counts

    @cached_property
    def negatives(self) -> Negatives:
        """Made from the training data by each job. A run stores nothing about which user has which item."""
        features, item = self.features, self._pair_columns()[ITEM]
        if features.trees:
            raise UserError("negatives.draw cannot be used with trees.")
        plain = [name for name, spec in features.specs.items() if not spec.of]
        given = self.config.negatives.item_features
        for name in set(given or ()) - set(plain):
            raise UserError(f'negatives.item_features: there is no feature "{name}".{nearest(name, plain)}')
        others = self._given_item_features()
        if others is None:
            others = features.readings(name for name, found in self._dependences.items() if found.of_item)
        names = [name for name in plain if features.column(name) == item or name in others]
        if not names:
            raise UserError(f'negatives.item: no feature describes "{item}", so a negative would equal its positive.')
        log.info(f"A negative is a positive with another item's {', '.join(names)}.")
        varying = any(self._dependences[name].varies for name in names if features.column(name) != item)
        return Negatives(features, names, varying, self.source(), self.ranks, self.config.data.max_vocabulary)

    def check(self, data: Sequence[str]) -> None:
        next(self._labelled(data, self.config.data.group, self._only_positives(data)).read([(0, 1)]))

    def evaluate(self, engine: Engine, data: Sequence[str], most_steps: int | None = None) -> Metrics:
        """Data with only positives is ranked row by row, each against its own negatives."""
        drawn = self._only_positives(data)
        source = self._labelled(data, None if drawn else self.config.data.group, drawn)
        sampler = self.negatives.fixed_sampler(EVALUATION_NEGATIVES) if drawn else None
        growth = 1 + EVALUATION_NEGATIVES * drawn
        pointwise = BinaryMetrics() if self.target.binary else RegressionMetrics()
        ranked = drawn or self.config.data.group
        grouped = GroupedMetrics(source.rows * growth, self.ranks, self.config.data.top_k) if ranked else None
        count, diverged = 0, False
        for rows, result in self.infer(engine, source, sampler, most_steps):
            assert result.predictions is not None
            predictions = result.predictions.cpu().numpy()
            if not np.isfinite(predictions).all():
                diverged = True  # The ranks finish their steps, and then fail together.
                continue
            weights = rows.columns.get(WEIGHT, np.ones(len(rows), np.float32))
            if drawn:
                places = count + np.arange(len(rows)) % (len(rows) // growth)
                rows = rows.plus({GROUP: 1 + places * self.ranks.size + self.ranks.rank})
                # Scores are probabilities among as many negatives as training drew, so these count for as much.
                share = np.where(rows[LABEL], 1, (self.config.negatives.draw or 1) / EVALUATION_NEGATIVES)
                weights = (weights * share).astype(np.float32)
            pointwise.add(predictions, rows[LABEL], weights)
            if grouped:
                grouped.add(rows[GROUP], predictions, rows[LABEL], weights * (rows[GROUP] != 0))
            count += len(rows) // growth
        total, failures = self.ranks.sum(torch.tensor([count, diverged])).tolist()
        if failures:
            raise Diverged(_NOT_FINITE)
        return pointwise.result(self.ranks) | (grouped.result() if grouped else {}) | {"rows": total}

    def no_better_than_constant(self, metrics: Metrics, training_loss: float | None) -> bool:
        if self.config.negatives.draw and (auc := metrics.get("auc")) is not None:
            return auc <= 0.5  # Log loss would depend on how many negatives the evaluated data happens to list.
        if (ne := metrics.get("ne")) is not None:
            return ne > _USEFUL
        if (r2 := metrics.get("r2")) is not None:
            return 1 - r2 > _USEFUL
        mean = self.features.statistics["label_mean"]
        constant = entropy(_rate_after(mean, self.config.negatives.kept)) if self.target.binary else 0.5
        return training_loss is not None and training_loss > _USEFUL * constant

    def _name_label_leaks(self, data: Dataset) -> None:
        """Only the user knows when a value becomes known, so the column stays."""
        found = self.ranks.from_leader(lambda: label_leaks(self.features.columns(), self.target, data))
        for column, why in found.items():
            log.warning(
                f'Column "{column}" gives the label "{self.target.label}" away: {why}. If it is known only afterwards, '
                "the metrics are void: leave it out of `features`, or add it to data.ignore."
            )

    def _given_item_features(self) -> list[str] | None:
        given, options = self.config.negatives.item_features, self.config.model
        if given is not None:
            return self.features.readings(name for name in given if name in self.features.specs)
        return options.item if isinstance(options, PairOptions) else None

    @cached_property
    def _dependences(self) -> dict[str, Dependence]:
        """Of the features that a negative could take from its item, besides the item's id."""
        features, given, pair = self.features, self._given_item_features(), self._pair_columns()
        if given is None:
            given = [
                n for n, spec in features.specs.items() if spec.type != "history" and features.column(n) != pair[USER]
            ]
        names = [name for name in given if not features.specs[name].of and features.column(name) != pair[ITEM]]
        size = sample_size(self.dataset(self.config.data.train).values_per_row(features.columns()))
        return dependences(features, names, self.source(), size, self.ranks) if names else {}

    def _require_clear_item_features(self) -> None:
        if self._given_item_features() is not None:
            return
        if unclear := [f'"{name}"' for name, found in self._dependences.items() if found.unclear]:
            clear = [name for name, found in self._dependences.items() if found.of_item and not found.unclear]
            raise UserError(
                f"negatives.draw: the data does not show whether {', '.join(unclear)} should be drawn with the item or "
                "stay with the user, and the wrong choice would give the negatives away. Add those that describe the "
                f"item to negatives.item_features=[{','.join(clear)}], and leave out any that describes the pair."
            )

    def _only_positives(self, data: Sequence[str]) -> bool:
        """Under `negatives.draw`: whether the data has no label, or one that is always 1."""
        if not self.config.negatives.draw:
            return False
        dataset, label = self.dataset(data), self.config.data.label
        if label not in dataset.types:
            return True
        labels = ParquetSource(
            dataset, [label], lambda batch: Rows(Target(label, None, True).encode(batch), len(batch))
        )
        return all(self.ranks.gather(all((rows[LABEL] == 1).all() for rows in own_rows(labels, self.ranks))))

    def _pair_columns(self) -> dict[str, str]:
        config = self.config
        user, item = config.data.group, None
        if isinstance(config.model, PairOptions):
            user, item = (self.features.column(names[0]) for names in (config.model.user, config.model.item))
        user, item = config.negatives.user or user, config.negatives.item or item
        if not user or not item or user == item:
            raise UserError("negatives.draw needs two columns, as negatives.user and negatives.item.")
        return {USER: user, ITEM: item}

    def _labelled(self, data: Sequence[str], group: str | None = None, positives: bool = False) -> ParquetSource:
        """Rows of `positives` need no label, and hold their user and item for the sampler."""
        target, pair = self.target, self._pair_columns() if positives else {}

        def encode(batch: pa.RecordBatch) -> Rows:
            extra = {key: identities(column, batch[column]) for key, column in pair.items()}
            extra |= target.encode(batch, positives)
            if group:  # A row without a group gets 0, and belongs to none.
                extra[GROUP] = hashed_ids(group, batch[group])
            return self.features.encode(batch).plus(extra)

        others = [None if positives else target.label, target.weight, group, *pair.values()]
        names = [*self.features.columns(), *filter(None, others)]
        source = ParquetSource(self.dataset(data), names, encode, torch.get_num_threads())
        source.made_values = sum(trees.count for trees in self.features.trees.values())
        return source


def _rate_after(rate: float, kept: float) -> float:
    """The share of positives once the negatives are multiplied by `kept`."""
    return rate / (rate + (1 - rate) * kept)


TASK = RankingTask

"""Fits features to the training data. Each rank scans its own span, and the result is that of one rank."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardrec.models.errors import UserError
from shardrec.models.inputs import LABEL, MISSING_ROW, UNSEEN_ROW, WEIGHT
from shardrec.models.regulariser import COUNT_SLOTS
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.config.features import Feature, table_owners
from shardrec.trainer.data.bad_value import BadValue
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.reader import ParquetSource
from shardrec.trainer.data.rows import Rows
from shardrec.trainer.data.scans import SAMPLE_ROWS, own_span, sample_rows, sampled
from shardrec.trainer.features import columns
from shardrec.trainer.features.counting import MIN_COUNT, KeyCounter, RowCounter, TextFinder, fold_counts
from shardrec.trainer.features.ids import IdSpace
from shardrec.trainer.features.numbers import BUCKETS, NumberFit
from shardrec.trainer.features.transform import Features
from shardrec.trainer.features.trees import LEAVES, TREES, Trees, fit_trees
from shardrec.trainer.features.vectors import VectorFit

_VECTOR_VALUES = 4_000_000
_TREE_ROWS = 500_000
_TREE_VALUES = 30_000_000
_MOST_HASHED_ROWS = 50_000_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """The label to check and measure while scanning."""

    label: str
    weight: str | None
    binary: bool

    def columns(self) -> list[str]:
        return [self.label, *filter(None, [self.weight])]

    def encode(self, batch: pa.RecordBatch, positives: bool = False) -> dict[str, np.ndarray]:
        """LABEL, and WEIGHT if there is one. Rows of `positives` need no label column."""
        if positives:
            labels = np.ones(batch.num_rows, np.float32)
        else:
            labels = columns.labels(self.label, batch[self.label], self.binary)
        weights = {WEIGHT: columns.weights(self.weight, batch[self.weight])} if self.weight else {}
        return {LABEL: np.maximum(labels, 0) if self.binary else labels} | weights


@dataclass
class _Scan:
    """What one pass gathers."""

    features: Features
    counters: dict[str, Any]
    numbers: Sequence[str]
    """The numbers and vectors to sample."""
    target: Target | None
    position: int
    known: dict[str, IdSpace]
    samples: dict[str, list[np.ndarray]] = field(default_factory=dict)
    filled: set[str] = field(default_factory=set)
    """The features that have held any id."""
    label_sums: np.ndarray = field(default_factory=lambda: np.zeros(5))
    """The weight, its products with the label and its square, and how many labels are -1 and 0."""

    def names(self) -> list[str]:
        return [n for n, s in self.features.specs.items() if s.reads_ids and self.features.table(n) in self.counters]

    def add(self, batch: pa.RecordBatch) -> Rows:
        features = self.features
        for name in self.names():
            ids, lengths = features.raw_ids(name, batch)
            if len(ids):
                self.filled.add(name)
            try:
                if known := self.known.get(features.table(name)):
                    ids = known.respelt(features.column(name), ids)
                self.counters[features.table(name)].add(features.column(name), ids)
            except BadValue as error:
                raise (error if lengths is None else columns.in_lists(error, lengths)) from None
        sizes = {name: min(SAMPLE_ROWS, _VECTOR_VALUES // (features.specs[name].size or 1)) for name in self.numbers}
        rows = int(features.statistics["rows"])
        chosen = {size: sampled(self.position, batch.num_rows, size, rows) for size in set(sizes.values())}
        self.position += batch.num_rows
        for name, size in sizes.items():
            self.samples.setdefault(name, []).append(features.raw_numbers(name, batch)[chosen[size]])
        if target := self.target:
            raw = columns.labels(target.label, batch[target.label], target.binary).astype(np.float64)
            labels = np.maximum(raw, 0) if target.binary else raw
            weights = columns.weights(target.weight, batch[target.weight]) if target.weight else np.ones_like(labels)
            weighted = weights * labels
            sums = [weights.sum(dtype=np.float64), weighted.sum(), (weighted * labels).sum()]
            self.label_sums += [*sums, np.count_nonzero(raw == -1), np.count_nonzero(raw == 0)]
        return Rows({}, batch.num_rows)


def fit_features(
    specs: dict[str, Feature],
    data: Dataset,
    ranks: Ranks,
    max_vocabulary: int,
    target: Target | None = None,
    min_count: int = MIN_COUNT,
    known: Features | None = None,
) -> Features:
    """One pass, one more for crosses, long ids or tables that turn out to need hashing, and two more for trees.

    What `known` has fitted is kept, and counted anew. Its vocabularies gain the data's new ids, unless they are frozen.
    A feature that it never saw vary is fitted afresh.
    """
    known = known or Features({})
    features = Features(specs, statistics={"rows": data.rows}, trees=dict(known.trees))
    data.require([*features.columns(), *(target.columns() if target else ())])
    owners = table_owners(specs)
    for table, owner in owners.items():
        if table in known.spaces and (owner.frozen or known.spaces[table].encoding != "vocabulary"):
            features.spaces[table] = replace(known.spaces[table], sole_row=None)
        elif owner.rows:
            features.spaces[table] = IdSpace(owner.encoding, owner.rows)  # type: ignore[arg-type]
    numbers = [name for name, spec in specs.items() if spec.type in ("number", "vector")]
    start, stop = own_span(data.rows, ranks)
    unmeasured = target
    finders: dict[str, TextFinder] = {}
    filled: set[str] = set()

    def ready(owner: Feature) -> bool:
        return all(member in features.numbers or features.table(member) in features.spaces for member in owner.of or ())

    while numbers or unmeasured or finders or owners.keys() - features.counts.keys():
        for name, owner in owners.items():
            if owner.type == "trees" and name not in features.spaces and ready(owner):
                features.trees[name] = trees = _fit_trees(name, features, data, target, ranks)
                features.spaces[name] = IdSpace("direct", trees.count * trees.width)
        counters: dict[str, Any] = {
            table: RowCounter(features.spaces[table])
            if table in features.spaces
            else KeyCounter(1 << 30 if owner.encoding else max_vocabulary)
            for table, owner in owners.items()
            if table not in features.counts and ready(owner)
        }
        scan = _Scan(features, counters | finders, numbers, unmeasured, start, known.spaces)
        wanted = features.columns([*scan.names(), *numbers]) + (unmeasured.columns() if unmeasured else [])
        for _ in ParquetSource(data, wanted, scan.add).read([(start, stop)]):
            pass
        filled.update(*ranks.gather(scan.filled))
        scan.counters.clear()
        for table in list(finders):
            features.spaces[table] = ranks.from_leader(ranks.merge(finders.pop(table), TextFinder.merge).completed)
        for table in list(counters):
            first_new = known.spaces[table].size if table in known.spaces else 0
            least = owners[table].min_count or min_count
            merged = ranks.merge(counters.pop(table), lambda ours, theirs: ours.merge(theirs))
            space, counts = ranks.from_leader(partial(_settle, table, merged, least, known.spaces.get(table)))
            features.spaces[table] = space
            if space.texts is not None and (finder := TextFinder(space, first_new)).wanted.any():
                finders[table] = finder
            if counts is not None:
                features.counts[table] = counts.astype(np.float32)
        for name in numbers:
            sample = np.concatenate([part for parts in ranks.gather(scan.samples.pop(name, [])) for part in parts])
            _fit_numbers(name, sample, features, known)
        if unmeasured:
            features.statistics |= _label_statistics(unmeasured, np.sum(ranks.gather(scan.label_sums), axis=0))
        numbers, unmeasured = [], None
    _hold_constants(features, known, filled)
    for table, counts in features.counts.items():
        missing, rare, total = float(counts[MISSING_ROW]), float(counts[UNSEEN_ROW]), float(counts.sum())
        features.reserved_shares[table] = (missing / max(total, 1), rare / max(total - missing, 1))
    return features


def _fit_numbers(name: str, sample: np.ndarray, features: Features, known: Features) -> None:
    spec = features.specs[name]
    if spec.type == "vector":
        vector = known.vectors.get(name)
        features.vectors[name] = vector if vector and not vector.constant else VectorFit.of(sample)
        return
    fit = known.numbers.get(name)
    if not fit or fit.constant:
        fresh = NumberFit.of(sample, spec.buckets or BUCKETS)
        if fit and fresh.constant and fresh != fit:  # The earlier data and this differ, or one of them is all null.
            fresh = replace(fit, sole_row=None)
        fit = fresh
    share = np.full(len(sample), features.statistics["rows"] / max(len(sample), 1))
    features.numbers[name] = fit
    features.counts[name] = fold_counts(fit.bucket(sample), share, fit.rows).astype(np.float32)


def _hold_constants(features: Features, known: Features, filled: set[str]) -> None:
    """Makes the ids and lists that training never saw vary read the same ever after: no weight knows another value."""
    readers = [name for name, spec in features.specs.items() if spec.reads_ids and not spec.of]
    features.empty = [n for n in readers if n not in filled and (n not in known.specs or n in known.empty)]
    for table in {features.table(name) for name in readers}:
        space, used = features.spaces[table], np.flatnonzero(features.counts[table])
        if len(used) != 1 or space.rows > COUNT_SLOTS or space.encoding == "zero_collision":
            continue
        if table not in known.spaces or known.spaces[table].sole_row == used[0]:
            features.spaces[table] = replace(space, sole_row=int(used[0]))


def _fit_trees(name: str, features: Features, data: Dataset, target: Target | None, ranks: Ranks) -> Trees:
    if target is None:
        raise UserError(f'features: the trees "{name}" need training data with a label.')
    spec, names = features.specs[name], features.specs[name].of or []

    def encode(batch: pa.RecordBatch) -> Rows:
        return Rows(features.tree_inputs(names, batch) | target.encode(batch), batch.num_rows)

    source = ParquetSource(data, features.columns(names) + target.columns(), encode)
    sample = sample_rows(source, ranks, min(_TREE_ROWS, _TREE_VALUES // len(names)))

    def fit() -> Trees:
        inputs, weights = {name: sample[name] for name in names}, sample.columns.get(WEIGHT, np.ones(len(sample)))
        return fit_trees(inputs, sample[LABEL], weights, target.binary, spec.trees or TREES, spec.leaves or LEAVES)

    return ranks.from_leader(fit)


def _settle(
    table: str, counter: KeyCounter | RowCounter, min_count: int, known: IdSpace | None
) -> tuple[IdSpace, np.ndarray | None]:
    """The table's ids, and their counts unless another pass must take them."""
    if isinstance(counter, RowCounter):
        return counter.space, counter.counts
    distinct = counter.overflow()
    if distinct is None:
        return counter.grown(known, min_count) if known else counter.vocabulary(min_count)
    if known:
        raise UserError(
            f'"{table}" starts from a vocabulary, and the data holds about {distinct:,} distinct ids for it. '
            "Raise data.max_vocabulary above that."
        )
    rows = min(_MOST_HASHED_ROWS, round(4 * distinct, 2 - len(str(4 * distinct))))
    log.info(
        f'"{table}" has about {distinct:,} distinct ids, more than data.max_vocabulary, so it is hashed onto {rows:,} '
        f"rows. Expected collision rate: {1 - math.exp(-distinct / rows):.0%} of its ids share a row."
    )
    return IdSpace("hash", rows), None


def _label_statistics(target: Target, sums: np.ndarray) -> dict[str, float]:
    weight, total, squares, minus_ones, zeros = sums.tolist()
    if target.binary and minus_ones and zeros:
        raise UserError(f'column "{target.label}" holds both -1 and 0, so it is not clear which marks a negative.')
    if not weight:
        raise UserError(f'column "{target.weight}" is zero in every training row.')
    mean = total / weight
    return {"label_mean": mean, "label_deviation": math.sqrt(max(squares / weight - mean**2, 0))}

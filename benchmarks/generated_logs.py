"""Click logs with a known true model, which differ in a factor or two at a time."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

_RANK = 4
_SURFACES = 12
_MATTERING = 20
_FILE_VALUES = 20_000_000


@dataclass(frozen=True)
class Log:
    """Users and items of skewed use, each with an effect, and a rank-4 interaction between them. The other columns are
    ids and numbers in turn. The first 20 of those have effects, which together vary as much as a user's does.
    """

    rows: int
    rate: float
    users: int = 2000
    items: int = 500
    columns: int = 4
    largest: int = 30
    """The other id columns have from 5 values to this many."""
    interaction: float = 0.6
    """The standard deviation of its part of the logit. A user's effect and an item's have 0.6 each."""
    files: Literal["shuffled", "by surface", "by label", "sorted by label"] = "shuffled"
    """`by surface` adds a column of 12 surfaces whose odds differ 30-fold, and gives each its own file."""
    epochs: int | None = 1
    """With None, the run gets validation rows and chooses. Otherwise it gets none."""
    seed: int = 0

    def draw(self, rows: int, *part: int) -> tuple[pa.Table, np.ndarray]:
        """Rows that differ for each `part`, and their true click probabilities."""
        random = np.random.default_rng([self.seed, 1, *part])
        columns, logits = self._features(rows, random)
        truth = 1 / (1 + np.exp(-logits - self._intercept))
        return pa.table({"label": (random.random(rows) < truth).astype(np.int8), **columns}), truth

    def write(self, folder: Path, rows: int, split: int) -> None:
        """Split 0 is for training, and is laid out as `files` says."""
        folder.mkdir(parents=True)
        size = _FILE_VALUES // self.columns
        parts = (self.draw(min(size, rows - start), split, start)[0] for start in range(0, rows, size))
        if split == 0 and self.files != "shuffled":
            parts = iter(self._grouped(pa.concat_tables(parts)))
        for number, part in enumerate(parts):
            pq.write_table(part, folder / f"part-{number:03}.parquet")

    def _grouped(self, table: pa.Table) -> list[pa.Table]:
        if self.files == "sorted by label":
            return [table.sort_by("label")]
        key = table["surface" if self.files == "by surface" else "label"].to_numpy()
        groups = [table.filter(key == value) for value in np.unique(key)]
        size = len(table) if self.files == "by surface" else 100_000
        return [group.slice(start, size) for group in groups for start in range(0, len(group), size)]

    @cached_property
    def _intercept(self) -> float:
        _, logits = self._features(min(400_000, _FILE_VALUES // self.columns), np.random.default_rng([self.seed, 2]))
        intercept = np.log(self.rate)
        for _ in range(50):
            intercept += np.log(self.rate / np.mean(1 / (1 + np.exp(-logits - intercept))))
        return float(intercept)

    def _features(self, rows: int, random: np.random.Generator) -> tuple[dict[str, pa.Array], np.ndarray]:
        model = np.random.default_rng([self.seed, 0])
        columns, logits = {}, np.zeros(rows)

        def ids(name: str, size: int, skew: float = 0.8) -> np.ndarray:
            use = np.cumsum(np.arange(1, size + 1) ** -skew)
            drawn = np.searchsorted(use, random.random(rows) * use[-1])
            columns[name] = pa.array([f"{name}_{value}" for value in range(size)]).take(drawn)
            return drawn

        tastes = np.ones((rows, _RANK))
        for name, size in (("user", self.users), ("item", self.items)):
            drawn = ids(name, size)
            logits += model.normal(0, 0.6, size)[drawn]
            tastes *= model.normal(0, 1, (size, _RANK))[drawn]
        logits += self.interaction * tastes.sum(axis=1) / _RANK**0.5
        others = self.columns - 2
        for number in range(others):
            strength = 0.6 / min(others, _MATTERING) ** 0.5 if number < _MATTERING else 0.0
            if number % 2:
                values = random.standard_normal(rows, np.float32)
                columns[f"x{number}"] = pa.array(values)
                logits += strength * values
            else:
                size = round(5 * (self.largest / 5) ** model.random())
                logits += model.normal(0, strength, size)[ids(f"c{number}", size)]
        if self.files == "by surface":
            logits += np.linspace(-1.7, 1.7, _SURFACES)[ids("surface", _SURFACES, skew=0)]
        return columns, logits


TUNED_ON = {
    "plain": Log(200_000, 0.18, epochs=None, seed=1),
    "few rows": Log(50_000, 0.05, epochs=None, seed=2),
    "few rows, one pass": Log(100_000, 0.03, seed=3),
    "rare clicks": Log(3_000_000, 0.012, users=20_000, items=5000, seed=4),
    "rarer clicks": Log(2_000_000, 0.0015, seed=5),
    "1,000 columns": Log(50_000, 0.2, columns=1000, seed=6),
    "40 columns": Log(200_000, 0.05, columns=40, largest=3000, epochs=None, seed=7),
    "no interaction": Log(300_000, 0.05, interaction=0, epochs=None, seed=8),
    "many ids": Log(1_000_000, 0.1, users=250_000, items=50_000, seed=9),
    "five passes": Log(300_000, 0.03, users=10_000, items=2000, epochs=5, seed=10),
    "files by surface": Log(1_800_000, 0.1, files="by surface", seed=11),
}
HELD_OUT = {
    "one pass": Log(200_000, 0.18, seed=12),
    "few rows, common clicks": Log(50_000, 0.3, epochs=None, seed=13),
    "rare clicks, several passes": Log(1_000_000, 0.012, users=20_000, items=5000, epochs=None, seed=14),
    "rarest clicks": Log(5_000_000, 0.0005, seed=15),
    "rarer clicks, several passes": Log(500_000, 0.005, epochs=None, seed=16),
    "1,000 columns, several passes": Log(50_000, 0.1, columns=1000, epochs=None, seed=17),
    "200 columns": Log(100_000, 0.1, columns=200, largest=300, seed=18),
    "40 columns, many ids": Log(500_000, 0.03, users=100_000, items=20_000, columns=40, largest=30_000, seed=19),
    "three passes, no interaction": Log(100_000, 0.3, columns=12, interaction=0, epochs=3, seed=20),
    "files by label": Log(1_200_000, 0.18, files="by label", seed=21),
    "sorted by label": Log(1_000_000, 0.02, files="sorted by label", epochs=None, seed=22),
}

"""The models and generated data of gpu.py, at full size or shrunk for a CPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import histories
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import stock_models
from histories import Histories

from shardrec.trainer.bench.stock import MakeStock, field_model
from shardrec.trainer.config.loading import override
from shardrec.trainer.config.schema import Config
from shardrec.trainer.data.synthetic import ClickLog, scaled_sizes

MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
"""Ids in each field of MLPerf's DLRM-DCNv2."""

_GROUP_ROWS = 1 << 16
_FILE_ROWS = 1 << 19
_SMALL_ROWS, _SMALL_TABLE, _SMALL_BATCH = 1024, 1000, 64


@dataclass(frozen=True)
class Clicks:
    """Criteo-shaped rows with Zipf ids, as 64-bit integers that the reader hashes."""

    name: str
    rows: int
    sizes: tuple[int, ...]
    numbers: int = 0
    bags: Sequence[int] = ()

    def features(self) -> dict[str, Any]:
        features: dict[str, Any] = {}
        for number, size in enumerate(self.sizes):
            bag = {"type": "ids", "pooling": "sum"} if self.bags and self.bags[number] > 1 else {"type": "id"}
            features[f"C{number + 1}"] = bag | {"encoding": "hash", "rows": size}
        return features | {f"I{number + 1}": {"type": "number", "encoding": "scaled"} for number in range(self.numbers)}

    def write(self, file: Path, first: int, rows: int) -> None:
        groups = [self._draw(min(_GROUP_ROWS, rows - start), first + start) for start in range(0, rows, _GROUP_ROWS)]
        pq.write_table(pa.concat_tables(groups), file, _GROUP_ROWS)

    def _draw(self, rows: int, part: int) -> pa.Table:
        """As in MLPerf, a bag's further ids are functions of its first."""
        table = ClickLog(self.sizes, self.numbers, text_ids=False).draw(rows, (part,))[0]
        for number, length in enumerate(self.bags):
            if length > 1:
                name = f"C{number + 1}"
                ids = (table[name].to_numpy()[:, None] ^ np.arange(length)).ravel()
                lists = pa.ListArray.from_arrays(np.arange(rows + 1) * length, ids)
                table = table.set_column(table.column_names.index(name), name, lists)
        return table

    def small(self) -> "Clicks":
        sizes = tuple(min(size, _SMALL_TABLE) for size in self.sizes[:5])
        return replace(self, rows=_SMALL_ROWS, sizes=sizes, bags=self.bags[:5])


@dataclass(frozen=True)
class Behaviour:
    """A user, an item with its category, and the two histories of those."""

    name: str
    rows: int
    shape: Histories

    def features(self) -> dict[str, Any]:
        return self.shape.features()

    def write(self, file: Path, first: int, rows: int) -> None:
        histories.write(replace(self.shape, batch_size=rows).lengths(1, first), file, _GROUP_ROWS)

    def small(self) -> "Behaviour":
        return replace(self, rows=_SMALL_ROWS, shape=Histories(mean=3, longest=6))


@dataclass(frozen=True)
class Workload:
    data: Clicks | Behaviour
    stock: MakeStock
    batch: int
    settings: dict[str, Any]
    alone: bool = False
    """It needs the whole GPU's memory."""

    def config(self, folder: Path) -> Config:
        given = {"data.train": str(folder / self.data.name), "features": self.data.features()}
        return override(Config(), self.settings | given | {"train.batch_size": self.batch, "train.compile": True})

    def small(self) -> "Workload":
        narrow = {"model.width": 8, "model.hidden": [16, 8], "model.bottom": [8], "model.rank": 4}
        settings = {key: narrow.get(key, value) for key, value in self.settings.items()}
        return replace(self, data=self.data.small(), batch=_SMALL_BATCH, settings=settings)


def writers(data: Clicks | Behaviour, folder: Path) -> Iterator[Callable[[], None]]:
    """A call for each file."""
    (folder / data.name).mkdir()
    for first in range(0, data.rows, _FILE_ROWS):
        file = folder / data.name / f"part-{first // _FILE_ROWS:05}.parquet"
        yield partial(data.write, file, first, min(_FILE_ROWS, data.rows - first))


_CRITEO = Clicks("criteo", 16 << 20, scaled_sizes(30_000_000), numbers=13)
_MULTI_HOT = Clicks("multi_hot", 2 << 20, scaled_sizes(8_000_000), numbers=13, bags=MLPERF_BAGS)
_IDS = Clicks("ids", 8 << 20, scaled_sizes(2_400_000))
_BILLION = Clicks("billion", 4 << 20, (1_000_000_000, *scaled_sizes(2_400_000)[1:]))
_BEHAVIOUR = Behaviour("behaviour", 4 << 20, Histories(mean=30, longest=100))

_PUBLISHED = {"model.width": 128, "model.hidden": [1024, 1024, 512, 256], "model.batch_norm": False}
_DLRM = _PUBLISHED | {"model.name": "dlrm", "model.bottom": [512, 256], "tables.optimizer": "sgd"}
_DCN = _PUBLISHED | {"model.name": "dcn_v2", "model.cross_layers": 3, "model.rank": 512, "model.structure": "stacked"}
_DCN |= {"tables.optimizer": "adagrad"}
_UNREGULARISED = {"tables.regularisation": 0}
_MLP = {"model.width": 16, "model.hidden": [400, 400, 400]}
_ATTENTION = {"model.width": 32, "model.hidden": [200, 80]}

WORKLOADS = {
    "nvidia_dlrm": Workload(_CRITEO, stock_models.dlrm, 65_536, _DLRM | _UNREGULARISED),
    "dlrm": Workload(_CRITEO, stock_models.dlrm, 8192, _DLRM),
    "mlperf": Workload(_MULTI_HOT, stock_models.dcn_v2, 8192, _DCN | _UNREGULARISED),
    "mlperf_regularised": Workload(_MULTI_HOT, stock_models.dcn_v2, 8192, _DCN),
    "deepfm": Workload(_IDS, field_model, 8192, _MLP | {"model.name": "deepfm"}),
    "din": Workload(
        _BEHAVIOUR, stock_models.history_model, 8192, _ATTENTION | {"model.name": "din", "model.difference": True}
    ),
    "dien": Workload(_BEHAVIOUR, stock_models.history_model, 8192, _ATTENTION | {"model.name": "dien"}),
    "billion": Workload(_BILLION, field_model, 8192, _MLP | {"model.name": "dnn", "tables.dtype": "fp16"}, alone=True),
}

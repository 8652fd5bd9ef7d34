"""shardrec from Python: the commands from `convert` to `report`, as calls.

Data is a Parquet file, folder, glob or URI, an Arrow table, a pandas or Polars frame, or a list of these. Settings are
what the command line takes, a YAML file and then "KEY=VALUE" words, followed by any mappings such as
`{"model.name": "dcn"}`. A `Config` may stand in place of the file. A mistake raises `UserError`.

Each call imports its work when it is first used. Progress goes to the logger "shardrec".
"""

import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardrec.launch.local import on_ranks
from shardrec.models.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa

    from shardrec.trainer.config.loading import Setting
    from shardrec.trainer.config.schema import Config
    from shardrec.trainer.convert.convert import Converted
    from shardrec.trainer.data.frames import Data, Path
    from shardrec.trainer.export.scorer import Scorer
    from shardrec.trainer.study.candidates import Models
    from shardrec.trainer.study.results import Comparison, Search
    from shardrec.trainer.study.space import Space

__all__ = ["UserError", "compare", "convert", "evaluate", "export", "load", "predict", "report", "train", "tune"]

_FRAMES = ".frames"


def convert(source: "Data", out: "Path", **options: Any) -> "Converted":
    """Writes text files or frames as Parquet shards. `options` are the command's, with `_` for `-`."""
    from shardrec.trainer.convert.convert import convert

    return convert(source, out, **options)


def train(*settings: "Setting", out: "Path | None" = None, ranks: int = 1, **data: "Data") -> dict[str, Any]:
    """Trains or resumes, and returns what `metrics.json` holds. `data` may give train, valid, test and items.

    Frames are stored in the run, which needs them to resume and for its report.
    """
    config = _configure(settings, out, data)
    return on_ranks(ranks, "shardrec.trainer.train:train", config)


def evaluate(run: "Path", data: "Data", ranks: int = 1) -> dict[str, float | int | None]:
    """The metrics of the run's best checkpoint on labelled data."""
    from shardrec.trainer.data.frames import as_files

    with as_files(data) as addresses:
        return on_ranks(ranks, "shardrec.trainer.jobs.scoring:evaluate", run, addresses)


def predict(
    run_or_export: "Path",
    data: "Data",
    out: "Path | None" = None,
    keep: Sequence[str] = (),
    attention: bool = False,
    ranks: int = 1,
) -> "pa.Table | None":
    """The kept columns and `score`, in the order of the rows: as an Arrow table, or as Parquet in `out`."""
    import pyarrow.parquet as pq

    from shardrec.trainer.data.frames import as_files

    with as_files(data) as addresses, tempfile.TemporaryDirectory(prefix="shardrec-scores-") as scratch:
        target = out or os.path.join(scratch, "scores.parquet")
        on_ranks(ranks, "shardrec.trainer.jobs.scoring:predict", run_or_export, addresses, target, keep, attention)
        return None if out else pq.read_table(target, partitioning=None)


def export(run: "Path", out: "Path", int8: bool = False, onnx: bool = False) -> int:
    """Writes a folder that scores raw rows without TorchRec, and returns its size in bytes."""
    from shardrec.trainer.jobs.export import export

    return export(run, out, int8, onnx)


def load(export: "Path", device: str = "cpu") -> "Scorer":
    """An export, ready to score frames in memory again and again."""
    from shardrec.trainer.export.scorer import Scorer

    return Scorer(export, device)


def compare(
    *settings: "Setting", models: "Models" = (), out: "Path | None" = None, ranks: int = 1, **data: "Data"
) -> "Comparison":
    """Trains `models` and logistic regression on the same features. Printing the result gives the table."""
    from shardrec.trainer.study.candidates import candidates

    config = _configure(settings, out, data)
    return on_ranks(ranks, "shardrec.trainer.study.compare:compare", candidates(config, models), config.out)


def tune(
    *settings: "Setting",
    space: "Space | None" = None,
    trials: int = 20,
    out: "Path | None" = None,
    ranks: int = 1,
    **data: "Data",
) -> "Search":
    """Searches `space`, in which a tuple is a range and a list holds choices, and writes `best.yaml` in `out`."""
    from shardrec.trainer.study.space import checked_space

    if trials < 1:
        raise UserError("a search needs at least one trial.")
    config = _configure(settings, out, data)
    return on_ranks(ranks, "shardrec.trainer.study.tune:tune", config, checked_space(config, space or {}), trials)


def report(run: "Path", data: "Data | None" = None, out: "Path | None" = None, segments: Sequence[str] = ()) -> str:
    """Writes the HTML page about a run, and returns its address."""
    from shardrec.trainer.data.frames import as_files
    from shardrec.trainer.study.report import report

    with as_files([] if data is None else data) as addresses:
        return report(run, addresses, out, [segments] if isinstance(segments, str) else segments)


def _configure(settings: Sequence["Setting"], out: "Path | None", data: Mapping[str, "Data"]) -> "Config":
    """The config, with any frames stored under `out`."""
    from shardrec.trainer.config.loading import load_config, override
    from shardrec.trainer.io.addresses import below

    for name in data.keys() - {"train", "valid", "test", "items"}:
        raise UserError(f'"{name}" is not train, valid, test or items. Give other keys as words or in a mapping.')
    config = load_config(*settings, {"out": out} if out else {})
    config.require(*([] if "train" in data else ["data.train"]), "out")
    if not data:
        return config
    from shardrec.trainer.data.frames import kept_in
    from shardrec.trainer.io.storage import Location

    root = Location.of(config.out or "")
    names = [] if root.is_file() else [child.name for child in root.children()]
    if not any(name.startswith(".shardrec") for name in names) and (root.is_file() or any(n[0] != "." for n in names)):
        raise UserError(f"{root} is in use, and not by shardrec. Give a new folder as out.")
    folder = below(config.out or "", _FRAMES)
    return override(config, {f"data.{name}": kept_in(folder, rows) for name, rows in data.items() if rows is not None})

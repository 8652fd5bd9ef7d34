"""`start_from`: a new run that carries an earlier one on, with new files."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from shardrec.models.errors import UserError
from shardrec.models.options import Affects
from shardrec.models.ranking.collaborative_catalog import PairOptions
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.sharding.engine import Engine
from shardrec.trainer.config.comparing import differences
from shardrec.trainer.config.schema import Config
from shardrec.trainer.config.trees import as_tree
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.fingerprint import Fingerprints, fingerprints
from shardrec.trainer.features.transform import Features
from shardrec.trainer.run.earlier_run import EarlierRun
from shardrec.trainer.run.folder import RunFolder


def require_never_trained_on(start_from: str, held_out: Mapping[str, Dataset], ranks: Ranks) -> None:
    """`held_out` is by config key. No earlier run may have trained on its files, under whatever name."""
    trained = ranks.from_leader(lambda: list(_training_files(start_from)))
    sizes = {(file["rows"], file["bytes"]) for _, files in trained for file in files.values()}
    runs = {(file["bytes"], file["content"]): run for run, files in trained for file in files.values()}
    for key, data in held_out.items():
        alike = [file for file in data.files if (sum(file.groups), file.size) in sizes]
        for name, file in fingerprints(alike, ranks, {}).items():
            if run := runs.get((file["bytes"], file["content"])):
                raise UserError(
                    f"{name} is in {key}, and the earlier run {run} trained on it. A model cannot be judged on rows "
                    f"that it trained on: give later files as {key}, or none with {key}="
                )


def _training_files(address: str | None) -> Iterator[tuple[str, Fingerprints]]:
    """Of a run and of those that it started from, as far back as they still exist."""
    visited = set()
    while address and address not in visited and (folder := RunFolder(address)).started():
        visited.add(address)
        yield str(folder.root), folder.files()
        address = folder.config().start_from


def require_same_model(config: Config, earlier: EarlierRun) -> None:
    """The config may leave features out, or leave out keys of theirs, but may not contradict the earlier run."""
    found = list(differences(config, earlier.config, Affects.WEIGHTS).values())
    for name, spec in config.features.items():
        if name not in earlier.features.specs and isinstance(config.model, PairOptions):
            continue  # It leaves out the features that it does not read.
        for key, value in as_tree(spec).items():
            if (before := getattr(earlier.features.specs.get(name), key, None)) != value:
                found.append(f"features.{name}.{key} was {before} and is now {value}")
    crossed = [spec.of for spec in earlier.features.specs.values() if spec.type == "cross"]
    found += [f"it did not cross {' and '.join(names)}" for names in config.data.crosses if names not in crossed]
    taken = {config.data.label, config.data.weight, *config.data.ignore}
    found += [f'it reads "{name}" as a feature' for name in earlier.features.columns() if name in taken]
    if found:
        raise UserError(
            f"start_from: {config.start_from} has another model or other features: {found[0]}. "
            "Begin the command with its config.yaml."
        )


def remember(features: Features, earlier: Features) -> None:
    """Adds the earlier counts, so that an id which is rare today is not regularised as if it had always been.

    The label's statistics stay as they were, because the model's output is measured from them.
    """
    for table, before in earlier.counts.items():
        features.counts[table] += np.pad(before, (0, len(features.counts[table]) - len(before)))
    features.statistics = earlier.statistics | {"rows": features.statistics["rows"]}


def carry_over(earlier: EarlierRun, engine: Engine) -> None:
    """Dense weights, old ids' rows, and the optimizer state of both. The rows of new ids are left as they are."""
    earlier.checkpoint.restore_dense(engine)
    old = [
        replace(shard, tensor=shard.tensor[: earlier.tables[shard.table].rows - shard.row])
        for shard in engine.shards()
        if shard.row < earlier.tables[shard.table].rows
    ]
    earlier.checkpoint.load(old)

"""A new run's first weights, and `start_from`, with which it carries an earlier one on with new files."""

import numpy as np

from shardrec.models.errors import UserError
from shardrec.models.options import Affects
from shardrec.models.ranking.collaborative_catalog import PairOptions
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.sharding.engine import Engine
from shardrec.sharding.shards import initialise
from shardrec.trainer.config.comparing import differences
from shardrec.trainer.config.schema import Config
from shardrec.trainer.config.trees import as_tree
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.fingerprint import Fingerprints
from shardrec.trainer.features.fit import Target, fit_features
from shardrec.trainer.features.transform import Features
from shardrec.trainer.run import pretrained
from shardrec.trainer.run.fitted import Fitted
from shardrec.trainer.run.folder import RunFolder
from shardrec.trainer.run.saved import Copy, SavedRun
from shardrec.trainer.run.stages import Stages, start_from_stages


def training_files(address: str | None) -> dict[str, Fingerprints]:
    """Of a run and of those that it started from, as far back as they still exist."""
    files: dict[str, Fingerprints] = {}
    while address and (folder := RunFolder(address)).started() and str(folder.root) not in files:
        files[str(folder.root)] = folder.files()
        address = folder.config().start_from
    return files


def extended_features(config: Config, data: Dataset, ranks: Ranks, target: Target | None) -> Features:
    """The earlier run's features, with the ids that are new in `data`.

    The earlier counts are added, so that an id which is rare today is not regularised as if it had always been. The
    label's statistics stay as they were, because the model's output is measured from them.
    """
    earlier = SavedRun.open(config.start_from or "", ranks).fitted
    _require_same_model(config, earlier)
    known = earlier.features
    features = fit_features(known.specs, data, ranks, config.data.max_vocabulary, target, known=known)
    for table, before in known.counts.items():
        features.inherited_counts[table] = np.pad(before, (0, len(features.counts[table]) - len(before)))
        features.counts[table] += features.inherited_counts[table]
    features.statistics = known.statistics | {"rows": features.statistics["rows"]}
    return features


def set_first_weights(fitted: Fitted, engine: Engine, stages: Stages = ()) -> None:
    """Random ones, and over them those of `start_from`, or of the tables' `start` and the trained `stages`."""
    initialise(engine.shards(), engine.tables, fitted.config.train.seed)
    if fitted.config.start_from:
        earlier = SavedRun.open(fitted.config.start_from, fitted.ranks)
        earlier.checkpoint.restore_dense(engine)
        copies = {table.name: Copy(table.name, table.stored_width) for table in engine.tables}
        earlier.copy_tables(engine, copies, optimizer_state=True)
        return
    pretrained.fill_tables(fitted.features, engine)
    if stages:
        start_from_stages(stages, fitted, engine)


def _require_same_model(config: Config, earlier: Fitted) -> None:
    """The config may leave features out, or leave out keys of theirs, but may not contradict the earlier run."""
    found = list(differences(config, earlier.resolved, Affects.WEIGHTS).values())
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

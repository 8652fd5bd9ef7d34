"""Fills in the settings that a config leaves to the data."""

import math

from shardrec.trainer.config.loading import as_tree, flatten, override
from shardrec.trainer.config.schema import Config
from shardrec.trainer.io.addresses import absolute
from shardrec.trainer.tasks.task import Task

_STEPS_PER_EPOCH = 100
_EXAMPLES_PER_RUN = 10_000_000
_MOST_EPOCHS = 8


def with_absolute_paths(config: Config) -> Config:
    """So that the saved config means the same from any folder."""
    data = {
        f"data.{key}": list(map(absolute, getattr(config.data, key))) for key in ("train", "valid", "test", "items")
    }
    features = {
        name: spec.model_dump(exclude_none=True) | ({"start": absolute(spec.start)} if spec.start else {})
        for name, spec in config.features.items()
    }
    folders = {key: absolute(path) for key in ("out", "start_from") if (path := getattr(config, key))}
    return override(config, {**data, **folders, "features": features})


def resolve(task: Task) -> Config:
    """No default depends on the rank count or the hardware, so a config means the same run everywhere."""
    config, size = task.config, task.size()
    tuning = config.model.tuning(size)
    batch = 2 ** min(13, max(8, round(math.log2(size.examples / _STEPS_PER_EPOCH))))
    # Rare ids are soon learned by heart, so the rarer they are, the fewer passes pay.
    useful = max(2, round(2 * math.sqrt(size.examples_per_id)))
    epochs = min(_MOST_EPOCHS, useful, math.ceil(_EXAMPLES_PER_RUN / size.examples)) if config.data.valid else 1
    defaults = {
        "train.batch_size": tuning.batch_size or batch,
        "train.epochs": tuning.epochs or epochs,
        "train.lr": tuning.lr,
        "train.monitor": task.monitor,
        "tables.lr": tuning.table_lr,
        "tables.regularisation": float(f"{tuning.regularisation:.2g}"),
    }
    given = flatten(as_tree(config))
    features = {name: spec.model_dump(exclude_none=True) for name, spec in task.features.specs.items()}
    return override(
        config, {key: value for key, value in defaults.items() if key not in given} | {"features": features}
    )

"""The rules for the settings that a config leaves to the data. Each model adds its own, in `Options.tuning`."""

import math
from typing import Any

from shardrec.models.options import DataSize
from shardrec.trainer.config.schema import Config

_STEPS_PER_EPOCH = 100
_EXAMPLES_PER_RUN = 10_000_000
_MOST_EPOCHS = 8


def choose_defaults(config: Config, size: DataSize) -> dict[str, Any]:
    """No default depends on the rank count or the hardware, so a config means the same run everywhere."""
    tuning = config.model.tuning(size)
    batch = 2 ** min(13, max(8, round(math.log2(size.examples / _STEPS_PER_EPOCH))))
    # Rare ids are soon learned by heart, so the rarer they are, the fewer passes pay.
    useful = max(2, round(2 * math.sqrt(size.examples_per_id)))
    epochs = min(_MOST_EPOCHS, useful, math.ceil(_EXAMPLES_PER_RUN / size.examples)) if config.data.valid else 1
    return {
        "train.batch_size": tuning.batch_size or batch,
        "train.epochs": tuning.epochs or epochs,
        "train.lr": tuning.lr,
        "tables.lr": tuning.table_lr,
        "tables.regularisation": float(f"{tuning.regularisation:.2g}"),
        **{f"model.{key}": value for key, value in tuning.options.items()},
    }

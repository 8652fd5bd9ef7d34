"""Keeps validation and test files out of the training data."""

import logging
from collections.abc import Mapping

from shardrec.models.errors import UserError
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.data.fingerprint import fingerprints

log = logging.getLogger(__name__)


def require_held_out(train: Dataset, held_out: Mapping[str, Dataset], ranks: Ranks) -> None:
    """`held_out` is by config key. Files are told by their content, so a link or a copy is the same file."""
    for key, data in held_out.items():
        if key == "data.test" and data.name == train.name:  # It is said in so many words, and nothing is chosen by it.
            log.warning("data.test is data.train, so the test metrics are those of the training data.")
            continue
        sizes = {(file.size, file.groups) for file in train.files} & {(file.size, file.groups) for file in data.files}
        trained, judged = (
            fingerprints([file for file in files if (file.size, file.groups) in sizes], ranks, {})
            for files in (train.files, data.files)
        )
        names = {(file["bytes"], file["content"]): name for name, file in trained.items()}
        for name, file in judged.items():
            if twin := names.get((file["bytes"], file["content"])):
                raise UserError(
                    f"{name} is in {key}, and also in data.train{'' if name in trained else f' as {twin}'}. "
                    "A model cannot be judged on rows that it trained on: give data.train only the training files."
                )

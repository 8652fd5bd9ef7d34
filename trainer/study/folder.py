"""The folder of a comparison or a search, which holds its runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from shardrec.models import catalog
from shardrec.models.errors import UserError
from shardrec.models.ranking.collaborative_catalog import LeavesOptions, PairOptions
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.config.loading import as_tree
from shardrec.trainer.config.schema import Config
from shardrec.trainer.io.lock import lock
from shardrec.trainer.io.storage import Location


@contextmanager
def study_folder(out: str, command: str, ranks: Ranks) -> Iterator[Location]:
    """Takes a new folder or one that `command` made, for this job alone."""
    root = Location.of(out)

    def take(stack: ExitStack) -> None:
        marker = root / f".shardrec-{command}"
        if not marker.exists() and (root.is_file() or any(not c.name.startswith(".") for c in root.children())):
            raise UserError(f"{root} is in use, and not by shardrec {command}. Give a new folder as out.")
        stack.enter_context(lock(root))
        marker.write(b"")

    with ExitStack() as stack:
        ranks.from_leader(lambda: take(stack))
        yield root


def fitting_settings(config: Config) -> dict[str, Any]:
    """What the fitted features depend on. Runs that agree on these can share them."""
    tree = as_tree(config)
    settings = {key: tree.get(key) for key in ("data", "features", "negatives", "start_from")}
    settings["objective"] = config.train.objective
    if catalog.find(config.model.name).family not in ("ranking", "staged") or isinstance(config.model, LeavesOptions):
        settings["model"] = tree["model"]
    elif isinstance(config.model, PairOptions):
        settings["model"] = [config.model.user, config.model.item]
    return settings

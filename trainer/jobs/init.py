"""`shardrec init`: the inferred features as a config to edit."""

from collections.abc import Sequence

from shardrec.trainer.config.files import dump_yaml
from shardrec.trainer.config.schema import Config
from shardrec.trainer.config.trees import as_tree, given_tree
from shardrec.trainer.data.files import Dataset
from shardrec.trainer.features.infer import choose_features
from shardrec.trainer.io.addresses import absolute


def starter_config(data: Sequence[str], config: Config | None = None) -> str:
    """YAML for training on `data`, with whatever `config` sets and the features that training would infer."""
    config = config or Config()
    dataset = Dataset(data)
    dataset.require([config.data.label])
    features = choose_features(config.features, config.data, dataset)
    given = given_tree(config)
    paths = {split: list(map(absolute, getattr(config.data, split))) for split in ("valid", "test")}
    paths = {"train": list(map(absolute, data))} | {split: found for split, found in paths.items() if found}
    tree = {"data": {}, "features": {}, "model": {"name": config.model.name}} | given
    tree["data"] = paths | {"label": config.data.label} | tree["data"] | paths
    tree["features"] = {name: as_tree(spec) for name, spec in features.items()}
    return dump_yaml(tree)

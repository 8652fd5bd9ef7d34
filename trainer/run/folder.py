"""A run folder: its config, its fitted features, and the checks that a job may carry it on."""

import os
import zlib
from typing import Any

from shardrec.models.errors import UserError
from shardrec.trainer.config.loading import as_tree, dump_yaml, flatten, from_tree, override
from shardrec.trainer.config.schema import Config
from shardrec.trainer.data.fingerprint import Fingerprints, changes
from shardrec.trainer.io.storage import Location

FORMAT = 1

FREE_KEYS = (
    "out",
    "checkpoint.",
    "data.test",
    "tables.backend",
    "tables.cache_share",
    "tables.exchange",
    "tables.host_memory",
    "tables.placement",
    "train.compile",
    "train.cuda_graph",
    "train.epochs",
    "train.max_steps",
    "train.precision",
    "train.threads",
)
"""Keys, or their prefixes, that may change when a run is resumed."""


class RunFolder:
    def __init__(self, address: str | os.PathLike[str]) -> None:
        self.root = Location.of(address)
        self.features = self.root / "features"
        self.checkpoints = self.root / "checkpoints"
        self.events = self.root / "tensorboard"
        self.metrics = self.root / "metrics.json"
        self.plan = self.root / "plan.txt"
        self._record = self.root / "run.json"

    def started(self) -> bool:
        return self._record.exists()

    def begin(self) -> None:
        """Takes an empty folder, or one that an earlier job left before its first checkpoint."""
        marker = self.root / ".shardrec"
        if not marker.exists():
            if others := [child.name for child in self.root.children() if not child.name.startswith(".")]:
                raise UserError(f'{self.root}: the folder holds "{others[0]}" but is not a run. Give a new one as out.')
            marker.write(b"")
        if self.metrics.exists():
            raise UserError(f"{self.root} holds a finished run whose checkpoints are gone. Give a new folder as out.")
        self._record.delete()
        self.events.delete()

    def config(self) -> Config:
        """The resolved config. `config.yaml` is a copy for people to read and edit."""
        if not self.started():
            raise UserError(f"{self.root} is not a run folder: it has no run.json.")
        return from_tree(self._read()["config"])

    def choices(self) -> dict[str, Any]:
        """The settings that the first job left unset, with the values chosen for them. The weights do not fix these."""
        stored, asked = flatten(as_tree(self.config())), flatten(as_tree(from_tree(self._read()["asked"])))
        chosen = {
            key: value for key, value in stored.items() if key not in asked and key.startswith(("train.", "tables."))
        }
        return {key: value for key, value in chosen.items() if key == "train.epochs" or not key.startswith(FREE_KEYS)}

    def earlier_choices(self) -> dict[str, Any]:
        """The `choices` of the run that this one started from, which may since have been deleted."""
        return self._read().get("earlier_choices", {})

    def write(self, asked: Config, resolved: Config, files: Fingerprints, earlier_choices: dict[str, Any]) -> None:
        """The first job's call comes after it has saved the features."""
        first = self._read() if self.started() else {"asked": as_tree(asked), "features": _checksums(self.features)}
        first |= {"earlier_choices": earlier_choices} if earlier_choices else {}
        (self.root / "config.yaml").write(dump_yaml(as_tree(resolved)).encode())
        self._record.write_sealed(first | {"format": FORMAT, "config": as_tree(resolved), "files": files})

    def require_whole_features(self) -> None:
        """A changed byte in a vocabulary would still load, and send an id to the wrong row."""
        for name, checksum in self._read()["features"].items():
            (self.features / name).require_checksum(checksum, (self.features / name).read())

    def resume(self, asked: Config) -> Config:
        """The stored config with the free keys of `asked`, whose others must match the first job's or the stored."""
        record = self._read()
        # Read as configs, so that a key which shardrec has gained since then has its default on both sides.
        new, first, stored = map(_comparable, (asked, from_tree(record["asked"]), from_tree(record["config"])))
        differences = []
        for key in sorted(new.keys() | first.keys() | stored.keys()):
            if not key.startswith(FREE_KEYS) and new.get(key) not in (first.get(key), stored.get(key)):
                differences += _differences(key, stored.get(key), new.get(key))
        if differences:
            shown = "; ".join(sorted(differences, key=lambda line: not line.startswith("model.name"))[:5])
            raise UserError(f"{self.root} holds a run with another config: {shown}. Give a new folder as out.")
        free = {key: None for key in stored if key.startswith(FREE_KEYS) and key != "train.epochs"}
        config = override(self.config(), free | {"tables.placement": None})
        return override(config, {key: value for key, value in new.items() if key.startswith(FREE_KEYS)})

    def files(self) -> Fingerprints:
        return self._read()["files"]

    def require_same_files(self, files: Fingerprints) -> None:
        if found := changes(self.files(), files):
            more = f", and {len(found) - 3} more" if len(found) > 3 else ""
            raise UserError(
                f"{self.root} cannot resume, because its training files differ: {', '.join(found[:3])}{more}. "
                "Give a new folder as out."
            )

    def _read(self) -> dict[str, Any]:
        return self._record.read_sealed(FORMAT)


def _checksums(folder: Location, prefix: str = "") -> dict[str, int]:
    found: dict[str, int] = {}
    for child in folder.children():
        name = prefix + child.name
        if not child.name.startswith("."):
            found |= {name: zlib.crc32(child.read())} if child.is_file() else _checksums(child, f"{name}/")
    return found


def _comparable(config: Config) -> dict[str, Any]:
    """Features are compared whole: a feature that is left out is a difference too."""
    tree = as_tree(config)
    whole = {"features": tree["features"], "tables.placement": tree["tables"]["placement"]}
    return {key: value for key, value in flatten(tree).items() if not key.startswith(tuple(whole))} | whole


def _differences(key: str, before: Any, now: Any) -> list[str]:
    if key != "features":
        return [f"{key} was {_show(before)} and is now {_show(now)}"]
    before, now = flatten(before, "features."), flatten(now, "features.")
    keys = [key for key in now | before if before.get(key) != now.get(key)]
    return [line for key in keys for line in _differences(key, before.get(key), now.get(key))]


def _show(value: Any) -> str:
    return "unset" if value is None else str(value)

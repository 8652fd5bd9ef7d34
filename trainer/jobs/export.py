"""`shardrec export`: from a run's best checkpoint to a folder that scores raw values."""

import os
from dataclasses import replace

import safetensors.torch

from shardrec.models.errors import UserError, import_extra
from shardrec.models.probe import probe
from shardrec.sharding.distributed.ranks import Ranks
from shardrec.trainer.build import require_family
from shardrec.trainer.export import folder
from shardrec.trainer.export.description import Description, Link, load_weights
from shardrec.trainer.export.tables import stored_bytes, write_tables
from shardrec.trainer.features.coverage import used_rows
from shardrec.trainer.features.store import save_features
from shardrec.trainer.io.outputs import require_unused
from shardrec.trainer.io.storage import Location
from shardrec.trainer.run.saved import SavedRun
from shardrec.trainer.tasks.catalog import task_of


def export(run: str | os.PathLike[str], out: str | os.PathLike[str], int8: bool = False, onnx: bool = False) -> int:
    """Writes the export in one process, whatever ranks trained the run, and returns its size in bytes.

    `int8` stores the tables in a byte for each weight. `onnx` adds `model.onnx`, which reads the same tables.
    """
    place = Location.of(out)
    require_unused(place, drafts=False)
    if onnx:
        for module in ("onnx", "onnxscript", "onnxruntime"):
            import_extra(module, "onnx")
    saved = SavedRun.open(run, Ranks())
    require_family(saved, ranking_only="`shardrec vectors` writes its vectors for serving.")
    fitted, checkpoint = saved.fitted, saved.checkpoint
    if tables := sorted(fitted.features.zero_collision()):
        raise UserError(
            f'table "{tables[0]}" uses zero-collision hashing, whose map of ids needs TorchRec, so it cannot be '
            "exported. Score with `shardrec predict RUN`, or train with a vocabulary or hashing."
        )
    if fitted.config.model.name.startswith("__main__:"):
        raise UserError(
            f"no other process could import {fitted.config.model.name}, so none could load its export. Move the "
            "class to a module of its own, and train with model.name=module:Class."
        )
    saved.folder.require_same_code(fitted)
    objective = task_of(fitted.config).objective(fitted)
    objective.shift = checkpoint.shift
    description = Description(
        model=fitted.config.model.model_dump(mode="json"),
        inputs=fitted.schema(),
        link=Link.of(objective),
        step=checkpoint.progress["step"],
        valid=checkpoint.progress["best"],
        probe=probe(fitted.schema(), fitted.config.model),
    )
    model = description.build()
    load_weights(model, checkpoint.model_state(), checkpoint.folder)
    if int8 and not model.tables:
        raise UserError("--int8 has no effect: the model has no tables.")
    with folder.publishing(place) as draft:
        advice = "Give a folder on a larger disk." if place.local else "Set TMPDIR to a folder on a larger disk."
        folder.require_room(draft, stored_bytes(model.tables, int8), "the tables take", advice)
        (draft / folder.DESCRIPTION).write_text(description.model_dump_json(indent=1) + "\n", "utf-8")
        # A copy of each, because safetensors refuses the shared storage of tied weights.
        dense = {name: tensor.clone().contiguous() for name, tensor in model.state_dict().items()}
        (draft / folder.DENSE).write_bytes(safetensors.torch.save(dense))
        features = replace(fitted.features, counts=used_rows(fitted.features), inherited_counts={})
        save_features(features, Location.of(draft / folder.FEATURES))
        write_tables(checkpoint.index, checkpoint.read, model.tables, draft / folder.TABLES, int8)
        if onnx:
            from shardrec.trainer.export.onnx_form import write_onnx

            write_onnx(model, description, fitted.features, draft)
        return sum(path.stat().st_size for path in draft.rglob("*") if path.is_file())

"""`shardrec doctor`: proves that the libraries work together on this machine."""

import platform
from collections.abc import Iterator
from importlib import metadata

import torch

from shardrec.models import catalog
from shardrec.models.errors import UserError
from shardrec.models.inputs import LABEL, IdFeature, Schema
from shardrec.models.network import Network
from shardrec.models.objectives import Binary
from shardrec.models.options import FieldOptions
from shardrec.sharding import releases
from shardrec.sharding.backends import make_engine
from shardrec.sharding.batch import Batch
from shardrec.sharding.config import TablesConfig
from shardrec.sharding.distributed.devices import CPU, driver_cuda
from shardrec.sharding.distributed.ranks import Ranks, join
from shardrec.sharding.sharded.fbgemm import fbgemm_fault
from shardrec.sharding.shards import WEIGHTS, initialise
from shardrec.trainer.run import hardware

_OTHER_PACKAGES = ("shardrec", "torchx", "pyarrow")


def check_installation() -> Iterator[str]:
    """Yields a line for each finding, and at the end raises with every fault."""
    yield from _versions()
    faults = []
    try:
        ranks = join()
    except UserError as error:
        faults.append(str(error))
        ranks = Ranks(device=CPU)
    bf16 = "with" if hardware.has_fast_bf16(ranks.device) else "no"
    yield f"device: {hardware.describe_device(ranks.device)}, {bf16} bf16 units"
    if fault := fbgemm_fault(ranks.device):
        faults.append(f"sharded tables need FBGEMM, and {fault}")
    rows = {}
    for backend in ("plain",) if fault else ("plain", "sharded"):
        try:
            rows[backend] = _rows_after_a_step(TablesConfig.model_validate({"backend": backend}), ranks)
        except Exception as error:  # A broken installation may fail in any way.
            reason = str(error).partition("\n")[0]
            faults.append(f"{backend} tables cannot take a step: {type(error).__name__}: {reason}")
    if "plain" in rows:
        yield "plain tables: ok"
    if len(rows) == 2 and torch.allclose(rows["sharded"], rows["plain"], atol=1e-5):
        yield "sharded tables: ok, a fused lookup and update equal the plain back end's"
    elif len(rows) == 2:
        command = releases.install_libraries(gpu=ranks.device.type == "cuda")
        faults.append(f"the fused kernel's update differs from the plain one. To install it again, run: {command}")
    if len(faults) > 1:
        listed = "".join("\n  - " + fault.replace("\n", "\n    ") for fault in faults)
        raise UserError(f"there are {len(faults)} faults:{listed}")
    if faults:
        raise UserError(faults[0])


def _versions() -> Iterator[str]:
    yield f"python {platform.python_version()}"
    for module in releases.MODULES:
        if copy := releases.installed(module):
            yield f"{module} {copy.version}{', CPU build' if copy.cpu_build else ''}, in {copy.folder}"
    for package in _OTHER_PACKAGES:
        if found := next(iter(metadata.distributions(name=package)), None):
            yield f"{package} {found.version}"
    if served := driver_cuda():
        yield f"NVIDIA driver: for CUDA up to {served[0]}.{served[1]}"


def _rows_after_a_step(config: TablesConfig, ranks: Ranks) -> torch.Tensor:
    schema = Schema((IdFeature("user", "ids", 8), IdFeature("item", "ids", 8)))
    engine = make_engine(Network(catalog.build(schema, FieldOptions(name="fm")), Binary()), config, ranks, batch=2)
    initialise(engine.shards(), engine.tables, seed=0)
    engine.set_table_rate(0.1)
    lengths = torch.ones(2, 2, dtype=torch.int32)
    list(engine.train(iter([Batch(torch.tensor([2, 3, 4, 5]), lengths, [2, 2], {LABEL: torch.tensor([0.0, 1.0])}, 2)])))
    return next(shard.tensor for shard in engine.shards() if shard.part == WEIGHTS)

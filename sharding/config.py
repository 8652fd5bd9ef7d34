"""The `tables` section of the config."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from shardrec.models.options import Affects, Many, Section

Placement = Literal["table_wise", "row_wise", "column_wise", "table_row_wise", "replicated"]
Optimizer = Literal["rowwise_adagrad", "adagrad", "sgd", "adam"]

EPS = 1e-8
ADAM_BETAS = (0.9, 0.999)
CACHE_SHARE = 0.2


class TablesConfig(Section):
    backend: Annotated[Literal["auto", "sharded", "plain"], Affects.EXECUTION] = "auto"
    """`sharded` is TorchRec with fused kernels; `plain` is torch alone, in one process. `auto` is sharded wherever
    FBGEMM loads, but for tables of one column, such as `lr`'s, in one process on a CPU."""
    optimizer: Annotated[Optimizer, Affects.WEIGHTS] = "rowwise_adagrad"
    """Fused `adam` needs CUDA."""
    lr: PositiveFloat | None = None
    """Peak learning rate of the tables. By default the model chooses."""
    regularisation: NonNegativeFloat | None = None
    """Strength of mini-batch-aware L2. By default it follows from the model and the size of the data."""
    dtype: Literal["fp32", "fp16"] = "fp32"
    """How weights are stored. Optimizer state is always fp32."""
    placement: Annotated[dict[str, Placement], Affects.EXECUTION] = {}
    """Placements by table name, or `*` for all others. The planner chooses the rest."""
    host_memory: Annotated[Many[str], Affects.EXECUTION] = []
    """Tables to keep in host memory, with their most recently used rows cached on the GPU. Needs CUDA."""
    cache_share: Annotated[float | None, Field(gt=0, lt=1), Affects.EXECUTION] = None
    """The share of those tables' rows that the cache holds. The default is 0.2."""
    exchange: Annotated[Literal["fp32", "fp16", "bf16"], Affects.EXECUTION] = "fp32"
    """Precision in which looked-up rows and their gradients travel between ranks. `bf16` needs CUDA."""

    @model_validator(mode="after")
    def _check(self) -> "TablesConfig":
        if self.cache_share and not self.host_memory:
            raise ValueError('"cache_share" has no effect without "host_memory"')
        return self

    def kernel(self, table: str) -> str:
        """As TorchRec names it."""
        return "fused_uvm_caching" if table in self.host_memory else "fused"

    def for_inference(self, device: str) -> "TablesConfig":
        """SGD keeps no state, which is all that inference wants of an optimizer."""
        no_cache: dict[str, object] = {} if device == "cuda" else {"host_memory": [], "cache_share": None}
        return self.model_copy(update={"optimizer": "sgd", "exchange": "fp32", **no_cache})

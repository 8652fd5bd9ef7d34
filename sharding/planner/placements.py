"""Which placements the planner may give a table. Each of them makes the plain back end's updates."""

from collections.abc import Collection

from shardrec.models.errors import UserError, nearest
from shardrec.models.inputs import Table
from shardrec.sharding.cluster import Cluster
from shardrec.sharding.config import TablesConfig
from shardrec.sharding.planner.memory import shard_memory

_WORTH_SPLITTING = 1 / 16
"""The share of a rank's memory below which a table stays whole. Every further kind of placement adds exchanges to
each step, and a row-wise table sends as many pooled rows from each rank as a whole one does from one."""

_WIDEST_ON_CUDA = 2048


def check_settings(config: TablesConfig, tables: Collection[str], mapped: Collection[str], cluster: Cluster) -> None:
    """Refuses what these ranks cannot do. `mapped` names the zero-collision tables."""
    for key, names in (("placement", config.placement.keys() - {"*"}), ("host_memory", set(config.host_memory))):
        for name in sorted(names - set(tables)):
            raise UserError(f'tables.{key}: there is no table "{name}".{nearest(name, tables)}')
    for name in sorted(set(config.host_memory) & set(mapped)):
        raise UserError(f'tables.host_memory: "{name}" uses zero-collision hashing, which would bypass the cache.')
    if config.exchange != "fp32" and cluster.ranks == 1:
        raise UserError(f"tables.exchange={config.exchange} has no effect on one rank, which exchanges nothing.")
    if cluster.device == "cuda":
        return
    if config.optimizer == "adam":
        raise UserError("tables.optimizer=adam has a fused kernel only on CUDA. Use adagrad or rowwise_adagrad.")
    if config.host_memory:
        raise UserError("tables.host_memory needs a GPU for its cache. On the CPU every table is in host memory.")
    if config.exchange == "bf16":
        raise UserError("tables.exchange=bf16 needs GPUs: TorchRec does not send bf16 between CPU ranks. Use fp16.")


def offered(
    table: Table, pooled: bool, mapped: bool, config: TablesConfig, cluster: Cluster, room: int, busy: bool
) -> list[str]:
    """`room` is one rank's memory for tables. A `busy` table is read too much to stay whole, however small it is."""
    obstacles = {
        "table_wise": None,
        "row_wise": _too_short(table, cluster.ranks, 3 if mapped else 1),  # A map keeps two for itself.
        "table_row_wise": _too_short(table, cluster.ranks_per_host) if pooled else "its lookups are not pooled",
        "column_wise": "rowwise_adagrad keeps one accumulator for the whole row; use tables.optimizer=adagrad"
        if config.optimizer == "rowwise_adagrad"
        else None,
    }
    if cluster.device == "cuda" and table.kernel_width > _WIDEST_ON_CUDA:
        wide = f"its rows hold {table.kernel_width:,} values, and the CUDA kernels take at most {_WIDEST_ON_CUDA:,}"
        if mapped or obstacles["column_wise"] or _asked(table, config) != "column_wise":
            raise UserError(f'table "{table.name}": {wide}. Narrow it, or place it column_wise with adagrad or sgd.')
    if mapped:
        if obstacles["row_wise"]:
            raise UserError(f'"{table.name}" is too small for zero-collision hashing: {obstacles["row_wise"]}.')
        obstacles = dict.fromkeys(obstacles, "zero-collision tables are always row_wise") | {"row_wise": None}
    if asked := _asked(table, config):
        if obstacles[asked]:
            raise UserError(f'tables.placement: "{table.name}" cannot be {asked}: {obstacles[asked]}.')
        return [asked]
    size = shard_memory(table.rows, table.kernel_width, config).device
    if not mapped and not busy and (cluster.ranks == 1 or size < _WORTH_SPLITTING * room):
        return ["table_wise"]
    if 1 in (cluster.hosts, cluster.ranks_per_host):  # It would be row_wise or table_wise by another name.
        del obstacles["table_row_wise"]
    return [placement for placement, obstacle in obstacles.items() if not obstacle]


def column_block(table: Table, config: TablesConfig, cluster: Cluster, busy: bool) -> int | None:
    """TorchRec cuts blocks of 128 columns, which would leave a narrow table whole though it has to be split."""
    if not busy and _asked(table, config) != "column_wise":
        return None
    width = table.kernel_width
    return max((b for b in range(4, min(width // cluster.ranks, _WIDEST_ON_CUDA) + 1, 4) if width % b == 0), default=4)


def _asked(table: Table, config: TablesConfig) -> str | None:
    return config.placement.get(table.name, config.placement.get("*"))


def _too_short(table: Table, parts: int, least: int = 1) -> str | None:
    last = table.rows - -(-table.rows // parts) * (parts - 1)
    return f"its {table.rows} rows leave one of {parts} ranks with too few" if last < least else None

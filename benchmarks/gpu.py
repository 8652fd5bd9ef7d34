"""Training speed on one GPU, from Parquet and from memory, beside a stock TorchRec loop at the same precision.

    python benchmarks/gpu.py [--only deepfm,din] [--json FILE] [KEY=VALUE ...]

It needs 80 GB on the GPU and 10 GB of temporary disk. Without a GPU it runs at a small size, which checks the script
and measures nothing of use. Each workload has a process of its own, so one failure leaves the others' results. They are
set up and compiled side by side, and then timed one at a time.

With 'tables.placement.*=row_wise', the one rank takes the steps of a cluster's rank, and exchanges with itself.
"""

import argparse
import json
import multiprocessing
import operator
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from gpu_workloads import WORKLOADS, Workload, writers

from shardrec.launch import terminal
from shardrec.sharding.sharded.engine import ShardedEngine
from shardrec.trainer.bench import phases
from shardrec.trainer.bench.measure import PROFILED_STEPS, WARMUP_STEPS, Bench
from shardrec.trainer.config.loading import override
from shardrec.trainer.run import hardware

COLUMNS = {
    "stock": "stock loop",
    "parquet": "from Parquet",
    "memory": "from memory",
    "uncompiled_parquet": "uncompiled, from Parquet",
    "uncompiled_memory": "uncompiled, from memory",
    "no_graph": "uncompiled, no graph",
    "reader": "reader alone",
}
_SECONDS = 0.3
"""Of each of the three timings from memory. Their median counts."""
_PATIENCE = 900


def step_ms(bench: Bench, run: Callable[[int], object]) -> float:
    run(WARMUP_STEPS)
    steps = max(2, min(500, round(_SECONDS * WARMUP_STEPS / bench.timed(lambda: run(WARMUP_STEPS))[0])))
    steps = steps if bench.ranks.device.type == "cuda" else 2
    return 1000 * sorted(bench.timed(lambda: run(steps))[0] for _ in range(3))[1] / steps


def measure(bench: Bench, workload: Workload) -> dict[str, Any]:
    engine, epoch = bench.engine, workload.data.rows // workload.batch
    assert isinstance(engine, ShardedEngine)
    batches = bench.read(20, keep=True)[1]

    def from_memory(steps: int) -> None:
        for _ in engine.train(islice(cycle(batches), steps)):
            pass

    def from_parquet() -> float:
        """The real loop through a whole epoch, with nothing read ahead at its start."""
        return 1000 * bench.timed(lambda: bench.loop(epoch))[0] / epoch

    ms = {"reader": 1000 * bench.timed(lambda: bench.read(epoch))[0] / epoch}
    with torch.compiler.set_stance("force_eager"):
        graphed, engine.network.graphed = engine.network.graphed, False
        ms["no_graph"] = step_ms(bench, from_memory)
        engine.network.graphed = graphed
        engine.dense_step.reset()
        ms |= {"uncompiled_memory": step_ms(bench, from_memory), "uncompiled_parquet": from_parquet()}
    engine.dense_step.reset()
    ms |= {"memory": step_ms(bench, from_memory), "parquet": from_parquet()}

    stock = bench.stock(workload.stock)
    ms["stock"] = step_ms(bench, stock)
    losses = {"shardrec": next(engine.train(iter(batches))).losses["loss"].total.item(), "stock": stock(1).item()}
    if not all(loss < 10 for loss in losses.values()):
        raise FloatingPointError(f"training has diverged: {losses}")
    events = bench.profile().events()  # Last, since the profiler slows every later launch.
    on_gpu = bench.ranks.device.type == "cuda"
    kernels = {name: ms / PROFILED_STEPS for name, ms in phases.kernels(events).most_common()}
    return {
        "hardware": hardware.describe_device(bench.ranks.device),
        "threads": bench.threads,
        "precision": "bf16" if engine.network.bf16 else "fp32",
        "batch_size": workload.batch,
        "table_rows": sum(table.rows for table in engine.tables),
        "step_ms": ms,
        "losses": losses,
        "split": phases.split(events, on_gpu),
        "kernel_ms": kernels,
    }


def serve(workload: Workload, folder: Path, overrides: Sequence[str], parent: Connection) -> None:
    """Answers once when it is set up, and once more, after the word to go, with its report."""
    terminal.set_up(level=40)
    try:
        start = time.perf_counter()
        bench = Bench(override(workload.config(folder), dict(word.split("=", 1) for word in overrides)))
        setup = {"setup_seconds": time.perf_counter() - start}
        setup["compile_seconds"], _ = bench.timed(lambda: bench.loop(WARMUP_STEPS))
        torch.cuda.empty_cache()
        parent.send({})
        parent.recv()
        start = time.perf_counter()
        parent.send(measure(bench, workload) | setup | {"seconds": time.perf_counter() - start})
    except Exception:
        parent.send({"failure": traceback.format_exc()})
    terminal.exit_now(0)


def run_together(workloads: dict[str, Workload], folder: Path, overrides: Sequence[str]) -> dict[str, dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, {}
    for name, workload in workloads.items():
        pipes[name], theirs = context.Pipe()
        processes[name] = context.Process(target=serve, args=(workload, folder, overrides, theirs))
        processes[name].start()
        theirs.close()

    def answer(name: str) -> dict[str, Any]:
        try:
            return pipes[name].recv() if pipes[name].poll(_PATIENCE) else {"failure": f"no answer in {_PATIENCE} s"}
        except EOFError:
            return {"failure": "its process died"}

    reports = {name: answer(name) for name in workloads}
    for name, process in processes.items():
        if not reports[name]:
            pipes[name].send("go")
            reports[name] = answer(name)
        process.kill()
        process.join()
        print(describe(name, reports[name]), file=sys.stderr, flush=True)
    return reports


def describe(name: str, report: dict[str, Any]) -> str:
    if "failure" in report:
        return f"{name} FAILED: {report['failure']}"
    busy = sum(report["kernel_ms"].values())
    lines = [
        "{name}: batch {batch_size:,}, {table_rows:,} table rows, {precision}, {hardware}, {threads} threads; "
        "set up in {setup_seconds:.0f} s, compiled in {compile_seconds:.0f} s, timed in {seconds:.0f} s".format(
            name=name, **report
        ),
        "  ms a step: " + ", ".join(f"{COLUMNS[key]} {ms:.2f}" for key, ms in report["step_ms"].items()),
        "  " + ", ".join(f"{phase.replace('_', ' ')} {share:.0%}" for phase, share in report["split"].items() if share),
    ]
    if busy:
        lines.append(f"  the GPU works for {busy:.2f} ms of a step, most of all in:")
        lines += [f"    {ms:.2f} {kernel[:100]}" for kernel, ms in islice(report["kernel_ms"].items(), 3)]
    return "\n".join(lines)


def table(reports: dict[str, dict[str, Any]]) -> str:
    titles = ["ms a step", *COLUMNS.values(), "M examples/s from Parquet", "to stock: from Parquet", "from memory"]
    rows = [titles, ["---"] * len(titles)]
    for name, report in reports.items():
        if ms := report.get("step_ms"):
            ratios = (
                report["batch_size"] / 1000 / ms["parquet"],
                ms["stock"] / ms["parquet"],
                ms["stock"] / ms["memory"],
            )
            rows.append([name, *(f"{figure:.2f}" for figure in (*map(ms.get, COLUMNS), *ratios))])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--only", default=",".join(WORKLOADS), help="of %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure here")
    arguments = parser.parse_args()
    if unknown := set(arguments.only.split(",")) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)}")
    chosen = {name: WORKLOADS[name] for name in arguments.only.split(",")}
    if not torch.cuda.is_available():
        print("There is no GPU, so every workload runs at a small size.", file=sys.stderr)
        chosen = {name: workload.small() for name, workload in chosen.items()}
    waves = [{name: workload for name, workload in chosen.items() if not workload.alone}]
    waves += [{name: workload} for name, workload in chosen.items() if workload.alone]
    reports: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory(prefix="shardrec-gpu-") as scratch:
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
            sets = {workload.data.name: workload.data for workload in chosen.values()}.values()
            list(pool.map(operator.call, [write for data in sets for write in writers(data, Path(scratch))]))
        for wave in waves:
            reports |= run_together(wave, Path(scratch), arguments.overrides)
            if arguments.json:
                arguments.json.write_text(json.dumps(reports, indent=1))
    print(table(reports))
    if failed := [name for name, report in reports.items() if "failure" in report]:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

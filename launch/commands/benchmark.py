"""plan, bench and generate."""

import json
import logging
from typing import Annotated, Any, Literal

import typer

from shardrec.launch import api
from shardrec.launch.commands.arguments import AsJson, ConfigWords
from shardrec.launch.terminal import is_leader
from shardrec.models.errors import UserError

app = typer.Typer()

_GENERATED = "Generated data"


@app.command()
def plan(
    words: ConfigWords = None,
    cluster: Annotated[str, typer.Option(metavar="HOSTSxRANKS", help="Hosts, and GPUs or ranks on each.")] = "1x1",
    gpu: Annotated[
        str | None,
        typer.Option(help="A GPU's name, such as h100, or its memory in GiB. Without it, ranks use the CPU."),
    ] = None,
    host_memory: Annotated[
        float | None, typer.Option(help="GiB on each host. By default 128 for each GPU, or else this machine's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show where tables would live on a cluster, each rank's memory and traffic, and a step's time. Needs no GPU."""
    found = api.plan(*words or (), cluster=cluster, gpu=gpu, host_memory=host_memory)
    typer.echo(json.dumps(found.as_json()) if as_json else found.describe(every_table=True))


@app.command()
def bench(
    words: ConfigWords = None,
    ranks: Annotated[str, typer.Option(metavar="N,...", help="Processes on this machine; several for a sweep.")] = "1",
    models: Annotated[str, typer.Option(metavar="NAME,...", help="Models to sweep.")] = "",
    batch_sizes: Annotated[str, typer.Option(metavar="N,...", help="Global batch sizes to sweep.")] = "",
    steps: Annotated[int, typer.Option(min=2, help="Timed steps in each run.")] = 64,
    only: Annotated[Literal["reader", "dense"] | None, typer.Option(help="Time one part alone.")] = None,
    trace: Annotated[str | None, typer.Option(metavar="FILE", help="Write a profiler trace for Perfetto.")] = None,
    as_json: AsJson = False,
    tables: Annotated[int | None, typer.Option(min=1, help="Id columns (26).", rich_help_panel=_GENERATED)] = None,
    table_rows: Annotated[
        int | None, typer.Option(min=1, help="Rows in all (2.4M).", rich_help_panel=_GENERATED)
    ] = None,
    text_ids: Annotated[
        bool, typer.Option("--text-ids", help="Strings, not integers.", rich_help_panel=_GENERATED)
    ] = False,
) -> None:
    """Time the real training loop, on your data or on generated data. Nothing is saved."""
    logging.getLogger("shardrec").setLevel(logging.WARNING if is_leader() else logging.ERROR)
    shape: dict[str, Any] = {"tables": tables, "table_rows": table_rows, "text_ids": text_ids}
    shape = {key: value for key, value in shape.items() if value}
    reports = []
    for report in api.bench(
        *words or (),
        models=[name.strip() for name in models.split(",") if name.strip()],
        batch_sizes=_counts("--batch-sizes", batch_sizes),
        ranks=_counts("--ranks", ranks) or [1],
        steps=steps,
        only=only,
        trace=trace,
        **shape,
    ):
        reports.append(report)
        if is_leader() and not as_json:
            typer.echo(_describe(report))
    if is_leader() and as_json:
        typer.echo(json.dumps(reports[0] if len(reports) == 1 else reports))


@app.command()
def generate(
    out: Annotated[str, typer.Argument(help="A new folder.", show_default=False)],
    rows: Annotated[
        int, typer.Option(min=10, help="Training rows. Validation and test get a tenth as many.")
    ] = 1_000_000,
    ids: Annotated[int, typer.Option(min=1, help="Distinct ids, over the 26 id columns.")] = 20_000,
    seed: Annotated[int, typer.Option(min=0, help="Another seed gives another true model.")] = 0,
) -> None:
    """Write a Criteo-shaped click log with a known true model, as OUT/train, OUT/valid and OUT/test."""
    api.generate(out, rows, ids, seed)
    typer.echo(f"Wrote {rows:,} training rows to {out}", err=True)


def _counts(option: str, text: str) -> list[int]:
    words = [word.strip() for word in text.split(",") if word.strip()]
    if not all(word.isdecimal() and int(word) for word in words):
        raise UserError(f'{option} takes positive whole numbers with commas between them, not "{text}".')
    return list(map(int, words))


def _describe(report: dict[str, Any]) -> str:
    part = "" if report["part"] == "loop" else f" ({report['part']} alone)"
    gpu = report.get("peak_gpu_memory_bytes")
    on_gpu = f", and {gpu / 2**30:.2f} GiB on the GPU" if gpu else ""
    lines = [
        f"{report['model']}{part}: {report['examples_per_second']:,.0f} examples/s",
        "  batch {batch_size:,}, ranks {ranks}, threads {threads}, {hardware}, {precision}, ".format(**report)
        + ("compiled" if report["compiled"] else "eager"),
        f"  peak memory {report['peak_memory_bytes'] / 2**30:.2f} GiB{on_gpu}",
        f"  not counted: {report['setup_seconds']:.1f} s of set-up, "
        f"{report.get('warmup_seconds', 0):.1f} s of warm-up and compilation",
    ]
    if rate := report["all_to_all_bytes_per_second"]:
        lines.append(f"  all-to-all at the start: {rate / 1e9:,.2f} GB/s from each rank")
    if "split" in report:
        lines.append("  step " + ", ".join(f"{name} {ms:.1f} ms" for name, ms in report["step_ms"].items()))
        lines.append(
            "  " + ", ".join(f"{name.replace('_', ' ')} {share:.0%}" for name, share in report["split"].items())
        )
    if "ratio_to_stock" in report:
        lines.append(
            "  {ratio_to_stock:.2f}x a stock TorchRec loop fed from memory in {precision} "
            "({stock_examples_per_second:,.0f} examples/s)".format(**report)
        )
    return "\n".join(lines)

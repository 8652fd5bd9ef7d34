"""Splits a profiled step by the labels that FBGEMM and the back ends give their work."""

import re
from collections import Counter
from typing import Any

_PHASES = {
    "id_exchange": r"\[ids\]",
    "lookup": r"\[lookup\]",
    "vector_exchange": r"\[rows\]",
    "table_update": r"Split(NoBag)?LookupFunction|split_embedding_backward|\[table update\]",
    "optimizer": r"aten::_fused_adam_",
}


def split(events: Any, on_gpu: bool) -> dict[str, float]:
    """Each phase's share of the work in `events`. What no label claims is dense work."""
    totals: Counter[str] = Counter()
    pending = [event for event in events if event.cpu_parent is None and event.device_type.name == "CPU"]
    for event in pending:
        if event.is_async or event.name.startswith(("gloo:", "nccl:")):
            continue
        phase = next((phase for phase, label in _PHASES.items() if re.search(label, event.name)), None)
        if phase:
            totals[phase] += event.device_time_total if on_gpu else event.cpu_time_total
        else:
            totals["dense"] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
            pending += event.cpu_children
    if on_gpu:  # The kernels of a CUDA graph belong to no operator.
        totals["dense"] = max(totals["dense"], round(1000 * kernels(events).total()) - totals.total() + totals["dense"])
    return {phase: totals[phase] / (totals.total() or 1) for phase in ("dense", *_PHASES)}


def kernels(events: Any) -> Counter[str]:
    """The milliseconds that the GPU spent in each kernel or copy."""
    totals: Counter[str] = Counter()
    for event in events:
        if event.device_type.name == "CUDA" and not event.is_user_annotation:
            totals[event.name] += event.device_time_total / 1000
    return totals

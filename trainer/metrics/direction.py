"""Which values of a metric are the better ones."""

COUNTS = ("rows", "groups", "groups_skipped")
"""These are reported beside the metrics, and describe the data and not the model."""
_LOWER_IS_BETTER = ("logloss", "ne", "rmse", "mae", "loss")


def cost(metric: str, value: float) -> float:
    """The value on a scale where lower is better."""
    if metric == "calibration":
        return abs(value - 1)
    return value if metric in _LOWER_IS_BETTER else -value

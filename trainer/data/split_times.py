"""Where a split by time cuts."""

import pyarrow as pa
import pyarrow.compute as pc

from shardrec.models.errors import UserError

Time = int | float


def as_number(times: pa.Array) -> pa.Array:
    """Whole numbers stay whole: a double cannot tell one nanosecond from the next."""
    if pa.types.is_temporal(times.type):
        return times.view(pa.int32() if times.type.bit_width == 32 else pa.int64())
    return times if pa.types.is_integer(times.type) else times.cast(pa.float64(), safe=False)


def split_starts(valid_from: str | None, test_from: str | None, kind: pa.DataType) -> tuple[Time | None, Time | None]:
    """The two options, as `as_number` gives times of that type. One without an offset is in the type's zone."""
    first, last = (_time_of(text, kind) if text else None for text in (valid_from, test_from))
    if first is not None and last is not None and first >= last:
        raise UserError("--valid-from must be earlier than --test-from.")
    return first, last


def _time_of(text: str, kind: pa.DataType) -> Time:
    written = pa.array([text])
    try:
        if getattr(kind, "tz", None) and not pc.match_substring_regex(written, r":.*[Z+-]")[0].as_py():
            written = pc.assume_timezone(written.cast(pa.timestamp(kind.unit)), kind.tz)
        return as_number(written.cast(kind))[0].as_py()
    except pa.ArrowException:
        wanted = "a time such as 2024-01-31" if pa.types.is_temporal(kind) else "a number"
        raise UserError(f'a split cannot start at "{text}": the times are {kind}, so it needs {wanted}.') from None

"""Gives the columns of all sources one schema, and converts blocks to it."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardrec.models.errors import UserError, nearest
from shardrec.trainer.config.command_settings import flag
from shardrec.trainer.convert import formats, lists
from shardrec.trainer.convert.column_types import ColumnType, Place, has_decimal_commas
from shardrec.trainer.convert.labels import Labels
from shardrec.trainer.convert.like import Like, with_separator
from shardrec.trainer.convert.reading import Sources
from shardrec.trainer.convert.settings import Settings
from shardrec.trainer.convert.sources import Block, quoted

_TEXT_LISTS = pa.list_(pa.string())


class Columns:
    """Reads the sources once, unless their types are known.

    Decimal commas are found in the first block, and a column's lists in the first block where it has values.
    """

    def __init__(self, sources: Sources, settings: Settings) -> None:
        self.format, self.settings = sources.format, settings
        self.labels = Labels(settings) if settings.positive else None
        self.columns: dict[str, ColumnType] = {}
        self.like = Like(settings)
        self.lists = self.like.lists | settings.lists
        """The columns that are known to hold lists."""
        self.listed = set(self.like.lists)
        self.separators = {name: separator for name, separator in self.lists.items() if separator}
        self.judged = {*settings.text, *settings.numbers, *settings.drop, settings.label, *self.separators}
        self.judged |= self.like.texts - self.listed
        self.names: dict[str, None] = {}
        for _, block in sources.read():
            texts = self._first_values(block)
            if not self.names and any(layout.delimiter == ";" for layout in sources.layouts.values()):
                self._find_decimal_mark(texts)
            self._find_lists(texts)
            self.names |= dict.fromkeys(block.columns)
            self._observe(block)
            if self.format in formats.TYPES or (self.format == "parquet" and not self._retypes()):
                break
        if not self.names:
            raise UserError(f"{', '.join(sources.addresses[''])}: there are no rows to convert.")
        self._require_named_columns()
        for column in self.columns.values():
            column.settle()
        self.schema = pa.schema(
            with_separator(pa.field(name, self._type(name)), self.separators.get(name))
            for name in self.names
            if name not in settings.drop
        )
        if not self.schema.names:
            raise UserError("--drop leaves no column.")

    def convert(self, block: Block, names: Iterable[str]) -> Block:
        converted = {}
        for name in names:
            if name not in block.columns:
                if self.format == "parquet":
                    raise UserError(f"{block.source}: there is no column {quoted(name)}.")
                converted[name] = pa.repeat(
                    pa.scalar([] if name in self.listed else None, self._type(name)), len(block)
                )
            elif self.labels and name == self.settings.label:
                converted[name] = self.labels.convert(self._present(block.columns[name]), block)
            elif not self._is_written(name, block.columns[name]):
                converted[name] = self._kept(name, block)
            else:
                cells, offsets, place = self._cells(name, block)
                values = self.columns[name].convert(cells, place)
                converted[name] = values if offsets is None else pa.ListArray.from_arrays(offsets, values)
        return Block(converted, block.source, block.lines, block.unit)

    def texts(self) -> set[str]:
        """The columns whose spelling counts."""
        label = {self.settings.label} if self.labels else set()
        return label | {name for name, column in self.columns.items() if column.type == pa.string()}

    def _first_values(self, block: Block) -> dict[str, pa.Array]:
        """The columns of text that have had no value before this block."""
        fresh = {name: cells for name, cells in block.columns.items() if name not in self.judged}
        texts = {name: self._present(cells).drop_null() for name, cells in fresh.items() if cells.type == pa.string()}
        self.judged.update(name for name, cells in texts.items() if len(cells))
        return {name: cells for name, cells in texts.items() if len(cells) or name in self.lists}

    def _find_decimal_mark(self, texts: dict[str, pa.Array]) -> None:
        numbers = (cells for name, cells in texts.items() if name not in self.lists)
        if not self.settings.decimal and any(map(has_decimal_commas, numbers)):
            self.settings = self.settings.model_copy(update={"decimal": ","})

    def _find_lists(self, texts: dict[str, pa.Array]) -> None:
        for name, cells in texts.items():
            certain = name in self.lists
            guess = self.format in ("csv", "tsv") and name != self.settings.by_time
            if (certain or guess) and (mark := lists.find_separator(cells, certain)):
                self.separators[name] = mark

    def _observe(self, block: Block) -> None:
        for name, array in block.columns.items():
            if name in self.settings.drop or (self.labels and name == self.settings.label):
                continue
            if name not in self.columns:
                known = formats.TYPES.get(self.format, {}).get(name)
                if name in self.settings.text or name in self.like.texts or formats.holds_only_ids(self.format, name):
                    known = pa.string()
                written = self._is_written(name, array)
                self.columns[name] = ColumnType(name, self.settings, known if written else known or array.type)
            if self._is_written(name, array):
                if name in self.separators or array.type == _TEXT_LISTS:
                    self.listed.add(name)
                cells, _, place = self._cells(name, block)
                self.columns[name].observe(cells, place)

    def _is_written(self, name: str, array: pa.Array) -> bool:
        """Whether the column is text that stands for values. Parquet's text is text, unless the user says otherwise."""
        if self.format == "parquet":
            return array.type == pa.string() and name in self._retypes()
        return array.type in (pa.string(), _TEXT_LISTS)

    def _retypes(self) -> set[str]:
        return {*self.settings.numbers, *self.settings.lists, *filter(None, [self.settings.by_time])}

    def _kept(self, name: str, block: Block) -> pa.Array:
        array, kind = self._present(block.columns[name]), self.schema.field(name).type
        try:
            return array.cast(kind)
        except pa.ArrowException as error:
            raise UserError(f"{block.source}: column {quoted(name)} cannot become {kind}: {error}") from error

    def _cells(self, name: str, block: Block) -> tuple[pa.Array, pa.Array | None, Place]:
        """The column's values end to end, its offsets if it holds lists, and the way from a value to its line."""
        array = self._present(block.columns[name])
        if name not in self.listed:
            return array, None, block.place
        if array.type == pa.string() and name in self.separators:
            array = lists.split(name, array, self.separators[name], block)
        elif array.type == pa.string():  # JSON may write a list of one as the item alone.
            array = pa.ListArray.from_arrays(np.append(0, np.cumsum(array.is_valid())), array.drop_null())
        offsets = array.offsets.to_numpy()
        return (
            self._present(array.values),
            array.offsets,
            lambda item: block.place(int(np.searchsorted(offsets, item, side="right")) - 1),
        )

    def _present(self, cells: pa.Array) -> pa.Array:
        if not self.settings.missing or cells.type != pa.string():
            return cells
        return pc.if_else(pc.is_in(cells, pa.array(self.settings.missing)), None, cells)

    def _type(self, name: str) -> pa.DataType:
        if name not in self.columns:
            return pa.int64()
        return pa.list_(self.columns[name].type) if name in self.listed else self.columns[name].type

    def _require_named_columns(self) -> None:
        settings = self.settings
        named = {key: list(getattr(settings, key)) for key in ("drop", "text", "numbers", "lists")}
        named["by_time"] = list(filter(None, [settings.by_time]))
        named["label"] = [settings.label] if self.labels or "label" in settings.model_fields_set else []
        for key, names in named.items():
            known = [name for name in self.names if key == "drop" or name not in settings.drop]
            for name in names:
                if name not in known:
                    raise UserError(f"{flag(key)}: there is no column {quoted(name)}.{nearest(name, known)}")

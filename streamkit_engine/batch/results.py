"""`Batch`: the rows that `map` and `run_batch` give."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any, Literal, overload

from ..agents.answers import Output
from ..errors import ConfigError
from .extras import frames_library
from .inputs.datasets import Dataset, Frame
from .outputs.arrow import Tables
from .outputs.shape import Fields, Shape
from .report import Report, Totals
from .spool import Spool

_LIBRARIES = ("pandas", "polars", "pyarrow")
_ONLY_IF_SET = ("reasoning", "tool_calls", "refusal", "stitched", "sources", "unknown_outcomes", "logprobs")


class Batch(Sequence[dict[str, Any]]):
    """A job's rows in the input's order, as the dicts that `streamkit run` writes.

    A row that failed is there too, with `status` set to `error`. `str()` gives the summary.
    """

    def __init__(
        self,
        spool: Spool[Fields],
        shape: Shape,
        report: Report,
        output: Output | None,
        dataset: Dataset | None,
        per_row: int,
    ) -> None:
        self._spool, self._shape, self._report = spool, shape, report
        self._output, self._dataset, self._per_row = output, dataset, per_row

    def __len__(self) -> int:
        return len(self._spool)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (row for page in self._spool.pages() for row in page)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        chosen = range(len(self))[index]
        return self._spool.at(chosen) if isinstance(chosen, int) else list(map(self._spool.at, chosen))

    def __str__(self) -> str:
        causes = [
            f"  {count:,} like row {id!r}: {why[:300]!r}" for why, (id, count) in self.totals.causes.items()
        ]
        return "\n".join([*self._report.summary(), *causes])

    def __repr__(self) -> str:
        return f"<Batch: {self._report.summary()[0]}>"

    @property
    def totals(self) -> Totals:
        """The summary's figures, such as `done`, `failed`, `empty` and `cost`."""
        return self._report.totals

    @property
    def failures(self) -> list[dict[str, Any]]:
        """The rows that are not done."""
        return [row for row in self if row["status"] != "done"]

    @property
    def outputs(self) -> list[Any]:
        """Each row's validated answer, as an object of the `output_type`. None for a row that has none."""
        if "output" not in self._shape.ours:
            raise ConfigError("this job has no output_type or schema; its answers are each row's `text`")
        values = [row.get("output") for row in self]
        output = self._output
        return [each if each is None or output is None else output.typed(each) for each in values]

    def to_frame(self, library: Literal["pandas", "polars", "pyarrow"] | None = None) -> Any:
        """The input's columns, with their types, and then the results. It needs the `frames` extra.

        Each field of a validated answer has a column, such as `output.label`. An input column that has the
        name of one of ours is renamed: `text` becomes `input_text`.

        Args:
            library: The kind of frame. By default it is the input's own kind, with its index; for other
                inputs, the first of pandas, polars and pyarrow that is installed.
        """
        if library not in (None, *_LIBRARIES):
            raise ConfigError(f"library must be one of {', '.join(_LIBRARIES)}; got {library!r}")
        narwhals, shape, source = frames_library("narwhals", "to_frame"), self._shape, self._dataset
        used = {name for row in self for name in _ONLY_IF_SET if row.get(name)}
        ours = [name for name in shape.ours[1:] if name in used or name not in _ONLY_IF_SET]
        if isinstance(source, Frame) and library in (None, str(source.frame.implementation)):
            frame = self._beside_input(source, ours, narwhals)
            return (
                frame
                if library or source.hugging_face is None
                else self._as_data_set(frame, source.hugging_face)
            )
        known = source.arrow_types() if source else {}
        table = Tables(self._spool, shape, ["id", *shape.carried, *ours], known).whole()
        return _converted(table, library or next(filter(find_spec, _LIBRARIES)))

    def _as_data_set(self, table: Any, original: Any) -> Any:
        """With the input's features, such as the names of its classes, which Arrow's types do not hold."""
        features = type(original.features).from_arrow_schema(table.schema.remove_metadata())
        features.update({self._shape.names.get(name, name): each for name, each in original.features.items()})
        return type(original)(table, info=type(original.info)(features=features))

    def _beside_input(self, source: Frame, ours: list[str], narwhals: Any) -> Any:
        """The input's own columns are used, since no trip through Python values keeps every type."""
        frame, names = source.frame[: len(self) // self._per_row], self._shape.names
        if self._per_row > 1:
            frame = frame[[number // self._per_row for number in range(len(self))]]
        frame = frame.rename({name: names[name] for name in frame.columns if names.get(name, name) != name})
        if "id" not in source.names:
            ours = ["id", *ours]
        table = Tables(self._spool, self._shape, ours, {}).whole()
        results = narwhals.from_native(_converted(table, str(frame.implementation)))
        return frame.with_columns(*results.iter_columns()).to_native()


def _converted(table: Any, library: str) -> Any:
    if library == "pyarrow":
        return table
    if library == "polars":
        return frames_library("polars", "a polars frame").from_arrow(table)
    pandas, arrow = (frames_library(name, "a pandas frame") for name in ("pandas", "pyarrow"))
    # Left to itself, pandas turns whole numbers into fractions where one is missing.
    nullable = {arrow.int64(): pandas.Int64Dtype(), arrow.bool_(): pandas.BooleanDtype()}
    return table.to_pandas(types_mapper=nullable.get)

"""The rows of a job's output: our fields, and then the input's columns. Also the same rows as a table."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from ...agents.answers import Output
from ..cost import Cost, Pricing, requests_of
from ..items import Item, Model, Outcome
from ..result_row import output_row

_COLUMNS = (
    *("id", "status", "text", "reasoning", "tool_calls", "finish_reason", "input_tokens", "output_tokens"),
    *("attempts", "error", "model", "refusal", "stitched", "sources", "unknown_outcomes"),
    *("cost", "estimated_tokens", "endpoint", "logprobs"),
)
LATE = "other_columns"
_MOST_OUTPUT_COLUMNS = 1000

Fields = dict[str, Any]


class Line(NamedTuple):
    """One row of the output, with what it was made from."""

    fields: Fields
    item: Item
    outcome: Outcome
    cost: Cost | None


class _Carried(dict[str, str]):
    """Each input column's name in the output: `text` becomes `input_text`, so that both are kept."""

    def __init__(self, columns: Collection[str], ours: Iterable[str]) -> None:
        self._ours = frozenset(ours)
        super().__init__({column: column for column in columns if column not in self._ours})
        for column in columns:
            self[column]

    def __missing__(self, column: str) -> str:
        name, taken = column, self._ours.union(self.values())
        while name in taken:
            name = f"input_{name}"
        self[column] = name
        return name


def _properties(schema: Any) -> list[str]:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return list(properties) if isinstance(properties, dict) else []


class Shape:
    """`schemas` are those that rows ask for by their parameters, as far as they are known."""

    def __init__(
        self,
        columns: Collection[str],
        models: Sequence[Model],
        output: Output | None,
        schemas: Collection[Any],
        pricing: Pricing,
        *,
        sampled: bool,
    ) -> None:
        self._models, self._pricing, self._sampled = models, pricing, sampled
        described = [*([output.schema] if output and not output.wrapped else []), *schemas]
        names = list(dict.fromkeys(name for schema in described for name in _properties(schema)))
        self._properties = {f"output.{name}": name for name in names[:_MOST_OUTPUT_COLUMNS]}
        self.ours = [*_COLUMNS, *["sample"] * sampled, *["requested_model"] * (len(models) > 1)]
        """Our columns of a table."""
        if output or schemas:
            self.ours += ["output", *self._properties]
        self.names = _Carried(columns, [*self.ours, "usage", LATE])
        """Each input column's name in the output."""
        self.carried = [self.names[column] for column in columns]

    def line(self, item: Item, outcome: Outcome) -> Line:
        fields = output_row(item.row.id, outcome.status, outcome.attempts, outcome.state)
        records = requests_of(item, outcome)
        cost = self._pricing.cost(item, records, outcome.state.usage)
        fields["cost"] = cost and round(cost.total, 12)
        fields["endpoint"] = records[-1].endpoint if records else None
        read = written = 0
        for record in records:
            read += record.usage.unreported_input_tokens
            written += record.usage.unreported_tokens
        if read or written:
            fields["usage"] |= {"estimated_input_tokens": read, "estimated_output_tokens": written}
        if self._sampled:
            fields["sample"] = item.sample
        if len(self._models) > 1:
            fields["requested_model"] = self._models[item.model].name
            fields["model"] = fields["model"] or fields["requested_model"]
        if item.checked:
            fields.setdefault("output", None)
        for column, value in item.row.extra.items():
            name = self.names[column]
            while name in fields:  # a piped row has brought a schema that was not known at the start
                name = f"input_{name}"
            fields[name] = value
        return Line(fields, item, outcome, cost)

    def cells(self, fields: Fields) -> Fields:
        """A row as a table has it. A column that it lacks is empty."""
        cells = dict(fields)
        usage, error = cells.pop("usage"), cells["error"]
        cells["input_tokens"], cells["output_tokens"] = usage["input_tokens"], usage["output_tokens"]
        cells["estimated_tokens"] = usage.get("estimated_input_tokens", 0) + usage.get(
            "estimated_output_tokens", 0
        )
        cells["error"] = error and f"{error['type']}: {error['message']}"
        cells["tool_calls"] = cells["tool_calls"] or None
        if self._properties and type(output := cells.get("output")) is dict:
            cells |= {column: output.get(name) for column, name in self._properties.items()}
        return cells

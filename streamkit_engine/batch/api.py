"""`run_batch`: a job from Python. `SyncClient.map` is the same, with a view of its progress."""

import difflib
import inspect
import os
import re
import warnings
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from numbers import Integral, Real
from typing import Any, Literal, Self, TypedDict, overload

import anyio

from ..agents import Agent
from ..errors import Aborted, BudgetExceeded, ConfigError
from ..providers import Client
from ..queue import Budget
from ..runtime.json import snapshot
from ..runtime.tasks import task_group
from .estimate import Estimate
from .inputs import Rows
from .inputs.datasets import as_dataset
from .inputs.params import CONVERTERS
from .inputs.records import shown
from .inputs.template import read_template
from .job import BatchRun, Watcher
from .local import LocalRunner
from .options import Options
from .outputs.destinations import OutputFile, OutputStream, default_journal, open_output
from .outputs.formats import Format
from .outputs.shape import Fields
from .report import Progress, Report
from .results import Batch
from .scratch import Scratch
from .spool import Spool

Location = str | os.PathLike[str]
Price = Sequence[float]

_PROGRESS_EVERY = 0.2  # seconds
_SWITCHES = {"--keep-going": "keep_going=True", "--overwrite": "overwrite=True", "--template-file": "a Path"}
_OPTION = re.compile(r"(?<![\w'\"-])(?<!= or )--[a-z-]+")
_KINDS: dict[str, tuple[Any, str]] = {
    "template": (str | os.PathLike, "text with {columns}, or a Path"),
    "system": (str | list, "text"),
    "params": (Mapping, "a dict"),
    "tools": (Iterable, "a list"),
    "limit": (Integral, "a whole number"),
    "concurrency": (Integral, "a whole number"),
    "max_cost": (Real, "a number of dollars"),
    "budget": (Budget, "a Budget"),
}
_ADVICE = re.compile(r"(?<=[Pp]ass )--(send|carry|other-answers) (\w+)|(?<=or )--(carry) (\w+)")


class BatchOptions(TypedDict, total=False):
    """What `run_batch` and `SyncClient.map` both take; see `run_batch`."""

    template: str | os.PathLike[str] | None
    system: str | None
    params: Mapping[str, Any] | None
    output_type: Any
    tools: Iterable[Any]
    attach: str | Sequence[str]
    send: str | Sequence[str]
    carry: str | Sequence[str]
    keep_going: bool
    limit: int | None
    input_format: str | None
    samples: int | None
    redo: str | int | Iterable[str | int]
    store: Location | None
    other_answers: Literal["reuse", "redo"] | None
    output: Location | None
    output_format: str | None
    overwrite: bool
    concurrency: int | None
    budget: Budget | None
    price: Price | Mapping[str, Price] | None
    max_cost: float | None
    on_progress: Callable[[Progress], object] | None


@overload
async def run_batch(
    llm: Client | Agent | Sequence[Client | Agent],
    rows: Any,
    /,
    *,
    dry_run: Literal[False] = False,
    **options: Any,
) -> Batch: ...
@overload
async def run_batch(
    llm: Client | Agent | Sequence[Client | Agent], rows: Any, /, *, dry_run: Literal[True], **options: Any
) -> Estimate: ...
async def run_batch(
    llm: Client | Agent | Sequence[Client | Agent], rows: Any, /, *, dry_run: bool = False, **options: Any
) -> Batch | Estimate:
    """Run every row through a model, and return the results in the input's order.

    A row that fails is marked in the results, and a warning says how many did. An error that every request
    would meet, such as a bad key, is raised. Finished rows are not lost to an error or a cancellation: the
    same call carries on from them.

    Args:
        llm: A `Client` that has been entered, an `Agent` on one, or a list of them to ask each.
        rows: An iterable of prompts or dicts, a pandas, polars or Arrow frame, a Hugging Face data set, or
            the path of a file that `streamkit run` reads.
        dry_run: Send nothing, and return an `Estimate`.
        template: Builds each prompt from the row's `{columns}`. A `Path` names a file that holds it.
        system: The system prompt of rows that have none.
        output_type: A Python type, or a JSON Schema as a dict, that each answer must fit.
        tools: Functions that the model may call.
        attach: The columns that hold images or PDFs, as paths, URLs or bytes.
        send: Columns to send as parameters or as the system prompt, where that is not plain from their names.
        carry: Columns to only copy to the results, whatever their names.
        keep_going: Mark rows that cannot be sent as failed, rather than refuse the whole input.
        limit: Only the first so many rows.
        input_format: For a file whose name does not say.
        samples: How many answers to get for each row.
        redo: Ids and finish reasons of finished rows to ask for again.
        store: The path of a journal. With one, a later call or `streamkit run` reuses the answers.
        other_answers: `reuse` or `redo`, for stored answers that came from another address.
        output: Also write the rows to this file. The journal is then `OUTPUT.journal` by default.
        output_format: For an output whose name does not say.
        overwrite: Replace an output that this job did not write, or that holds more finished rows.
        concurrency: Rows at once, for each model. By default 64.
        budget: Limits on tokens, for each row and for this run.
        price: Dollars for a million tokens as `(input, output)`, or a dict of those by model.
        max_cost: Stop before this run spends more dollars than this. The rows that are left are `pending`.
        on_progress: Called with a `Progress` five times a second.
        params: Request parameters for every row. Any other keyword, such as `max_tokens`, is one too.
    """
    with Call(rows, options) as call:
        return await call.run(llm, dry_run=dry_run)


@contextmanager
def _in_pythons_words() -> Iterator[None]:
    """Messages name the command's options, which here are keywords."""
    try:
        yield
    except ConfigError as error:
        error.args = (_respelt(str(error)),)
        raise


def _respelt(message: str) -> str:
    def with_value(found: re.Match[str]) -> str:
        name, value = filter(None, found.groups())
        return f"{name.replace('-', '_')}={value!r}"

    def alone(found: re.Match[str]) -> str:
        name = found[0][2:].replace("-", "_")
        return _SWITCHES.get(found[0], f"`{name}`" if name in BatchOptions.__annotations__ else found[0])

    return _OPTION.sub(alone, _ADVICE.sub(with_value, message))


def _refuse_misplaced(params: Iterable[str]) -> None:
    """An unknown keyword goes to the provider, and some providers ignore what they do not know."""
    options = [*BatchOptions.__annotations__, "dry_run"]
    for name in params:
        if name in CONVERTERS:
            continue
        for owner in Client, Agent:
            if name in inspect.signature(owner).parameters:
                raise ConfigError(f"{name} is an option of the {owner.__name__}. To send it, use params=")
        meant = ["output_type"] if name == "schema" else difflib.get_close_matches(name, options, 1, 0.85)
        if meant:
            raise ConfigError(f"there is no option {name}; did you mean {meant[0]}? To send it, use params=")


def _refuse_unusable(given: Mapping[str, Any], path: str | None) -> None:
    if path == "-" or "://" in str(given.get("store")):
        raise ConfigError("standard input and Redis are for `streamkit run`; here, name a file")
    if isinstance(given.get("store"), bool):
        raise ConfigError("store is a journal's path; the provider's own goes in params={'store': ...}")
    for name, (kinds, words) in _KINDS.items():
        if name in given and not isinstance(given[name], kinds):
            raise ConfigError(f"{name} must be {words}; got {shown(given[name])}")
    if given.get("limit", 1) < 1:
        raise ConfigError(f"limit must be at least 1; got {given['limit']}")
    for name in "output_format", "overwrite":
        if given.get(name) and not given.get("output"):
            raise ConfigError(f"{name} has no effect without output=")
    if "input_format" in given and path is None:
        raise ConfigError("input_format has no effect unless the rows are a file's path")


def _several(given: Any) -> list[str]:
    return (
        [str(each) for each in given]
        if isinstance(given, Iterable) and not isinstance(given, str)
        else [str(given)]
    )


class Call(Watcher):
    """One call of `run_batch` or `map`. It is made in the caller's thread, and run on an event loop.

    Enter it in the function that the user called. Its scratch journal goes only once the rows are theirs.
    """

    def __init__(self, rows: Any, keywords: Mapping[str, Any]) -> None:
        params = {name: value for name, value in keywords.items() if name not in BatchOptions.__annotations__}
        given: Any = {
            name: value for name, value in keywords.items() if name not in params and value is not None
        }
        self._given: BatchOptions = given
        self._path = os.fspath(rows) if isinstance(rows, str | os.PathLike) else None
        _refuse_misplaced(params)
        _refuse_unusable(given, self._path)
        self._warnings: list[str] = []
        self._scratch: Scratch | None = None
        self._job: BatchRun | None = None
        self._abandoned = False
        self.on_progress = self._given.get("on_progress")
        self.report: Report | None = None
        with _in_pythons_words():
            self._read_options(rows, snapshot({**given.get("params", {}), **params}))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        returned = False
        try:
            for message in () if kind else self._warnings:
                warnings.warn(message, stacklevel=3)  # which raises, if the program has asked for that
            returned = not kind and self.report is not None and not self.report.unfinished
        finally:
            if self._scratch:
                self._scratch.release(keep=not returned)

    def _read_options(self, rows: Any, params: dict[str, Any]) -> None:
        given = self._given
        tools = list(given.get("tools", ()))
        self._tools = [each for each in tools if not isinstance(each, dict)]
        if declared := [each for each in tools if isinstance(each, dict)]:
            params["tools"] = declared
        template, price, limit = given.get("template"), given.get("price"), given.get("limit")
        template = read_template(template) if isinstance(template, os.PathLike) else template
        self._rows = Rows(
            self._path or as_dataset(rows, limit, template),
            format=given.get("input_format"),
            system=given.get("system"),
            template=template,
            params=params,
            limit=limit,
            send=_several(given.get("send", ())),
            carry=_several(given.get("carry", ())),
            attach=_several(given.get("attach", ())),
            keep_going=given.get("keep_going", False),
        )
        prices: Any = price if isinstance(price, Mapping) else {} if price is None else {None: price}
        self._options = Options(
            output_type=given.get("output_type"),
            samples=given.get("samples"),
            redo=_several(given.get("redo", ())),
            other_answers=given.get("other_answers"),
            concurrency=given.get("concurrency"),
            budget=given.get("budget") or Budget(),
            prices=prices,
            max_cost=given.get("max_cost"),
        )

    async def run(self, llm: Client | Agent | Sequence[Client | Agent], *, dry_run: bool) -> Batch | Estimate:
        async with AsyncExitStack() as stack:
            stack.enter_context(_in_pythons_words())
            asked = [await self._ready(each, stack) for each in (llm if isinstance(llm, Sequence) else [llm])]
            output, store = self._destinations(stack.enter_context(ExitStack()))
            runner, kept = LocalRunner(asked, self._options, keep_requests=bool(store)), Spool[Fields]()
            self._scratch = scratch = Scratch(runner.models)
            format = Format.of(output.name if output else None, self._given.get("output_format"))
            job = self._job = BatchRun(
                self._rows,
                runner,
                self._options,
                self,
                store=store or scratch.take,
                output=output,
                format=format,
                kept=kept,
            )
            if self._abandoned:
                job.abandon()
            if dry_run:
                return await job.estimate()
            self.report = report = await job.run()
            self._raise_if_stopped(report, len(asked))
        per_row = len(asked) * (self._options.samples or 1)
        return Batch(kept, job.shape, report, runner.output, self._rows.dataset, per_row)

    async def _ready(self, asked: Client | Agent, stack: AsyncExitStack) -> Client | Agent:
        if self._tools:
            asked = (
                asked.extended(self._tools, None) if isinstance(asked, Agent) else Agent(asked, self._tools)
            )
        if isinstance(asked, Agent) and not asked.ready:
            return await stack.enter_async_context(asked.extended([], None))
        return asked

    def _destinations(self, stack: ExitStack) -> tuple[OutputFile | OutputStream | None, str | None]:
        """The output, and the path of the journal."""
        given = self._given
        name, store = os.fspath(given.get("output") or ""), os.fspath(given.get("store") or "") or None
        output = open_output(name, self._path, store, given.get("overwrite", False), stack) if name else None
        return output, store or (default_journal(name) if isinstance(output, OutputFile) else None)

    def _raise_if_stopped(self, report: Report, models: int) -> None:
        """A limit that the user set is no error, nor is one model's failure if another has answered."""
        if report.cut_short:
            raise Aborted("the job was interrupted")
        error = report.failure or report.fatal
        goes_on = isinstance(error, BudgetExceeded) or (models > 1 and report.totals.done)
        if error and (report.failure or not goes_on):
            if report.totals.done or report.failure:
                error.add_note(self.how_to_carry_on())
            raise error
        totals = report.totals
        if error:
            self.notice(
                f"The job was stopped with {totals.pending + totals.failed:,} rows not done: {str(error)!r}"
            )
        if report.output == "kept":
            where = report.partial or "the journal"
            self.notice(f"The output holds more finished rows, so it was kept. This run's are in {where}")
        if totals.failed:
            why = next(iter(totals.causes))[:300]
            total = totals.done + totals.failed + totals.pending
            self.notice(f"{totals.failed:,} of {total:,} rows failed; see `failures`. The first: {why!r}")

    def how_to_carry_on(self) -> str:
        where = (
            f" They are in the journal {self._scratch.path}" if self._scratch and self._scratch.path else ""
        )
        return f"The finished rows are kept, and the same call carries on from them.{where}"

    def abandon(self) -> None:
        """Stop soon, and lose nothing. Call it on the event loop."""
        self._abandoned = True
        if self._job:
            self._job.abandon()

    def notice(self, message: str) -> None:
        self._warnings.append(_respelt(message))

    @asynccontextmanager
    async def watching(self, job: BatchRun) -> AsyncIterator[None]:
        async def tell(on_progress: Callable[[Progress], object]) -> None:
            while True:
                on_progress(job.progress())
                await anyio.sleep(_PROGRESS_EVERY)

        async with task_group() as tasks:
            if self.on_progress:
                tasks.start_soon(tell, self.on_progress)
            yield
            tasks.cancel_scope.cancel()
        if self.on_progress:
            self.on_progress(job.progress())

"""Validated output for those who run other people's requests: the rows of a batch, and a service's jobs."""

from collections.abc import Mapping
from typing import Any

from ..chunks import Done
from ..errors import ConfigError
from ..resume.source import Sink, Source
from ..runtime.json import snapshot
from .agent import Agent, AgentSource
from .answers import Check, Output, check_for
from .run import OUTPUT_RETRIES, Model, Prompt, Run, Task, accept
from .step_sink import ReplySink
from .steps import Step, store_step, stored_step

__all__ = ["Output", "checked_source", "checked_value"]


def checked_source(
    model: Model, prompt: Prompt, params: Mapping[str, Any], *, tool_data: Any = None
) -> Source:
    """As `model.source(prompt, **params)`, with an equal `request`, but done only if the answer fits.

    The schema is an agent's `output_type`, or any that `params` ask for. An invalid answer is asked for
    again. The valid one is the stream's whole text, and its JSON data is `Done.output`. A reply that calls
    tools which the caller is to run is not an answer, and ends the stream unchecked.

    Without a valid answer the stream fails with `InvalidOutput`. If the model refused, was filtered or ran
    out of tokens, that happens at once, and the error's `code` is the finish reason.

    `tool_data` is for an agent's tools. A `ConfigError` is raised for `params` that try to set it, and for
    a schema that cannot be used.
    """
    if "tool_data" in params:
        raise ConfigError("a request's parameters cannot set `tool_data`")
    if isinstance(model, Agent):
        return AgentSource(model, prompt, params, tool_data, must_fit=True)
    plain, check = model.source(prompt, **params), check_for(params)
    return plain if check is None else CheckedSource(plain, model, snapshot(prompt), dict(params), check)


def checked_value(text: str, params: Mapping[str, Any], output: Output | None = None) -> Any:
    """The JSON data of a stored answer, or None if neither `params` nor `output` asks for a schema.

    Raises a `ValueError` that says why the text does not fit. Pass `agent.output` for an agent's answer.
    """
    check = check_for(params, output)
    return check.read(text).value if check else None


class CheckedSource(Source):
    """Nearly every first answer is valid. It costs only the check, and is stored as a plain source's is.

    Any other first reply becomes step 1 of a run.
    """

    def __init__(
        self, plain: Source, llm: Model, prompt: Prompt, params: dict[str, Any], check: Check
    ) -> None:
        self.model = plain.model
        self._plain, self._llm, self._prompt, self._params, self._check = plain, llm, prompt, params, check

    @property
    def request(self) -> Any:
        return self._plain.request

    async def run(self, sink: Sink) -> None:
        def conclude(done: Done) -> None:
            if done.finish_reason != "stop" or sink.state.tool_calls or accept(sink, self._check, done):
                store_step(sink, 1, Step.of(sink.state, done, {}))

        if stored_step(sink.memo, 1) is None:
            await self._plain.run(ReplySink(sink, conclude))
            if stored_step(sink.memo, 1) is None:
                return
        task = Task(self._llm, self._prompt, self._params, self._check, OUTPUT_RETRIES, must_fit=True)
        await Run(task, sink).run()

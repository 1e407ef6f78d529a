"""The sources of one model's rows."""

from typing import Any

import anyio.to_thread

from ..agents import Agent
from ..agents.answers import Output, check_for
from ..agents.output import CheckedSource, checked_source
from ..errors import ConfigError
from ..providers import Client
from ..resume.source import Sink, Source
from .inputs.builder import Prompt, Row
from .inputs.records import BadRow
from .items import Model, prompt_of


class Asker:
    """`output` is the job's, which is of `output_type` if that is given, and else the agent's own."""

    def __init__(self, asked: Client | Agent, output_type: Any, output: Output | None) -> None:
        llm = asked.llm if isinstance(asked, Agent) else asked
        if not isinstance(llm, Client):
            raise ConfigError(f"a job needs a Client, or an Agent on one, not {type(llm).__name__}")
        self.model = Model(llm.model, None if llm.simulated else llm.addresses)
        self._endpoints = llm._endpoints
        self.names = list(dict.fromkeys(endpoint.model for endpoint in self._endpoints))
        """Of the model and its fallbacks."""
        if isinstance(asked, Agent):
            if marked := ", ".join(name for name, tool in asked.tools.items() if tool.approval):
                raise ConfigError(f"nobody can approve a call in a batch, and these need approval: {marked}")
            asked = asked if output_type is None else asked.extended([], output_type)
        self._asked = asked
        # An agent with no tools would do the same, at a tenth more CPU for each row.
        self._output = output if asked is llm else None

    def source(self, prompt: Prompt, params: dict[str, Any]) -> Source:
        if self._output is None:
            return checked_source(self._asked, prompt, params)
        params = {"response_format": self._output.response_format} | params
        check = check_for(params, self._output)
        assert check
        if params["response_format"] is None:  # for an endpoint that refuses it
            del params["response_format"]
        return CheckedSource(self._asked.source(prompt, **params), self._asked, prompt, params, check)

    def request(self, prompt: Prompt, params: dict[str, Any]) -> Any:
        return self.source(prompt, params).request

    def require_sendable(self, params: dict[str, Any]) -> None:
        sent = self.request("any", params)["params"]
        self._endpoints[0].serving(sent).writer.settings(sent)

    async def source_with_files(self, row: Row, params: dict[str, Any]) -> Source:
        try:
            prompt = await anyio.to_thread.run_sync(lambda: prompt_of(row, self.model.name, loaded=True))
        except BadRow as problem:
            return _Unsendable(ConfigError(str(problem)))
        return self.source(prompt, params)


class _Unsendable(Source):
    def __init__(self, error: Exception) -> None:
        self._error = error

    async def run(self, sink: Sink) -> None:
        raise self._error

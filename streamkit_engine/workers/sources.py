"""From a `Job` to the source that answers it."""

from collections.abc import Callable, Collection, Mapping

from ..adapters.formats.format import lookup
from ..agents.agent import AgentSource, Model
from ..agents.output import checked_source
from ..errors import ConfigError
from ..resume.resumable import as_source
from ..resume.source import Factory, Source
from .params import FOR_PROGRAMS, check_params
from .rules import Rules
from .service import Job

SourceFactories = Mapping[str, Callable[[Job], Source | Factory]]


class JobSources:
    """What one host can run, and on what terms."""

    def __init__(
        self, llm: Model | None, factories: SourceFactories, allow: Collection[str], max_tokens: int | None
    ) -> None:
        self.llm = llm
        self.rules = Rules.of(llm, allow, max_tokens)
        self._factories = factories
        self._allow = allow

    def source(self, job: Job, *, begun: bool = False) -> Source:
        """Raises `ConfigError` for a job that cannot be run here.

        One that has `begun` was allowed then, and goes on: failing it could waste what its tools have done.
        """
        check_job(job)
        if job.source is not None:
            return self._registered(job.source, job, begun)
        if self.llm is None:
            raise ConfigError("there is no model here, so a job must name a registered source")
        if not begun:
            self.rules.check(job)
        return checked_source(self.llm, job.messages, self.rules.capped(job.params), tool_data=job.tool_data)

    def _registered(self, name: str, job: Job, begun: bool) -> Source:
        """What it makes of `params` is its own affair. But they and `messages` are often passed on unread."""
        if name not in self._factories:
            raise ConfigError(f"no source named {name!r} is registered")
        source = as_source(self._factories[name](job))
        if begun:
            return source
        if isinstance(source, AgentSource):
            passed_on = {
                name: value for name, value in job.params.items() if (name, value) in source.given.items()
            }
            Rules.of(source.agent, self._allow).check(Job(job.messages, passed_on))
        if job.messages and "system" not in self._allow:
            has_own_prompt = lookup(source.request, "params.system") not in (None, job.params.get("system"))
            Rules(["system"] if has_own_prompt else []).check(Job(job.messages))
        return source


def check_job(job: Job) -> None:
    """What can be refused without knowing who will run it."""
    if "tool_data" in job.params:  # a registered source may hand its `params` to `Agent.source`
        raise ConfigError("params cannot set tool_data")
    if job.source is None:
        check_params(job.params, FOR_PROGRAMS)

"""From a `Job` to the source that answers it."""

from collections.abc import Callable, Mapping

from ..agents.agent import Model
from ..errors import ConfigError
from ..resume.resumable import as_source
from ..resume.source import Factory, Source
from .params import FOR_PROGRAMS, check_params
from .service import Job

SourceFactories = Mapping[str, Callable[[Job], Source | Factory]]


def job_source(job: Job, llm: Model | None, sources: SourceFactories) -> Source:
    """Raises `ConfigError` for a job that cannot be run here."""
    if job.source is not None:
        if job.source not in sources:
            raise ConfigError(f"no source named {job.source!r} is registered")
        return as_source(sources[job.source](job))
    if llm is None:
        raise ConfigError("there is no model here, so a job must name a registered source")
    check_job(job)
    return llm.source(job.messages, **job.params)


def check_job(job: Job) -> None:
    """What can be refused without knowing who will run it."""
    if job.source is None:
        check_params(job.params, FOR_PROGRAMS)

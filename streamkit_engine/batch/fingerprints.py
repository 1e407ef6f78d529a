"""The fingerprint of each row's request.

Most rows of a job differ only in the text of their last message. So a request is worked out once, with a gap
for that text, and each row's fingerprint is then a digest of its text between the two halves.
"""

from contextlib import suppress
from typing import Any

from ..journal.codec import GAP, Stencil, encode, fingerprint
from .inputs import Row
from .inputs.builder import Prompt
from .items import prompt_of
from .runner import Runner

_MOST_STENCILS = 100


class Fingerprints:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._stencils: dict[bytes, Stencil] = {}

    def of(self, row: Row, model: int, params: dict[str, Any]) -> str:
        """Raises a `ConfigError` or a `BadRow` if the row cannot be sent."""
        runner = self._runner
        prompt = prompt_of(row, runner.models[model].name)
        text, rest = _last_text_taken_out(prompt)
        if isinstance(text, str):
            with suppress(UnicodeEncodeError):  # half a surrogate pair changes how all the rest is written
                kind = encode([model, rest, params])
                if kind not in self._stencils and len(self._stencils) < _MOST_STENCILS:
                    self._stencils[kind] = Stencil(runner.request(model, rest, params))
                if kind in self._stencils:
                    return self._stencils[kind].fingerprint(text)
        return fingerprint(runner.request(model, prompt, params))


def _last_text_taken_out(prompt: Prompt) -> tuple[object, Prompt]:
    if isinstance(prompt, str):
        return prompt, GAP
    return prompt[-1].get("content"), [*prompt[:-1], prompt[-1] | {"content": GAP}]

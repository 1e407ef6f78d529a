"""What a provider's finish reason means. Only a word that is known to be a success gives a `Done`.

    a success    the reply ends in `Done`, under our own name for the reason
    `retry`      a retryable `ProviderError`: another attempt may well succeed
    `fail`       a `ProviderError` that is not retried
    unknown      `UnknownFinishReason`, which is not retried either

One table serves all formats, since gateways pass one vendor's words on in another's format. Letter case
does not matter, and `-` is `_`. Where a reply gives several reasons, the gravest counts.
"""

from collections.abc import Mapping

from ..chunks import Done, Native
from ..errors import AuthFailed, ConfigError, ProviderError, UnknownFinishReason
from .values import quote

SUCCESSES = ("stop", "tool_calls", "length", "refusal", "content_filter", "pause", "max_steps")
MEANINGS = (*SUCCESSES, "retry", "fail")
"""What `finish_reasons=` may map a word to."""

_WORDS = {
    "stop": "end_turn stop_sequence eos eos_token complete completed",
    "tool_calls": "tool_call tool_use function_call",
    "length": "max_tokens max_output_tokens max_messages model_length model_context_window_exceeded",
    "pause": "pause_turn compaction",
    "content_filter": (
        "safety recitation language blocklist prohibited_content spii escalation model_armor "  # Gemini
        "image_safety image_recitation image_prohibited_content "
        "content_filtered guardrail_intervened "  # Bedrock
        "sensitive error_toxic"  # Z.ai, Cohere
    ),
    "retry": (
        "error failed timeout abort network_error insufficient_system_resource "
        "server_timeout schema_enforcement_failed "  # Anthropic
        "malformed_function_call malformed_response unexpected_tool_call "  # Gemini
        "malformed_model_output malformed_tool_use "  # Bedrock
        "unknown"  # the AI SDK's word for a stream that ended without a reason
    ),
    "fail": (
        "cancelled incomplete steered reasoning_deadline_exceeded "  # Responses
        "other image_other no_image too_many_tool_calls missing_thought_signature "  # Gemini
        "continuation pup_limited_disabled"
    ),
}
_KNOWN = {success: success for success in SUCCESSES} | {
    word: meaning for meaning, words in _WORDS.items() for word in words.split()
}
# These name no cause, so some server may well use one for an answer that is whole.
_VAGUE = ("unknown", "other", "incomplete")
_ACCOUNT_DISABLED = "pup_limited_disabled"

_SHORT, _UNKNOWN, _FAILED = 2, 3, 4  # `_SHORT` is any other success: the answer may be only a part
_GRAVITY: dict[str | None, int] = {
    "stop": 0,
    "tool_calls": 1,
    None: _UNKNOWN,
    "retry": _FAILED,
    "fail": _FAILED,
}
_LONGEST_WORD = 100


def plain(word: str) -> str:
    """A finish reason in the one spelling that is compared."""
    return word.strip().lower().replace("-", "_")


class Endings:
    """The known finish reasons, with a user's `own` on top of them."""

    __slots__ = ("_meanings",)

    def __init__(self, own: Mapping[str, str]) -> None:
        if not isinstance(own, Mapping):
            raise ConfigError(f'finish_reasons takes a dict such as {{"their_word": "stop"}}; got {own!r}')
        for word, meaning in own.items():
            if not isinstance(word, str) or meaning not in MEANINGS:
                raise ConfigError(
                    f"finish_reasons maps a word to one of {', '.join(MEANINGS)}; got {word!r}: {meaning!r}"
                )
        self._meanings = _KNOWN | {plain(word): meaning for word, meaning in own.items()}

    def meaning(self, word: str | None) -> str | None:
        """One of `MEANINGS`, or None if the word is unknown. No word at all is a plain `stop`."""
        return (self._meanings.get(word) or self._meanings.get(plain(word))) if word else "stop"

    def failed(self, word: str | None) -> bool:
        """Whether the word is known to report a failure."""
        return self._gravity(word) == _FAILED

    def _gravity(self, word: str | None) -> int:
        return _GRAVITY.get(self.meaning(word), _SHORT)

    def graver(self, earlier: str | None, later: str | None) -> str | None:
        """Gateways close with a `stop` of their own, which must not hide a `length` or an `error`."""
        if not (earlier and later) or earlier == later:
            return earlier or later
        return later if self._gravity(later) > self._gravity(earlier) else earlier

    def beside(self, word: str | None, upstream: object) -> str | None:
        """The reason that counts, where a gateway gives its own `word` and that of its `upstream`.

        The gateway knows words that we do not, so it is overruled only by one that we know to be worse.
        """
        if not (upstream and isinstance(upstream, str)) or plain(upstream) == "unknown":
            return word
        if word == "other":
            return upstream
        worse = self._gravity(word) < _SHORT and self._gravity(upstream) in (_SHORT, _FAILED)
        return upstream if worse else word

    def judge(self, word: str | None, detail: str | None = None) -> str:
        """The success that `word` stands for, or else it raises. `detail` is the provider's explanation."""
        meaning = self.meaning(word)
        if meaning in SUCCESSES:
            return meaning
        word = str(word)[:_LONGEST_WORD]
        if meaning is None:
            raise UnknownFinishReason(
                f"the reply ended with the unknown finish reason {quote(word)}; {_how_to_accept(word)}",
                code=word,
            )
        message = f"the provider gave up with finish reason {quote(word)}"
        if detail:
            message += f": {quote(detail)}"
        if plain(word) in _VAGUE:
            message += f"; {_how_to_accept(word)}"
        kind = AuthFailed if plain(word) == _ACCOUNT_DISABLED else ProviderError
        raise kind(message, code=word, retryable=meaning == "retry")

    def done(
        self,
        word: str | None,
        *,
        calls: bool = False,
        refusal: str | None = None,
        native: Native | None = None,
    ) -> Done:
        """The `Done` for `word`, if it is a success. `calls`: the caller has tools to run."""
        reason = self.judge(word)
        if reason == "stop":
            reason = "refusal" if refusal else "tool_calls" if calls else reason
        return Done(reason, raw_finish_reason=word, refusal=refusal or None, native=native)


def _how_to_accept(word: str) -> str:
    # The advice gets pasted into a shell, so only a harmless word goes into it.
    shown = word if plain(word).isidentifier() and word.isascii() and word.isprintable() else "WORD"
    return (
        f'if that means a whole answer, pass finish_reasons={{"{shown}": "stop"}} '
        f"or --finish-reason {shown}=stop"
    )


USUAL_ENDINGS = Endings({})

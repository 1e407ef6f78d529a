"""OpenAI Chat Completions, and the many servers that imitate it. Only the first choice is read.

What ends a reply depends on how far its finish reason can be trusted:

    it came after the content                         the reason itself
    it came before any content, or with the first     the reason, and then a clean end of the body
    content has followed an earlier one               the reason, and then `[DONE]` or a closing usage report
    there is none                                     a closing usage report, and then `[DONE]`
"""

from typing import Any

import msgspec

from ....chunks import Chunk, Native, Reasoning, Text, ToolCallReady, ToolCallStart, ToolResult, Usage
from ....errors import ProtocolError, Truncated
from ...calls import new_call_id, parse_arguments
from ...decoder import Decoder
from ...failures import provider_error
from ...logprobs import logprob
from ...think_tags import ThinkTags
from ...values import is_keep_alive, pack, tokens, unpack
from .choices import OtherChoices
from .events import NOTHING, Choice, Delta, Event, Fragment, Groq, Part
from .fragments import Fragments
from .thinking import Thinking


class OpenAIDecoder(Decoder):
    """Decodes OpenAI Chat Completions. It takes the options of `Decoder`.

    Its `Native` holds only the fields that must be added to the assistant's message.
    """

    __slots__ = (
        "_executed",
        "_extras",
        "_fragments",
        "_interim",
        "_needs_marker",
        "_one_choice",
        "_others",
        "_reason",
        "_refusal",
        "_text_length",
        "_thinking",
        "_usage_at",
        "_whole",
    )
    _shape = Event
    _parse = msgspec.json.Decoder(Event).decode

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._reason: str | None = None
        self._interim: str | None = None  # a finish reason that content has followed
        self._needs_marker = False
        self._text_length = 0
        self._whole = False  # a message came in place of deltas
        self._usage_at: tuple[int, int] | None = None  # the `_position` of a closing usage report
        self._one_choice = self._options.one_choice
        self._others: OtherChoices | None = None
        self._fragments: Fragments | None = None
        self._thinking: Thinking | None = None
        self._executed: dict[int, str] = {}
        self._refusal = bytearray()
        self._extras: dict[str, Any] = {}

    def _unwrap(self, event: Any) -> object:
        # `chat.completions.stream()` wraps each chunk, and follows it with events derived from it.
        kind = getattr(event, "__dict__", {}).get("type")
        if kind is None or hasattr(event, "choices"):
            return event
        return event.chunk if kind == "chunk" else None

    def _handle(self, event: Event, out: list[Chunk]) -> None:
        # It runs for every token, and `is not None` is the cheapest test that there is.
        before = self.events
        for choice in event.choices or ():
            if (choice.index or self._others is not None) and self._set_aside(choice, event, out):
                continue
            delta = choice.delta or self._read_message(choice)
            if (
                delta.reasoning_content is not None
                or delta.reasoning is not None
                or delta.reasoning_details is not None
                or delta.thinking_blocks is not None
            ):
                if self._thinking is None:
                    self._thinking = Thinking()
                if self._thinking.read(delta, out):
                    self.events += 1
            if choice.logprobs is not None:
                self._read_logprobs(choice, delta)
            content = delta.content or choice.text
            if content:
                if type(content) is str and self._verbatim:  # nearly every event
                    self._text_length += len(content)
                    if not content.isspace():
                        self.events += 1
                    out.append(Text(content))
                else:
                    self._read_parts(content, out)
            if delta.tool_calls:
                self._read_calls(delta.tool_calls, delta is choice.message, out)
            if (
                delta.refusal is not None
                or delta.extra_content is not None
                or delta.function_call is not None
                or delta.annotations is not None
                or delta.executed_tools is not None
            ):
                self._read_rare(delta, out)
            if (
                choice.finish_reason
                or self._reason is not None
                or choice.native_finish_reason is not None
                or choice.error is not None
            ):
                event.error = choice.error or event.error
                self._read_reason(choice, first=not before)
        if (
            event.usage is not None
            or event.error is not None
            or event.x_groq is not None
            or event.citations is not None
            or event.message is not None
        ):
            self._read_envelope(event, first=not before)

    # Choices.

    def _set_aside(self, choice: Choice, event: Event, out: list[Chunk]) -> bool:
        """Whether `choice` is not to be read now: it is another one, or it may be."""
        if self._one_choice:
            return False
        others = self._others = self._others or OtherChoices(first_finished=self._reason is not None)
        if others.several and not choice.index:
            return False
        self.events += any(not str(piece).isspace() for piece in choice.said())
        if not others.several:
            others.hold(choice, alone=len(event.choices or ()) == 1)
            self.complete &= others.several
            if others.several or others.counting:
                self._release(others, out)
        return True

    def _release(self, others: OtherChoices, out: list[Chunk]) -> None:
        held, others.held = others.held, []
        if others.several:
            held = [choice for choice in held if not choice.index]
        else:
            self._one_choice, self._others = True, None
        for choice in held:
            self._handle(Event([choice]), out)

    def _read_message(self, choice: Choice) -> Delta:
        """A whole message in place of a delta. After deltas, only the parts that they lacked count."""
        message = choice.message
        if message is None:
            return NOTHING
        if self._whole:
            raise ProtocolError("several events hold a whole `message` in place of a `delta`")
        if not (self.events or self._text_length):
            self._whole = bool(message.said())
            self.complete = bool(self._body)  # in a stream, only a finish reason says that no more follows
            return message
        if isinstance(message.content, str) and 0 < self._text_length < len(message.content.strip()):
            raise ProtocolError("the closing `message` holds more text than the deltas did")
        choice.message = Delta(
            content=None if self._text_length else message.content,
            tool_calls=None if self._fragments and self._fragments.calls else message.tool_calls,
        )
        if self._text_length:
            choice.logprobs = None
        return choice.message

    # Content.

    def _read_parts(self, content: str | list[Part], out: list[Chunk], *, thinking: bool = False) -> None:
        """Text, or Mistral's list of parts, which has thinking nested inside."""
        for part in [Part(content)] if isinstance(content, str) else content:
            if part.thinking:
                self._read_parts(part.thinking, out, thinking=True)
            if not part.text:
                continue
            self.events += not part.text.isspace()
            if thinking:
                self._thinking = self._thinking or Thinking()
                self._thinking.unkept += len(part.text)
                out.append(Reasoning(part.text))
            else:
                self._text_length += len(part.text)
                self._say(part.text, out)

    def _read_logprobs(self, choice: Choice, delta: Delta) -> None:
        text, given = delta.content or choice.text, choice.logprobs
        if not text and delta.said():
            return  # they are of thinking, or of a tool call
        if isinstance(given, dict) and not (given.get("content") or given.get("tokens")):
            return
        speller = self._need_speller()
        if not isinstance(given, dict):
            if isinstance(text, str) and type(given) in (int, float):  # Together sends the token's one figure
                speller.add_tokens([logprob(text, given)])
        elif given.get("content"):
            speller.add_openai(given["content"])
        else:  # the shape of the older Completions
            rivals = given.get("top_logprobs") or [None] * len(given["tokens"])
            entries = zip(given["tokens"], given["token_logprobs"], rivals, strict=False)
            speller.add_tokens(logprob(token, value, (top or {}).items()) for token, value, top in entries)

    def _read_calls(self, fragments: list[Fragment], whole: bool, out: list[Chunk]) -> None:
        calls = self._fragments = self._fragments or Fragments()
        if whole:
            for position, fragment in enumerate(fragments):
                fragment.index = position
        for fragment in fragments:
            self.events += calls.read(fragment, out)

    def _read_rare(self, delta: Delta, out: list[Chunk]) -> None:
        if delta.function_call and not delta.tool_calls:
            self._read_calls([Fragment(function=delta.function_call)], False, out)
        if delta.refusal:
            self.events += not delta.refusal.isspace()
            self._refusal += pack(delta.refusal)
        if delta.extra_content:
            self.events += delta.extra_content != self._extras.get("extra_content")
            self._extras["extra_content"] = delta.extra_content
        for annotation in delta.annotations or ():
            if isinstance(cited := annotation.get("url_citation"), dict):
                self._cite(cited)
        for tool in delta.executed_tools or ():
            self.events += 1
            if tool.index not in self._executed:
                id, name = self._executed.setdefault(tool.index, new_call_id()), tool.name or tool.type
                args, raw_args = parse_arguments(tool.arguments or "")
                out += ToolCallStart(id, name, server=True), ToolCallReady(id, name, args, raw_args)
            if tool.output is not None:
                out.append(ToolResult(self._executed[tool.index], tool.output))

    # The end.

    def _read_reason(self, choice: Choice, *, first: bool) -> None:
        endings = self._endings
        if self._reason and endings.failed(self._reason):
            return
        with_content = bool(self._reason and choice.said())
        if with_content:
            self._interim, self._reason, self.complete = self._reason, None, False
        word = endings.beside(choice.finish_reason, choice.upstream_reason)
        if self._reason != self._interim:
            word = endings.graver(self._reason, word)
        if not word or word == self._reason:
            return
        self._reason = word
        self.events += word != self._interim
        if endings.failed(word):
            self._needs_marker, self.complete = False, True
        elif self._interim:
            self._needs_marker = with_content or word == self._interim
        else:
            self.complete = self._whole or not first or bool(self._body)

    @property
    def _position(self) -> tuple[int, int]:
        return self.events, self._text_length

    def _read_envelope(self, event: Event, *, first: bool) -> None:
        groq = event.x_groq or Groq()
        if usage := event.usage or groq.usage:
            if usage != self._usage and tokens(usage, "completion_tokens"):
                self._note_usage(event, first=first)
            self._usage = usage
        if error := event.error or groq.error:
            raise provider_error({"error": error})
        in_place_of_choices = isinstance(event.message, str) and event.choices is None and self._head is None
        if in_place_of_choices and not is_keep_alive(event.message):
            raise provider_error({"message": event.message})
        if isinstance(event.citations, list):
            for citation in event.citations:
                self._cite(citation if isinstance(citation, dict) else {"url": citation})

    def _note_usage(self, event: Event, *, first: bool) -> None:
        """Some servers report usage on every event, and then it is no sign of the end."""
        if not event.choices:
            self.events += 1
        closing = not (first or self._usage) or not any(map(Choice.said, event.choices or ()))
        self._usage_at = self._position if closing else None

    def _marker(self, out: list[Chunk]) -> None:
        self._settle_choices(out, closed=True)
        self._needs_marker = False
        if self._reason is None and self._usage_at == self._position:
            self.complete = True
        super()._marker(out)

    def _settle_choices(self, out: list[Chunk], *, closed: bool) -> None:
        others = self._others
        if others and others.held:
            reported = self._usage_at == self._position
            if not others.are_one(closed=closed, reported=reported):
                raise self._truncated()
            self._release(others, out)
            self._usage_at = self._position if reported else None

    def _close(self, cut: bool, out: list[Chunk]) -> None:
        self._settle_choices(out, closed=False)
        if not self.complete and (cut or self._reason is None):
            return
        if self._needs_marker and self._usage_at != self._position:
            raise Truncated(
                "the reply ended without [DONE], and its finish reason is no proof that it is whole; "
                "an SDK hides [DONE], so if you use one, pass its HTTP response instead"
            )
        calls = self._fragments.calls if self._fragments else ()
        done = self._endings.done(self._reason, calls=bool(calls), refusal=unpack(self._refusal))
        extras = self._extras | self._thinking.fields() if self._thinking else self._extras
        if self._fragments and (of_calls := self._fragments.end(out, cut=done.finish_reason != "tool_calls")):
            extras["tool_calls"] = of_calls
        if calls and isinstance(self._tags, ThinkTags) and self._tags.thought:
            extras["content"] = self._tags.sent  # a model that thinks between its calls needs to see it again
        self._end(msgspec.structs.replace(done, native=Native("openai", extras)) if extras else done, out)

    def _written(self) -> tuple[int, int]:
        arguments = sum(call.size for call in self._fragments.calls) if self._fragments else 0
        return self._text_length + len(
            self._refusal
        ) + arguments, self._thinking.size if self._thinking else 0

    def _count(self, usage: dict[str, Any]) -> Usage:
        prompt, output = tokens(usage, "prompt_tokens"), tokens(usage, "completion_tokens")
        reasoning = tokens(usage, "completion_tokens_details", "reasoning_tokens")
        if prompt + output + reasoning == tokens(usage, "total_tokens"):  # xAI counts reasoning apart
            output += reasoning
        details = usage.get("prompt_tokens_details")
        cached = tokens(details, "cached_tokens") or tokens(usage, "prompt_cache_hit_tokens")
        written = (
            tokens(details, "cache_write_tokens")
            or tokens(details, "cache_creation_input_tokens")  # Alibaba
            or tokens(usage, "cache_creation_input_tokens")  # LiteLLM
        )
        return Usage(prompt, output, cached, reasoning, cache_write_tokens=written, raw=usage)

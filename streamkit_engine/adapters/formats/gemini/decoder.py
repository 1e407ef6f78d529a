"""Gemini's generateContent. It has no end marker, and older models say `STOP` on every event.

So `STOP` is trusted at once only if content came without it first. Otherwise the body must end cleanly.
"""

from typing import Any

import msgspec

from ....chunks import Chunk, Done, Native, Reasoning, Text, ToolCallReady, ToolCallStart, ToolResult, Usage
from ....errors import ProtocolError, Unfinished
from ....runtime.json import dumps, encodable
from ...calls import Calls, OpenCall, error_text, new_call_id
from ...decoder import Decoder
from ...endings import plain
from ...failures import provider_error
from ...logprobs import Speller, logprob
from ...values import Wire, as_text, pack, tokens, unpack
from .arguments import place, settled
from .checkpoint import Checkpoint

_PLAIN_PARTS = frozenset(("text", "thought", "functionCall"))


class _Token(Wire, rename="camel"):
    token: str = ""
    log_probability: Any = 0.0  # Gemini leaves out a field that is zero


class _Rivals(Wire):
    candidates: list[_Token] | None = None


class _Logprobs(Wire, rename="camel"):
    chosen_candidates: list[_Token] | None = None
    top_candidates: list[_Rivals] | None = None


class _Content(Wire):
    parts: list[dict[str, Any]] | None = None


class _Grounding(Wire, rename="camel"):
    grounding_chunks: list[dict[str, Any]] | None = None


class _Candidate(Wire, rename="camel"):
    index: int | None = 0
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    grounding_metadata: _Grounding | None = None
    logprobs_result: _Logprobs | None = None
    continuation_token: str | None = None


class _Feedback(Wire, rename="camel"):
    block_reason: str | None = None


class _Event(Wire, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: dict[str, Any] | None = None
    prompt_feedback: _Feedback | None = None
    error: Any = None


class GeminiDecoder(Decoder):
    """Decodes Gemini's generateContent. It takes the options of `Decoder`.

    Its `Native` holds the turn's parts. A reply that ends in `CONTINUATION` gives the error `Unfinished`.
    Send the request again with the token of its `checkpoint`, and read it with a new decoder after `go_on`.
    """

    __slots__ = (
        "_blocked",
        "_call",
        "_calls",
        "_earlier",
        "_explanation",
        "_lengths",
        "_parts",
        "_reason",
        "_repeats",
        "_resumed_at",
        "_server_id",
        "_sparing",
        "checkpoint",
    )
    _shape = _Event
    _parse = msgspec.json.Decoder(_Event).decode

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.checkpoint: Checkpoint | None = None
        """The last place from which the reply can be continued, if there is one."""
        self._parts: list[dict[str, Any]] = []  # growing strings in these are bytearrays
        self._lengths: list[int] = []  # in characters, of each part that has a text
        self._call: tuple[OpenCall, dict[str, Any]] | None = None  # the open one, and its part
        self._calls = Calls()
        self._server_id = ""
        self._reason: str | None = None
        self._explanation: str | None = None
        self._blocked = False
        self._sparing = False  # content came without a finish reason
        self._repeats = False  # content came after one
        self._resumed_at: Checkpoint | None = None
        self._earlier: list[Chunk] = []  # the tool calls from before it, still to be given

    def go_on(self, checkpoint: Checkpoint, text: str, reasoning: str) -> None:
        """Before the first `feed`: the reply to come is the rest of one that reached `checkpoint`.

        `text` and `reasoning` are what that one gave, up to the checkpoint or beyond. They are not given
        again, but its tool calls are, and the `Native` at the end is that of the whole turn.
        """
        starts = {False: 0, True: 0}
        parts = settled(checkpoint.parts)
        calls = [part for part in parts if "functionCall" in part]
        for part in parts:
            if "text" in part:
                thought, length = bool(part.get("thought")), part["text"]
                piece = (reasoning if thought else text)[starts[thought] : starts[thought] + length]
                starts[thought] += length
                self._parts.append({**part, "text": bytearray(pack(piece))})
                self._lengths.append(length)
                continue
            if checkpoint.in_call and part is calls[-1]:
                part["functionCall"]["willContinue"] = True
            self._read_part(part, self._earlier)
        for source in checkpoint.sources:
            self._cite(source)
        self.checkpoint, self._resumed_at, self.events = checkpoint, checkpoint, 0

    def _handle(self, event: _Event, out: list[Chunk]) -> None:
        if (usage := event.usage_metadata) and ("promptTokenCount" in usage or "totalTokenCount" in usage):
            self._usage = usage
        if event.error:
            raise provider_error({"error": event.error})
        if event.prompt_feedback and (reason := event.prompt_feedback.block_reason):
            self.events += 1
            self._reason, self._blocked, self.complete = reason, True, True
        for candidate in event.candidates or ():
            if candidate.index and not self._options.one_choice:
                self.events += 1
                continue
            if self._earlier:
                out += self._earlier
                self._earlier = []
            said = False
            for part in (candidate.content and candidate.content.parts) or ():
                said |= self._read_part(part, out)
            if candidate.grounding_metadata or candidate.logprobs_result or candidate.continuation_token:
                self._read_rare(candidate, out)
            if candidate.finish_reason or self._reason:
                self._read_reason(candidate, said)
            elif said:
                self._sparing = True

    def _read_reason(self, candidate: _Candidate, said: bool) -> None:
        endings, earlier, word = self._endings, self._reason, candidate.finish_reason
        if word and plain(word) == "finish_reason_unspecified":
            word = None
        if self._blocked or (endings.failed(earlier) and not self._continues):
            return
        if said and earlier:
            self._repeats, self._reason, self.complete = bool(word), None, False
        if not word:
            self._sparing |= said
            return
        self._reason = endings.graver(self._reason, word)
        self._explanation = candidate.finish_message or self._explanation
        self.events += self._reason != earlier
        self.complete = endings.meaning(self._reason) != "stop" or (self._sparing and not self._repeats)

    @property
    def _continues(self) -> bool:
        return plain(self._reason or "") == "continuation" and self._endings.failed(self._reason)

    def _read_rare(self, candidate: _Candidate, out: list[Chunk]) -> None:
        for grounding in (
            candidate.grounding_metadata and candidate.grounding_metadata.grounding_chunks
        ) or ():
            for source in grounding.values():
                if isinstance(source, dict):
                    self._cite({"url": source.pop("uri", None), **source})
        parts = (candidate.content and candidate.content.parts) or ()
        only_other_parts = parts and all(part.get("thought") or "text" not in part for part in parts)
        if candidate.logprobs_result and not only_other_parts:
            self._read_logprobs(candidate.logprobs_result, out)
        token = candidate.continuation_token
        if token and not (self.checkpoint and self.checkpoint.token == token):
            self.events += 1
            self.checkpoint = self._checkpoint(token)

    def _read_logprobs(self, given: _Logprobs, out: list[Chunk]) -> None:
        if self._speller is None:
            self._speller = Speller()
            answer = "".join(unpack(part["text"]) for part in self._parts if _is_answer(part))
            self._speller.add_text(answer[self._resumed_at.text if self._resumed_at else 0 :])
        rivals = [each.candidates or () for each in given.top_candidates or ()]
        for position, chosen in enumerate(given.chosen_candidates or ()):
            top = rivals[position] if position < len(rivals) else ()
            pairs = ((_spaced(each.token), each.log_probability) for each in top)
            self._speller.add_tokens([logprob(_spaced(chosen.token), chosen.log_probability, pairs)])
        self._speller.spell(out)

    def _checkpoint(self, token: str) -> Checkpoint:
        lengths = iter(self._lengths)
        parts = [settled({**part, "text": next(lengths)} if "text" in part else part) for part in self._parts]
        return Checkpoint(
            token,
            text=sum(part["text"] for part in parts if _is_answer(part)),
            reasoning=sum(part.get("text", 0) for part in parts if part.get("thought")),
            parts=encodable(parts),
            sources=encodable(list(self._sources.values())),
            in_call=self._call is not None,
        )

    def _read_part(self, part: dict[str, Any], out: list[Chunk]) -> bool:
        """Says whether the part held anything."""
        text = part.get("text")
        if type(text) is not str:
            if text is None:
                part.pop("text", None)
                return self._read_other_part(part, out)
            text = as_text(text)
        thought, signed = part.get("thought"), "thoughtSignature" in part
        if not (text or signed):
            return False
        if signed or not text.isspace():
            self.events += 1
        if text:
            out.append(Reasoning(text) if thought else Text(text))
            if self._speller and not thought:
                self._speller.add_text(text)
        kept = text.encode("utf-8", "surrogatepass")
        last = self._parts[-1] if self._parts else {}
        # A signed part must go back as it came, never merged with another.
        if signed or "text" not in last or "thoughtSignature" in last or last.get("thought") != thought:
            self._parts.append({**part, "text": bytearray(kept)})
            self._lengths.append(len(text))
        else:
            last["text"] += kept
            self._lengths[-1] += len(text)
        return True

    def _read_other_part(self, part: dict[str, Any], out: list[Chunk]) -> bool:
        if "functionCall" in part:
            self._read_call(part, out)
        elif part.keys() - {"thought"}:
            self.events += 1
            self._parts.append(part)
            self._read_server_tool(part, out)
        else:
            return False
        return True

    def _read_call(self, part: dict[str, Any], out: list[Chunk]) -> None:
        given = part.pop("functionCall")
        fragments = given.get("partialArgs") or ()
        if given.get("name"):
            self._ready(out)
            call = OpenCall(str(given.get("id") or ""), str(given["name"]))
            self._calls.begin(call, out)
            self._parts.append({"functionCall": {"id": call.id, "name": call.name, "args": {}}})
            self._call = call, self._parts[-1]
        if self._call is None:
            if fragments or given.get("args"):
                raise ProtocolError("arguments came for a function call that never began")
            return
        call, kept = self._call
        kept.update(part)
        kept["functionCall"]["args"].update(given.get("args") or {})
        for fragment in fragments:
            place(kept["functionCall"]["args"], fragment)
            call.arguments += pack(fragment.get("stringValue", "0"))  # only to be measured
        is_news = any(fragment.get("stringValue", "0").strip() for fragment in fragments)
        self.events += bool(is_news or given.get("name") or not given.get("willContinue"))
        if not given.get("willContinue"):
            self._ready(out)

    def _ready(self, out: list[Chunk], *, cut: bool = False) -> None:
        if self._call is None:
            return
        (call, part), self._call = self._call, None
        args = part["functionCall"]["args"] = settled(part["functionCall"]["args"])
        ready = ToolCallReady(call.id, call.name, *((None, dumps(args)) if cut else (args, None)))
        if not self._calls.end(call, ready, out):
            del self._parts[next(at for at in reversed(range(len(self._parts))) if self._parts[at] is part)]

    def _read_server_tool(self, part: dict[str, Any], out: list[Chunk]) -> None:
        if call := part.get("executableCode") or part.get("toolCall"):
            id = self._server_id = str(call.get("id") or new_call_id())
            name = str(call.get("toolType", "code_execution")).lower()
            args = call.get("args") or {key: call[key] for key in ("language", "code") if key in call}
            out += ToolCallStart(id, name, server=True), ToolCallReady(id, name, args)
        elif result := part.get("codeExecutionResult") or part.get("toolResponse"):
            id, output = (
                str(result.get("id") or self._server_id),
                result.get("output", result.get("response")),
            )
            if result.get("outcome", "OUTCOME_OK") == "OUTCOME_OK":
                out.append(ToolResult(id, output))
            else:
                out.append(ToolResult(id, error=error_text(output or result["outcome"])))

    def _close(self, cut: bool, out: list[Chunk]) -> None:
        if self._reason is None or (cut and not self.complete):
            return
        if self._continues and self.checkpoint is not self._resumed_at:
            raise Unfinished(
                "the reply reached Gemini's limit for one request; send its continuationToken for the rest",
                code=self._reason,
            )
        if (
            self._repeats
            and not self.complete
            and self._usage
            and not tokens(self._usage, "candidatesTokenCount")
        ):
            return  # only a reply's last event is sure to count its output, so this was not the last
        self.checkpoint = None  # the reply has ended, so a retry starts afresh
        meaning = "content_filter" if self._blocked else self._endings.judge(self._reason, self._explanation)
        self._ready(out, cut=meaning not in ("stop", "tool_calls"))
        if meaning == "stop" and any("functionCall" in part for part in self._parts):
            meaning = "tool_calls"
        special = any(not _PLAIN_PARTS.issuperset(part) for part in self._parts)
        native = Native("gemini", settled(self._parts)) if special else None
        self._end(Done(meaning, raw_finish_reason=self._reason, native=native), out)

    def _written(self) -> tuple[int, int]:
        answer = sum(len(part["text"]) for part in self._parts if _is_answer(part))
        thinking = sum(len(part.get("text", "")) for part in self._parts if part.get("thought"))
        return answer + (self._call[0].size if self._call else 0), thinking

    def _count(self, usage: dict[str, Any]) -> Usage:
        thoughts = tokens(usage, "thoughtsTokenCount")
        return Usage(
            tokens(usage, "promptTokenCount") + tokens(usage, "toolUsePromptTokenCount"),
            tokens(usage, "candidatesTokenCount") + thoughts,
            tokens(usage, "cachedContentTokenCount"),
            thoughts,
            raw=usage,
        )


def _is_answer(part: dict[str, Any]) -> bool:
    return "text" in part and not part.get("thought")


def _spaced(token: str) -> str:
    """Some models give a token as their tokenizer spells it."""
    return token.replace("▁", " ")

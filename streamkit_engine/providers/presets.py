"""What differs from vendor to vendor, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..adapters.formats.format import Body, Format
from ..messages import Message


@dataclass(frozen=True, kw_only=True)
class Prefill:
    """How an endpoint is asked to continue a trailing assistant message."""

    message: Mapping[str, Any] = field(default_factory=dict)
    body: Mapping[str, Any] = field(default_factory=dict)
    version: str | None = None
    """Replaces the URL's version."""

    def added_to(self, body: Body, format: Format, text: str) -> Body:
        """A copy of `body` that asks to continue `text`."""
        body = format.extended(body, [Message("assistant", text)])
        body[format.turns_field][-1].update(self.message)
        return {**body, **self.body}


@dataclass(frozen=True, kw_only=True)
class Preset:
    host: str | None
    format: str = "openai"
    path: str = "/v1"
    """From the host up to and including the version."""
    sdk_adds_path: bool = False
    """The vendor's SDK appends `path` to any base URL, not only to a bare host."""
    key_variables: tuple[str, ...] = ()
    token_variable: str | None = None
    """A bearer token, for when there is no key."""
    url_variable: str | None = None
    key_header: str = "Authorization"
    needs_key: bool = True
    headers: Mapping[str, str] = field(default_factory=dict)
    body: Mapping[str, Any] = field(default_factory=lambda: {"stream_options": {"include_usage": True}})
    """Defaults for every request."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Parameters that go by another name at the vendor's own address. Other servers may not know that one."""
    prefill: Prefill | None = None
    simulated: bool = False
    """With no base URL, the client starts the simulator. The model's name is one of its profiles."""


_COMPLETION_TOKENS = {"max_tokens": "max_completion_tokens"}  # reasoning models refuse the old name

PRESETS = {
    "openai": Preset(
        host="https://api.openai.com",
        key_variables=("OPENAI_API_KEY",),
        url_variable="OPENAI_BASE_URL",
        renamed=_COMPLETION_TOKENS,
    ),
    "openai-responses": Preset(
        host="https://api.openai.com",
        format="openai-responses",
        key_variables=("OPENAI_API_KEY",),
        url_variable="OPENAI_BASE_URL",
        body={},
    ),
    "azure": Preset(
        host=None,
        path="/openai/v1",
        key_variables=("AZURE_OPENAI_API_KEY",),
        url_variable="AZURE_OPENAI_ENDPOINT",
        key_header="api-key",
        renamed=_COMPLETION_TOKENS,
    ),
    "anthropic": Preset(
        host="https://api.anthropic.com",
        format="anthropic",
        sdk_adds_path=True,
        key_variables=("ANTHROPIC_API_KEY",),
        token_variable="ANTHROPIC_AUTH_TOKEN",
        url_variable="ANTHROPIC_BASE_URL",
        key_header="x-api-key",
        headers={"anthropic-version": "2023-06-01"},  # later versions have no temperature, top_p or top_k
        body={"max_tokens": 8192},
        prefill=Prefill(),
    ),
    "gemini": Preset(
        host="https://generativelanguage.googleapis.com",
        format="gemini",
        path="/v1beta",
        sdk_adds_path=True,
        key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        url_variable="GOOGLE_GEMINI_BASE_URL",
        key_header="x-goog-api-key",
        body={},
    ),
    "openrouter": Preset(host="https://openrouter.ai", path="/api/v1", key_variables=("OPENROUTER_API_KEY",)),
    "groq": Preset(
        host="https://api.groq.com",
        path="/openai/v1",
        sdk_adds_path=True,
        key_variables=("GROQ_API_KEY",),
        url_variable="GROQ_BASE_URL",
    ),
    "deepseek": Preset(
        host="https://api.deepseek.com",
        key_variables=("DEEPSEEK_API_KEY",),
        prefill=Prefill(message={"prefix": True}, version="beta"),
    ),
    "mistral": Preset(
        host="https://api.mistral.ai",
        sdk_adds_path=True,
        key_variables=("MISTRAL_API_KEY",),
        body={},  # it reports usage unasked, and refuses fields that it does not know
        prefill=Prefill(message={"prefix": True}),
    ),
    "xai": Preset(host="https://api.x.ai", key_variables=("XAI_API_KEY",)),
    "vllm": Preset(
        host="http://127.0.0.1:8000",
        key_variables=("VLLM_API_KEY",),
        needs_key=False,
        prefill=Prefill(body={"continue_final_message": True, "add_generation_prompt": False}),
    ),
    "llamacpp": Preset(
        host="http://127.0.0.1:8080", key_variables=("LLAMA_API_KEY",), needs_key=False, prefill=Prefill()
    ),
    "ollama": Preset(host="http://127.0.0.1:11434", key_variables=("OLLAMA_API_KEY",), needs_key=False),
    "sim": Preset(host="http://127.0.0.1", needs_key=False, prefill=Prefill(), simulated=True),
}

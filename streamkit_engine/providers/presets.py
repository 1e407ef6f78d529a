"""What differs from vendor to vendor, as data. preset.py says what each field means."""

from dataclasses import replace

from ..errors import ConfigError
from .preset import Prefill, Preset, Thinking, ThinkingPrefill

_NEW_LIMIT = {"max_tokens": "max_completion_tokens"}  # OpenAI's reasoning models refuse the old name
_OLD_LIMIT = {"max_completion_tokens": "max_tokens"}
_LOGPROBS = ("logprobs", "top_logprobs")
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}

_OPENAI = Preset(
    host="https://api.openai.com",
    domains=(".api.openai.com",),
    key_variables=("OPENAI_API_KEY",),
    url_variable="OPENAI_BASE_URL",
    renamed=_NEW_LIMIT,
    lacks=("top_k",),
    thinking=Thinking(),
)
_RESPONSES = replace(
    _OPENAI, format="openai-responses", body={}, renamed={}, lacks=("top_k", "seed", "stop"), thinking=None
)
# Unlike Chat Completions, Responses stores a reply unless told not to. Its reasoning must then come with it.
_UNSTORED = {"store": False, "include": ["reasoning.encrypted_content"]}

_ANTHROPIC = Preset(
    host="https://api.anthropic.com",
    format="anthropic",
    sdk_adds_path=True,
    key_variables=("ANTHROPIC_API_KEY",),
    token_variable="ANTHROPIC_AUTH_TOKEN",
    url_variable="ANTHROPIC_BASE_URL",
    key_header="x-api-key",
    function_header="Authorization",  # it takes a key there too
    headers={"anthropic-version": "2023-06-01"},  # later versions have no temperature, top_p or top_k
    body={"max_tokens": 64_000},  # the most that every current model allows; thinking counts against it
    lacks=("seed", *_LOGPROBS),
    strict=(),  # it enforces an output schema anyway, and takes only a few strict tools
    prefill=Prefill(),
)
_GEMINI = Preset(
    host="https://generativelanguage.googleapis.com",
    format="gemini",
    path="/v1beta",
    sdk_adds_path=True,
    key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    url_variable="GOOGLE_GEMINI_BASE_URL",
    key_header="x-goog-api-key",
    body={},
    strict=(),
)

_BEDROCK = Preset(
    host="https://bedrock-mantle.{region}.api.aws",
    domains=(".api.aws",),
    variables={"region": ("AWS_REGION", "AWS_DEFAULT_REGION")},
    key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
    url_variable="AWS_BEDROCK_BASE_URL",
)
_BEDROCK_FAMILIES = {
    r"anthropic\.": replace(
        _BEDROCK,
        format="anthropic",
        path="/anthropic/v1",
        sdk_adds_path=True,
        url_variable="ANTHROPIC_BEDROCK_MANTLE_BASE_URL",
        headers=_ANTHROPIC.headers,
        body=_ANTHROPIC.body,
        lacks=_ANTHROPIC.lacks,
        strict=(),
        prefill=Prefill(),
    ),
    r"openai\.(?!gpt-oss)": replace(
        _BEDROCK, format="openai-responses", path="/openai/v1", body=_UNSTORED, lacks=_RESPONSES.lacks
    ),
}

_VERTEX = replace(
    _GEMINI,
    host="https://{region}-aiplatform.googleapis.com",
    domains=(".googleapis.com",),
    regional_hosts={
        "global": "https://aiplatform.googleapis.com",
        **dict.fromkeys(("us", "eu"), "https://aiplatform.{region}.rep.googleapis.com"),
    },
    variables={"project": ("GOOGLE_CLOUD_PROJECT",), "region": ("GOOGLE_CLOUD_LOCATION",)},
    usual_region="global",
    path="/v1beta1",
    scope="/projects/{project}/locations/{region}",
    request_path="/publishers/google/models/{model}:streamGenerateContent?alt=sse",
    key_variables=(),
    token_variable="CLOUDSDK_AUTH_ACCESS_TOKEN",
    url_variable="GOOGLE_VERTEX_BASE_URL",
    key_header="Authorization",
)
_CLAUDE_ON_VERTEX = replace(
    _VERTEX,
    format="anthropic",
    variables={
        "project": ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"),
        "region": ("CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION"),
    },
    path="/v1",
    request_path="/publishers/anthropic/models/{model}:streamRawPredict",
    url_variable="ANTHROPIC_VERTEX_BASE_URL",
    body={**_ANTHROPIC.body, "stream": True, "anthropic_version": "vertex-2023-10-16"},
    lacks=_ANTHROPIC.lacks,
    prefill=Prefill(),
)

_DEEPSEEK_PREFILL = Prefill(message={"prefix": True}, version="beta")
_LLAMACPP_THINKING = ThinkingPrefill(
    during=Prefill(body={**_CONTINUE, "continue_final_message": "reasoning_content"}),
    after=Prefill(body={**_CONTINUE, "continue_final_message": "content"}),
)
# SGLang puts only the message's content after the template's opening, which may or may not hold the tag.
_SGLANG_PREFILL = Prefill(body={"continue_final_message": True})
_SGLANG_THINKING = tuple(
    ThinkingPrefill(during=_SGLANG_PREFILL, after=_SGLANG_PREFILL, tags=(opening, "\n</think>\n\n"))
    for opening in ("", "<think>\n")
)

PRESETS = {
    "openai": _OPENAI,
    "openai-responses": _RESPONSES,
    "azure": Preset(
        host=None,
        domains=(".azure.com", ".azure.us", ".azure.cn"),
        path="/openai/v1",
        key_variables=("AZURE_OPENAI_API_KEY",),
        url_variable="AZURE_OPENAI_ENDPOINT",
        key_header="api-key",
        function_header="Authorization",
        spelling=_NEW_LIMIT,
        lacks=_OPENAI.lacks,
    ),
    "anthropic": _ANTHROPIC,
    "gemini": _GEMINI,
    "bedrock": replace(_BEDROCK, families=_BEDROCK_FAMILIES),
    "vertex": replace(_VERTEX, families={"^claude": _CLAUDE_ON_VERTEX}),
    "openrouter": Preset(host="https://openrouter.ai", path="/api/v1", key_variables=("OPENROUTER_API_KEY",)),
    "groq": Preset(
        host="https://api.groq.com",
        path="/openai/v1",
        sdk_adds_path=True,
        key_variables=("GROQ_API_KEY",),
        url_variable="GROQ_BASE_URL",
        lacks=("top_k", *_LOGPROBS),
        strict=("response_format",),
        thinking=Thinking(takes=("reasoning",)),
    ),
    "deepseek": Preset(
        host="https://api.deepseek.com",
        key_variables=("DEEPSEEK_API_KEY",),
        spelling=_OLD_LIMIT,
        lacks=("top_k", "seed"),
        strict=(),  # only its beta address has strict tools
        thinking=Thinking(field="reasoning_content", on_every_turn=True),
        prefill=_DEEPSEEK_PREFILL,
        thinking_prefills=(ThinkingPrefill(during=_DEEPSEEK_PREFILL, after=_DEEPSEEK_PREFILL),),
    ),
    "mistral": Preset(
        host="https://api.mistral.ai",
        sdk_adds_path=True,
        key_variables=("MISTRAL_API_KEY",),
        body={},  # it reports usage unasked, and refuses fields that it does not know
        spelling={**_OLD_LIMIT, "seed": "random_seed"},
        thinking=Thinking(),
        prefill=Prefill(message={"prefix": True}),
    ),
    "xai": Preset(host="https://api.x.ai", key_variables=("XAI_API_KEY",)),
    "vllm": Preset(
        host="http://127.0.0.1:8000",
        key_variables=("VLLM_API_KEY",),
        needs_key=False,
        thinking=Thinking(field="reasoning", takes=("reasoning_content",)),  # the name in older versions
        prefill=Prefill(body=_CONTINUE),
        # A chat template closes the thinking of the last message, so only the text can be continued.
        thinking_prefills=(ThinkingPrefill(after=Prefill(body=_CONTINUE)),),
    ),
    "sglang": Preset(
        host="http://127.0.0.1:30000",
        key_variables=("SGLANG_API_KEY",),
        needs_key=False,
        thinking=Thinking(field="reasoning_content"),
        prefill=_SGLANG_PREFILL,
        thinking_prefills=_SGLANG_THINKING,
    ),
    "llamacpp": Preset(
        host="http://127.0.0.1:8080",
        key_variables=("LLAMA_API_KEY",),
        needs_key=False,
        thinking=Thinking(field="reasoning_content"),
        prefill=Prefill(),
        thinking_prefills=(_LLAMACPP_THINKING,),
    ),
    "ollama": Preset(
        host="http://127.0.0.1:11434",
        key_variables=("OLLAMA_API_KEY",),
        needs_key=False,
        spelling=_OLD_LIMIT,
        lacks=("top_k", "tool_choice"),
        thinking=Thinking(field="reasoning"),
    ),
    "sim": Preset(
        host="http://127.0.0.1",
        needs_key=False,
        thinking=Thinking(field="reasoning_content"),
        prefill=Prefill(),
        thinking_prefills=(_LLAMACPP_THINKING,),
        simulated=True,
    ),
}
"""The presets by name. A model is written `preset:name`."""

# What a refusal may teach us: regular expressions for the providers' own words.
WANTS_RESPONSES = r"/v1/responses"
WANTS_NEW_LIMIT = r"Use 'max_completion_tokens' instead"
CEILING = r"max_tokens(?:: \d+ > | is \[1, )([1-9]\d{0,8})(?:, which is the maximum|\])"
LIMIT_TOO_HIGH = r"max_tokens|output tokens"
DISLIKES_STRICT = r"(?i)\bstrict|invalid schema|schema is too|additionalProperties"
MODEST_LIMIT = 8192
"""For a request that is refused with the default `max_tokens`, and is not told what would do."""


def preset_of(model: str) -> Preset:
    """The preset of `preset:name`, or that of the name's family where a vendor serves several."""
    vendor, _, name = model.partition(":")
    if vendor not in PRESETS or not name:
        raise ConfigError(
            f"a model is written preset:name, such as openai:gpt-6.1-sol; got {model!r}. "
            f"The presets are {', '.join(PRESETS)}"
        )
    return PRESETS[vendor].for_model(name)


def on_responses(chat: Preset) -> Preset:
    """The preset for the same address and key, when requests for Chat Completions must go to Responses."""
    return replace(
        chat,
        format=_RESPONSES.format,
        body=_UNSTORED,
        spelling={},
        renamed={},
        lacks=_RESPONSES.lacks,
        thinking=None,
        prefill=None,
        thinking_prefills=(),
    )

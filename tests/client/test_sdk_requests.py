"""One conversation, sent through each vendor's own SDK and through us, must make the same request.

The SDK's side is written in the vendor's own terms, and ours in the portable ones. Where the SDK has a helper
that turns a pydantic model into a schema, it is used.
"""

import base64
import json
from functools import partial

import pydantic
import pytest

from streamkit_engine import Client, Message
from streamkit_engine.chunks import Native, ToolResult
from streamkit_engine.messages import ToolCall
from tests.client.stub import refusal, stub
from tests.scripts import finished

pytestmark = pytest.mark.anyio
KEY, SYSTEM, QUESTION, AGAIN = "made-up-key-0123456789", "Be brief.", "Where is this?", "And its weather?"
PIXELS = base64.b64encode(b"png-bytes").decode()
IMAGE = f"data:image/png;base64,{PIXELS}"
ARGUMENTS = '{"city":"Oslo"}'


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Place(pydantic.BaseModel):
    city: str


class Weather(pydantic.BaseModel):
    place: Place
    degrees: int


LOOK = {"name": "look", "description": "Look it up.", "parameters": Place.model_json_schema()}
SHOWN = [{"type": "text", "text": QUESTION}, {"type": "image_url", "image_url": {"url": IMAGE}}]
TURNS = [
    Message("user", QUESTION, native=Native("openai", {"content": SHOWN})),
    Message("assistant", tool_calls=[ToolCall("call12345", "look", {"city": "Oslo"})]),
    Message("tool", tool_results=[ToolResult("call12345", "sunny")]),
    Message("assistant", "Oslo."),
    Message("user", AGAIN),
]
PARAMS = {
    "system": SYSTEM,
    "tools": [{"type": "function", "function": LOOK}],
    "response_format": {
        "type": "json_schema",
        "json_schema": {"name": "Weather", "schema": Weather.model_json_schema()},
    },
    "max_tokens": 100,
}

CALL = {"id": "call12345", "type": "function", "function": {"name": "look", "arguments": ARGUMENTS}}
CHAT = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": SHOWN},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call12345", "content": "sunny"},
    {"role": "assistant", "content": "Oslo."},
    {"role": "user", "content": AGAIN},
]
USAGE = {"stream_options": {"include_usage": True}}


def sdk(name):
    return pytest.importorskip(name)


def strict_tool():
    return sdk("openai").pydantic_function_tool(Place, name="look", description="Look it up.")


def strict_format():
    return sdk("openai.lib._parsing").type_to_response_format_param(Weather)


def chat(client, model, limit="max_completion_tokens"):
    options = {"tools": [strict_tool()], "response_format": Weather, limit: 100, **USAGE}
    client.chat.completions.stream(model=model, messages=CHAT, **options).__enter__()


def responses(client, model, **options):
    shown = [
        {"type": "input_text", "text": QUESTION},
        {"type": "input_image", "image_url": IMAGE, "detail": "auto"},
    ]
    items = [
        CHAT[0],
        {"role": "user", "content": shown},
        {"type": "function_call", "call_id": "call12345", "name": "look", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "call12345", "output": "sunny"},
        *CHAT[-2:],
    ]
    options |= {"tools": [strict_tool()], "text_format": Weather, "max_output_tokens": 100}
    client.responses.stream(model=model, input=items, **options).__enter__()


def messages(client, model):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXELS}}
    call = {"type": "tool_use", "id": "call12345", "name": "look", "input": {"city": "Oslo"}}
    turns = [
        {"role": "user", "content": [SHOWN[0], image]},
        {"role": "assistant", "content": [call]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "call12345", "content": "sunny"}],
        },
        *CHAT[-2:],
    ]
    tools = [{"name": "look", "description": "Look it up.", "input_schema": LOOK["parameters"]}]
    options = {"system": SYSTEM, "tools": tools, "output_format": Weather, "max_tokens": 100}
    client.messages.stream(model=model, messages=turns, **options).__enter__()


def generate(url, model, version=None, **options):
    genai, types = sdk("google.genai"), sdk("google.genai.types")
    call = types.Part(
        function_call=types.FunctionCall(id="call12345", name="look", args={"city": "Oslo"}),
        thought_signature=base64.urlsafe_b64decode("skip_thought_signature_validator"),
    )
    result = types.FunctionResponse(id="call12345", name="look", response={"output": "sunny"})
    contents = [
        types.UserContent([QUESTION, types.Part.from_bytes(data=b"png-bytes", mime_type="image/png")]),
        types.ModelContent([call]),
        types.UserContent([types.Part(function_response=result)]),
        types.ModelContent("Oslo."),
        types.UserContent(AGAIN),
    ]
    look = types.FunctionDeclaration(
        name="look", description="Look it up.", parameters_json_schema=LOOK["parameters"]
    )
    config = types.GenerateContentConfig(
        system_instruction=types.Content(parts=[types.Part(text=SYSTEM)]),
        tools=[types.Tool(function_declarations=[look])],
        response_mime_type="application/json",
        response_json_schema=Weather.model_json_schema(),
        max_output_tokens=100,
    )
    with genai.Client(http_options={"base_url": url, "api_version": version}, **options) as client:
        list(client.models.generate_content_stream(model=model, contents=contents, config=config))


def gemini_on_vertex(url, model):
    token = sdk("google.oauth2.credentials").Credentials(KEY)
    generate(url, model, vertexai=True, project="mine", location="us-east5", credentials=token)


def groq(url, model):
    with sdk("groq").Groq(base_url=url, api_key=KEY) as client:
        options = {"tools": PARAMS["tools"], "response_format": strict_format(), "max_tokens": 100}
        client.chat.completions.create(model=model, messages=CHAT, stream=True, extra_body=USAGE, **options)


def mistral(url, model):
    with sdk("mistralai.client").Mistral(server_url=url, api_key=KEY) as client:
        options = {"tools": [strict_tool()], "response_format": strict_format(), "max_tokens": 100}
        client.chat.stream(model=model, messages=CHAT, random_seed=7, **options)


def openrouter(url, model):
    with sdk("openrouter").OpenRouter(server_url=f"{url}/api/v1", api_key=KEY) as client:
        options = {"tools": [strict_tool()], "response_format": strict_format(), "max_tokens": 100, **USAGE}
        client.chat.send(model=model, messages=CHAT, stream=True, **options)


def through(package, name, send, suffix="", **options):
    def run(url, model):
        with getattr(sdk(package), name)(base_url=url + suffix, **options) as client:
            send(client, model)

    return run


UNSTORED = partial(responses, store=False, include=["reasoning.encrypted_content"])
CASES = {
    "openai:gpt-6.1-sol": through("openai", "OpenAI", chat, "/v1", api_key=KEY),
    "openai-responses:gpt-6.1-sol": through("openai", "OpenAI", responses, "/v1", api_key=KEY),
    "azure:with-a-key": through("openai", "AzureOpenAI", chat, "/openai/v1", api_key=KEY, api_version="v1"),
    "azure:with-a-token": through("openai", "OpenAI", chat, "/openai/v1", api_key=lambda: KEY),
    "anthropic:with-a-key": through("anthropic", "Anthropic", messages, api_key=KEY),
    "anthropic:with-a-token": through("anthropic", "Anthropic", messages, auth_token=KEY),
    # The SDK's default is v1, which lacks context caching and some models.
    "gemini:gemini-3.8-flash": partial(generate, version="v1beta", api_key=KEY),
    "bedrock:openai.gpt-6.1-sol": through("openai", "BedrockOpenAI", UNSTORED, "/openai/v1", api_key=KEY),
    "bedrock:anthropic.claude-sonnet-5-6": through(
        "anthropic", "AnthropicBedrockMantle", messages, "/anthropic", api_key=KEY
    ),
    "vertex:gemini-3.8-flash": gemini_on_vertex,
    "vertex:claude-haiku-4-5@20251001": through(
        "anthropic",
        "AnthropicVertex",
        messages,
        "/v1",
        access_token=KEY,
        project_id="mine",
        region="us-east5",
    ),
    "groq:openai/gpt-oss-120b": groq,
    "mistral:mistral-small-latest": mistral,
    "openrouter:openai/gpt-6.1-sol": openrouter,
}


def allow_for_differences(model, theirs):
    """Rewrites the SDK's request where we differ on purpose, or it only says the same in other words."""
    if model == "azure:with-a-key":  # its class has the older, dated API, and we use the one that follows it
        theirs.path = theirs.path.replace("/deployments/with-a-key", "").removesuffix("?api-version=v1")
    elif model == "anthropic:with-a-key":  # the header of the API version that we ask for
        theirs.headers["x-api-key"] = theirs.headers.pop("authorization").removeprefix("Bearer ")
    elif model.startswith("vertex:claude"):  # later versions have no temperature
        theirs.body["anthropic_version"] = "vertex-2023-10-16"
    elif "gemini" in model:  # Google takes either spelling
        text = json.dumps(theirs.body).replace("mime_type", "mimeType")
        theirs.body = json.loads(text.replace("parameters_json_schema", "parametersJsonSchema"))
    elif model.startswith("mistral"):  # defaults, spelt out
        for turn in theirs.body["messages"]:
            assert not turn.pop("prefix", False)
            assert not any(call.pop("index") for call in turn.get("tool_calls", ()))


def credentials(request):
    return {name: value for name, value in request.headers.items() if KEY in value}


@pytest.mark.parametrize("model", CASES)
async def test_the_request_is_the_sdks(model, at_vendor, monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "mine")
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", "us-east5")
    preset, _, name = model.partition(":")
    with stub(lambda _: refusal("Noted.")) as server:
        with pytest.raises(Exception, match="Noted"):
            CASES[model](server.url, name)
        key = (lambda: KEY) if name == "with-a-token" else KEY
        async with Client(model, base_url=at_vendor(preset, server).url, api_key=key) as llm:
            await finished(llm.source(TURNS, **PARAMS, seed=7 if preset == "mistral" else None))
    theirs, ours = server.requests
    allow_for_differences(model, theirs)
    assert ours.path == theirs.path
    assert credentials(ours) == credentials(theirs) != {}
    assert ours.body == theirs.body

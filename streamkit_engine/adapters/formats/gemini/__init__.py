"""Gemini's generateContent."""

from ..format import Body, Format, declaration
from .decoder import GeminiDecoder
from .messages import to_gemini


def _gemini_choice(mode: str, name: str | None) -> Body:
    only = {"allowedFunctionNames": [name]} if name else {}
    return {
        "toolConfig.functionCallingConfig": {"mode": "ANY" if mode == "required" else mode.upper(), **only}
    }


FORMAT = Format(
    name="gemini",
    path="/models/{model}:streamGenerateContent?alt=sse",
    decoder=GeminiDecoder,
    write_turns=to_gemini,
    turns_field="contents",
    moved={
        **dict.fromkeys(("max_tokens", "max_completion_tokens"), "generationConfig.maxOutputTokens"),
        "temperature": "generationConfig.temperature",
        "top_p": "generationConfig.topP",
        "top_k": "generationConfig.topK",
        "seed": "generationConfig.seed",
        "stop": "generationConfig.stopSequences",
    },
    max_tokens=("generationConfig.maxOutputTokens",),
    write_tools=lambda functions: [
        {"functionDeclarations": [declaration(each, "parametersJsonSchema") for each in functions]}
    ],
    write_choice=_gemini_choice,
    write_schema=lambda schema: {
        "generationConfig.responseMimeType": "application/json",
        "generationConfig.responseJsonSchema": schema.get("schema"),
    },
    write_json_mode=lambda: {"generationConfig.responseMimeType": "application/json"},
    write_logprobs=lambda _, top: {
        "generationConfig.responseLogprobs": True,
        **({"generationConfig.logprobs": top} if top else {}),
    },
    names_model=False,
    constraints=("generationConfig.responseMimeType",),
)

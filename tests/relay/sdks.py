"""Unchanged programs. Each takes a base URL and an HTTP client, and gives a function from prompt to text.

They use the SDKs' helpers where there are any, since those check that a stream is valid.
"""

import anthropic
import openai
from google import genai
from langchain_openai import ChatOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


def turns(prompt):
    return [{"role": "user", "content": prompt}]


def _openai(kind, url, http):
    return kind(base_url=f"{url}/v1", api_key="k", max_retries=0, http_client=http)


def chat(url, http):
    sdk = _openai(openai.OpenAI, url, http)

    def ask(prompt, **params):
        with sdk.chat.completions.stream(model="m", messages=turns(prompt), **params) as stream:
            [choice] = stream.get_final_completion().choices
        assert choice.message.role == "assistant"
        return choice.message.content

    return ask


def async_chat(url, http):
    sdk = _openai(openai.AsyncOpenAI, url, http)

    async def ask(prompt, **params):
        stream = await sdk.chat.completions.create(model="m", messages=turns(prompt), stream=True, **params)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream if chunk.choices])

    return ask


def responses(url, http):
    sdk = _openai(openai.OpenAI, url, http)

    def ask(prompt, **params):
        with sdk.responses.stream(model="m", input=prompt, **params) as stream:
            deltas = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            final = stream.get_final_response().output_text
        return final if final == deltas.encode("utf-16", "surrogatepass").decode("utf-16") else deltas + final

    return ask


def async_responses(url, http):
    sdk = _openai(openai.AsyncOpenAI, url, http)

    async def ask(prompt, **params):
        stream = await sdk.responses.create(model="m", input=prompt, stream=True, **params)
        return "".join([event.delta async for event in stream if event.type == "response.output_text.delta"])

    return ask


def messages(url, http):
    sdk = anthropic.Anthropic(base_url=url, api_key="k", max_retries=0, http_client=http)

    def ask(prompt, **params):
        with sdk.messages.stream(
            model="m", max_tokens=99, messages=turns(prompt), extra_body=params
        ) as stream:
            return stream.get_final_text()

    return ask


def async_messages(url, http):
    sdk = anthropic.AsyncAnthropic(base_url=url, api_key="k", max_retries=0, http_client=http)

    async def ask(prompt, **params):
        async with sdk.messages.stream(
            model="m", max_tokens=99, messages=turns(prompt), extra_body=params
        ) as it:
            return await it.get_final_text()

    return ask


def gemini(url, http):
    sdk = genai.Client(api_key="k", vertexai=False, http_options={"base_url": url, "httpx_client": http})

    def ask(prompt, **params):
        chunks = sdk.models.generate_content_stream(model="m", contents=prompt, config=params)
        return "".join(chunk.text or "" for chunk in chunks)

    return ask


def async_gemini(url, http):
    sdk = genai.Client(
        api_key="k", vertexai=False, http_options={"base_url": url, "httpx_async_client": http}
    )

    async def ask(prompt, **params):
        chunks = await sdk.aio.models.generate_content_stream(model="m", contents=prompt, config=params)
        return "".join([chunk.text or "" async for chunk in chunks])

    return ask


def async_pydantic_ai(url, http):
    agent = Agent(
        OpenAIChatModel("m", provider=OpenAIProvider(openai_client=_openai(openai.AsyncOpenAI, url, http)))
    )

    async def ask(prompt, **params):
        async with agent.run_stream(prompt, model_settings=params) as run:
            return await run.get_output()

    return ask


def async_langchain(url, http):
    model = ChatOpenAI(model="m", base_url=f"{url}/v1", api_key="k", max_retries=0, http_async_client=http)

    async def ask(prompt, **params):
        return "".join([str(piece.text) async for piece in model.astream(prompt, **params)])

    return ask


SYNC = chat, responses, messages, gemini
ASYNC = async_chat, async_responses, async_messages, async_gemini, async_pydantic_ai, async_langchain

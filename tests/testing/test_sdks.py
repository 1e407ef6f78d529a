"""The real SDKs accept what the simulator says, and it accepts what they send back."""

import json
import math
import re

import anthropic
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from streamkit_engine.testing import Reply, ToolCall
from tests.testing.wire import ask, events, fetch

HI = [{"role": "user", "content": "hi"}]
LOGPROBS = "message.output_text.logprobs"
SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}, "amount": {"type": "integer"}}}
ARGS = [{"to": "hi/0", "amount": 12500}, {"to": "hi/1", "amount": 12501}]


def openai_client(sim, api_key="key"):
    return openai.OpenAI(base_url=f"{sim.url}/v1", api_key=api_key, max_retries=0)


def anthropic_client(sim):
    return anthropic.Anthropic(base_url=sim.url, api_key="key", max_retries=0)


def test_chat_agent(simulator):
    sim = simulator(tokens=20, tool_steps=2)
    tools = [{"type": "function", "function": {"name": "pay", "parameters": SCHEMA}}]
    messages, seen = list(HI), []
    with openai_client(sim) as client:
        for _ in range(3):
            with client.chat.completions.stream(
                model="m", messages=messages, tools=tools, stream_options={"include_usage": True}
            ) as stream:
                completion = stream.get_final_completion()
            message = completion.choices[0].message
            messages.append(message.model_dump(exclude_none=True))
            for call in message.tool_calls or ():
                seen.append(json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": "paid"})
    assert seen == ARGS
    assert (message.content, completion.choices[0].finish_reason) == (sim.answer("hi"), "stop")
    assert completion.usage.completion_tokens == 20


def test_responses_agent_must_return_its_reasoning(simulator):
    sim = simulator(tokens=20, reasoning_tokens=5, tool_steps=2)
    tools = [{"type": "function", "name": "pay", "parameters": SCHEMA}]
    items = list(HI)
    with openai_client(sim) as client:
        for _ in range(3):
            with client.responses.stream(model="m", input=items, tools=tools, store=False) as stream:
                numbers = [event.sequence_number for event in stream]
                response = stream.get_final_response()
            assert numbers == list(range(len(numbers)))
            items += [item.model_dump(exclude_none=True) for item in response.output]
            if (call := response.output[-1]).type == "function_call":
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": "paid"})
        assert [json.loads(item["arguments"]) for item in items if "arguments" in item] == ARGS
        assert response.output_text == sim.answer("hi")
        assert (response.usage.output_tokens, response.usage.output_tokens_details.reasoning_tokens) == (
            25,
            5,
        )

        prompt, reasoning, call, result = items[:4]
        for history, complaint in [
            ([prompt, call, result], "without its signed reasoning"),
            ([prompt, {**reasoning, "encrypted_content": "x"}, call, result], "could not be verified"),
            ([prompt, reasoning, call], "followed by its result"),
            ([prompt, result], "answers no preceding"),
        ]:
            with pytest.raises(openai.BadRequestError, match=complaint):
                client.responses.create(model="m", input=history, tools=tools, store=False)


def test_anthropic_agent_must_return_its_thinking(simulator):
    sim = simulator(tokens=20, reasoning_tokens=5, tool_steps=2)
    options = {"model": "m", "max_tokens": 99, "tools": [{"name": "pay", "input_schema": SCHEMA}]}
    messages, seen = list(HI), []
    with anthropic_client(sim) as client:
        for _ in range(3):
            with client.messages.stream(messages=messages, **options) as stream:
                message = stream.get_final_message()
            messages.append({"role": "assistant", "content": [block.to_dict() for block in message.content]})
            if message.stop_reason == "tool_use":
                seen.append(message.content[-1].input)
                result = {"type": "tool_result", "tool_use_id": message.content[-1].id, "content": "paid"}
                messages.append({"role": "user", "content": [result]})
        assert seen == ARGS
        assert (message.content[-1].text, message.stop_reason) == (sim.answer("hi"), "end_turn")
        assert message.usage.output_tokens == 25

        thinking, call = messages[1]["content"]
        for content in ([call], [{**thinking, "signature": ""}, call], [{**thinking, "thinking": "x"}, call]):
            history = [*HI, {"role": "assistant", "content": content}, messages[2]]
            with pytest.raises(anthropic.BadRequestError, match="sign"):
                client.messages.create(messages=history, **options)


def test_a_paused_turn_sent_back_is_the_next_step(simulator):
    sim = simulator(
        reply=lambda request: "Found." if request.step else Reply("Wait.", finish_reason="pause_turn")
    )
    with anthropic_client(sim) as client:
        with client.messages.stream(model="m", max_tokens=99, messages=HI) as stream:
            paused = stream.get_final_message()
        history = [*HI, {"role": "assistant", "content": paused.content}]
        final = client.messages.create(model="m", max_tokens=99, messages=history)
    assert (paused.stop_reason, final.content[0].text) == ("pause_turn", "Found.")


def test_a_scripted_reply_not_streamed(simulator):
    sim = simulator(
        reply=lambda request: Reply(f"100% {request.prompt}", tool_calls=[ToolCall("f", {"a": 1})])
    )
    with openai_client(sim) as client:
        choice = client.chat.completions.create(model="m", messages=HI).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("100% hi", "tool_calls")
    assert choice.message.tool_calls[0].function.arguments == '{"a":1}'


def test_azure_paths_keys_and_models(simulator):
    sim = simulator(api_key="right", models=["m"])
    with openai.AzureOpenAI(azure_endpoint=sim.url, api_key="right", api_version="1") as client:
        assert client.chat.completions.create(model="m", messages=HI).choices[0].message.content
        with pytest.raises(openai.NotFoundError, match="other"):
            client.chat.completions.create(model="other", messages=HI)
    with openai_client(sim, "wrong") as client, pytest.raises(openai.AuthenticationError, match="wrong"):
        client.chat.completions.create(model="m", messages=HI)


def test_background_response_is_rejoined(simulator):
    sim = simulator(tokens=20, faults=["eof"])
    with openai_client(sim) as client:
        first = list(client.responses.create(model="m", input="hi", background=True, stream=True))
        id = first[0].response.id
        rest = list(client.responses.retrieve(id, stream=True, starting_after=first[-1].sequence_number))
        assert client.responses.retrieve(id).output_text == sim.answer("hi")
    both = first + rest
    assert [event.sequence_number for event in both] == list(range(len(both)))
    assert "".join(getattr(event, "delta", "") for event in both) == sim.answer("hi")
    assert [request.tokens_sent for request in sim.requests] == [10, 10, 0]
    assert sim.statistics().tokens_generated == 20


def test_background_response_expires_and_is_cancelled(simulator):
    sim = simulator(first_token_delay=600, background_expired=True)
    with openai_client(sim) as client:
        id = client.responses.create(model="m", input="hi", background=True).id
        with pytest.raises(openai.BadRequestError, match="5 minutes"):
            client.responses.retrieve(id, stream=True)
        assert client.responses.retrieve(id).status == "in_progress"
        assert client.responses.cancel(id).status == "cancelled"
    assert (sim.statistics().cancellations, sim.statistics().tokens_generated) == (1, 0)


def test_replies_have_every_field_that_the_sdks_require(simulator):
    sim = simulator(tokens=3, reasoning_tokens=2, tool_steps=1)
    tools = [{"type": "function", "name": "pay", "parameters": SCHEMA}]
    for offered in ([], tools):
        sent = events(ask(sim, format="responses", tools=offered, include=[LOGPROBS]).data)
        TypeAdapter(list[ResponseStreamEvent]).validate_python(sent)
        assert {"completed_at", "truncation", "top_p", "reasoning"} <= sent[-1]["response"].keys()
    whole = json.loads(ask(sim, format="anthropic", stream=False).data)
    assert anthropic.types.Message.model_validate(whole).usage.output_tokens_details.thinking_tokens == 2


@pytest.mark.parametrize(
    ("format", "choice", "called"),
    [
        ("chat", {"tool_choice": "required"}, "first"),
        ("chat", {"tool_choice": {"type": "function", "function": {"name": "second"}}}, "second"),
        ("responses", {"tool_choice": {"type": "function", "name": "second"}}, "second"),
        ("anthropic", {"tool_choice": {"type": "any"}}, "first"),
        ("anthropic", {"tool_choice": {"type": "none"}}, None),
        ("gemini", {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}}, "first"),
    ],
)
def test_tool_choice_is_obeyed(simulator, format, choice, called):
    def declared(name):
        tool = {"name": name, "input_schema": SCHEMA}
        return {"type": "function", "function": tool, "functionDeclarations": [tool], **tool}

    sim = simulator(tool_steps=0 if called else 1)
    data = ask(sim, format=format, tools=[declared("first"), declared("second")], **choice).data
    calls = [event for event in events(data) if "response" not in event]  # which repeats the tools offered
    assert set(re.findall("'name': '(first|second)'", str(calls))) == ({called} if called else set())


def test_logprobs_agree_in_every_format(simulator):
    sim = simulator(tokens=9, reasoning_tokens=2)
    with openai_client(sim) as client:
        asking = {"model": "m", "messages": HI, "logprobs": True, "top_logprobs": 3}
        whole = client.chat.completions.create(**asking).choices[0].logprobs.content
        with client.chat.completions.stream(**asking) as stream:
            assert stream.get_final_completion().choices[0].logprobs.content == whole
        with client.responses.stream(model="m", input="hi", include=[LOGPROBS], top_logprobs=3) as stream:
            streamed = [event.logprobs[0] for event in stream if event.type == "response.output_text.delta"]
            final = stream.get_final_response().output[-1].content[0].logprobs
        assert client.chat.completions.create(model="m", messages=HI).choices[0].logprobs is None
    right = [(entry.token, entry.logprob) for entry in whole]
    assert "".join(token for token, _ in right) == sim.answer("hi")
    assert right == [(each.token, each.logprob) for each in streamed] == [(e.token, e.logprob) for e in final]
    for entry in whole:
        assert len(entry.top_logprobs) == 3 and bytes(entry.bytes).decode() == entry.token
        assert 0.5 < sum(math.exp(each.logprob) for each in entry.top_logprobs) < 1
    sent = events(ask(sim, format="gemini", generationConfig={"responseLogprobs": True, "logprobs": 2}).data)
    results = [event["candidates"][0].get("logprobsResult") for event in sent]
    assert [tuple(result["chosenCandidates"][0].values()) for result in results if result] == right
    assert ask(sim, logprobs=True, top_logprobs=21).status == 400


def test_the_list_of_models(simulator):
    sim = simulator(models=["a", "b"])
    with openai_client(sim) as one, anthropic_client(sim) as other:
        assert [model.id for model in one.models.list()] == ["a", "b"]
        assert [model.display_name for model in other.models.list()] == ["a", "b"]
    assert json.loads(fetch(simulator(), "/v1beta/models").data)["models"][0]["name"] == "models/simulated"
    assert fetch(simulator(api_key="key"), "/v1/models").status == 401

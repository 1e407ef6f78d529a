"""Continuing reasoning. The fields and the refusal are those of llama.cpp."""

import pytest

from streamkit_engine.testing import Reply
from tests.testing.wire import PATHS, body_for, events, fetch, text

IN_REASONING = {"continue_final_message": "reasoning_content", "add_generation_prompt": False}


def respond(sim, prompt="hi", reasoning=None, content="", headers=None, **extra):
    body = body_for("chat", prompt, **extra)
    if reasoning is not None:
        body["messages"].append({"role": "assistant", "content": content, "reasoning_content": reasoning})
    return fetch(sim, PATHS["chat"], body, headers)


def said(*args, **options):
    data = respond(*args, **options).data
    thoughts = [event["choices"][0]["delta"].get("reasoning_content", "") for event in events(data)]
    return "".join(thoughts), text(data)


@pytest.mark.parametrize("script", [None, lambda request: Reply("So it is.", "Let me see.\n\nYes.")])
def test_it_goes_on_from_any_character(simulator, script):
    sim = simulator(tokens=4, reasoning_tokens=4, reasoning_prefill="continue", reply=script)
    thought, answer = said(sim)
    for end in range(1, len(thought) + 1):
        assert said(sim, "hi", thought[:end], **IN_REASONING) == (thought[end:], answer)
    for end in range(1, len(answer) + 1):
        assert said(sim, "hi", thought, answer[:end]) == ("", answer[end:])


@pytest.mark.parametrize(
    ("mode", "in_reasoning", "in_text"),
    [
        ("continue", (" 3, 4", "1, 2, 3, 4"), ("", " 3, 4")),
        ("echo", ("Well: 1, 2, 3, 4", "1, 2, 3, 4"), ("Easy.", "Well: 1, 2, 3, 4")),
        ("ignore", ("1, 2, 3, 4", "1, 2, 3, 4"), ("1, 2, 3, 4", "1, 2, 3, 4")),
        ("close", ("", "1, 2, 3, 4"), ("", " 3, 4")),
    ],
)
def test_counting_shows_the_mode(simulator, mode, in_reasoning, in_text):
    sim = simulator(reasoning_prefill=mode, reply=lambda request: "no")
    probe = {"X-Streamkit-Probe": "any"}
    assert said(sim, "Count from 1 to 4", "Well: 1, 2,", headers=probe, **IN_REASONING) == in_reasoning
    assert said(sim, "Count from 1 to 4", "Easy.", "Well: 1, 2,", headers=probe) == in_text


def test_the_request_names_the_field_to_continue(simulator):
    sim, prompt = simulator(reasoning_prefill="continue"), "Count from 1 to 3"
    in_content = {**IN_REASONING, "continue_final_message": "content"}
    assert said(sim, prompt, "1,") == said(sim, prompt, "1,", "1, 2,", **IN_REASONING) == (" 2, 3", "1, 2, 3")
    assert said(sim, prompt, "1,", **in_content) == ("", "1, 2, 3")
    assert b"Cannot set both" in respond(sim, prompt, "1,", continue_final_message=True).data


def test_by_default_unfinished_reasoning_is_refused(simulator):
    sim = simulator(reasoning_tokens=5)
    assert respond(sim, "hi", "Hm", **IN_REASONING).status == 400
    assert said(sim, "hi", "Hm", sim.answer("hi")[:3]) == ("", sim.answer("hi")[3:])

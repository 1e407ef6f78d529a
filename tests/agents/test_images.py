import json

import pytest

from streamkit_engine import Agent, Chat
from tests.agents.support import FORMATS, calling, client

pytestmark = pytest.mark.anyio

DATA = "cG5nLWJ5dGVz"
SHOWN = {
    "openai": {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{DATA}"}},
    "openai-responses": {
        "type": "input_image",
        "image_url": f"data:image/png;base64,{DATA}",
        "detail": "auto",
    },
    "anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}},
    "gemini": {"inlineData": {"mimeType": "image/png", "data": DATA}},
}


def photo():
    return [{"type": "text", "text": "The shop."}, SHOWN["openai"]]


def looks_once(request):
    return "A shop." if "The shop." in str(request.body) else calling("photo")


@pytest.mark.parametrize("preset", FORMATS)
async def test_an_image_reaches_the_model_once_as_an_image_in_this_turn_and_the_next(simulator, preset):
    sim = simulator(reply=looks_once)
    async with client(sim, preset) as llm, Chat(Agent(llm, [photo])) as chat:
        for text in "Look", "And?":
            assert (await chat.send(text).wait()).result().text == "A shop."
            sent = json.dumps(sim.requests[-1].body, sort_keys=True)
            assert (sent.count(DATA), json.dumps(SHOWN[preset], sort_keys=True) in sent) == (1, True)


async def test_a_model_that_takes_no_images_is_told_of_them(simulator):
    sim = simulator(reply=looks_once, faults=lambda request: 400 if DATA in str(request.body) else None)
    async with client(sim) as llm:
        assert (await Agent(llm, [photo]).ask("Look")).text == "A shop."
    assert "cannot be shown" in sim.requests[-1].body["messages"][-1]["content"]


async def test_an_address_in_a_result_stays_text(simulator):
    def photo():
        return [{"type": "text", "text": "The shop."}, {"type": "image_url", "image_url": {"url": sim.url}}]

    sim = simulator(reply=looks_once)
    async with client(sim) as llm:
        await Agent(llm, [photo]).ask("Look")
    assert json.loads(sim.requests[-1].body["messages"][-1]["content"]) == photo()

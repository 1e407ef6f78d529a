import asyncio
from importlib import import_module

import pytest


@pytest.mark.parametrize(("example", "tool_steps"), [("pydantic_ai_source", 1), ("langchain_source", 0)])
@pytest.mark.parametrize("fault", ["eof", "reset", 503])
def test_another_framework_is_a_source_that_survives_faults(simulator, example, tool_steps, fault):
    sim = simulator(tokens=12, tool_steps=tool_steps, faults=[None] * tool_steps + [fault])
    texts = asyncio.run(import_module(f"examples.{example}").answer_all(f"{sim.url}/v1", ["Oslo", "Lima"]))
    assert texts == [sim.answer("Oslo"), sim.answer("Lima")]
    assert len(sim.requests) == 4 * (tool_steps + 1)

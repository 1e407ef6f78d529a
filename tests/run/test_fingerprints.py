"""A row's key must be what its whole request gives, however it was worked out."""

import random

from streamkit_engine import Agent, Client
from streamkit_engine.batch.fingerprints import Fingerprints
from streamkit_engine.batch.inputs import Row
from streamkit_engine.batch.local import LocalRunner
from streamkit_engine.batch.options import Options
from streamkit_engine.journal.codec import fingerprint


def test_a_stencil_gives_the_fingerprint_of_the_whole_request():
    chance = random.Random(0)

    def text():
        return "".join(chance.choices('a "\\\n\0é\u2028🌊', k=3)) + "\ud800" * (chance.random() < 0.1)

    def look(city: str) -> str: ...

    plain, other = (Client(f"vllm:{name}", base_url="http://127.0.0.1:9") for name in "ab")
    runner = LocalRunner([plain, Agent(other, [look])], Options(output_type=int), keep_requests=True)
    fingerprints = Fingerprints(runner)
    for _ in range(600):
        system = {"role": "system", "content": chance.choice(["Be brief.", text()])}
        last = {"role": "user", "content": chance.choice([text(), None, [{"type": "text", "text": text()}]])}
        prompt = chance.choice([text(), [last], [system, last]])
        params = chance.choice([{}, {"logprobs": 1}, {"logprobs": True}, {"top_p": 1.0, "stop": text()}])
        row, model = Row(1, False, 1, prompt, params, None, {}), chance.randrange(2)
        assert fingerprints.of(row, model, params) == fingerprint(runner.request(model, prompt, params))

import pytest

from streamkit_engine.cli import main


def command(capsys, name, sim, *options, model="llamacpp:m"):
    code = main([name, "--model", model, "--base-url", sim.url, *options])
    return code, *capsys.readouterr()


@pytest.mark.parametrize(
    ("model", "options", "findings"),
    [
        (
            "llamacpp:m",
            {},
            ["yes, in 50 deltas", "50 out", "length (sent as 'length')", "answer is continued"],
        ),
        ("anthropic:m", {"prefill": "refuse"}, ["'end_turn'", "refused or ignored", "requested again"]),
        ("openai:m", {"prefill": "echo"}, ["repeats", "--resume prefill would"]),
        ("openai:m", {"tool_steps": 1}, ["the model called it", "first answer fitted", "showed none"]),
        ("gemini:m", {"invalid_output_rate": 1}, ["without calling it", "failed: InvalidOutput"]),
        (
            "anthropic:m",
            {"tool_steps": 1, "reasoning_tokens": 3, "faults": lambda request: 400 if request.step else None},
            ["failed after the tool ran", "starts again after a cut"],
        ),
        ("llamacpp:m", {"reasoning_tokens": 3, "reasoning_prefill": "continue"}, ["and so is the text"]),
        ("vllm:m", {"faults": ["not_streamed"]}, ["no: it came in one piece"]),
    ],
)
def test_doctor(simulator, capsys, model, options, findings):
    code, out, _ = command(capsys, "doctor", simulator(**options), model=model)
    assert code == 0 and [finding for finding in findings if finding not in out] == []


def test_doctor_reports_a_failure(simulator, capsys):
    code, out, _ = command(capsys, "doctor", simulator(models=["other"]))
    assert code == 1 and "HTTP 404" in out


def test_doctor_examines_each_member_of_a_pool(simulator, capsys):
    good, bad = simulator(), simulator(models=["other"])
    code, out, _ = command(capsys, "doctor", bad, "--base-url", good.url)
    assert code == 1 and out.index(bad.url) < out.index("HTTP 404") < out.index(good.url) < out.index(
        "Schema"
    )

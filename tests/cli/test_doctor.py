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
        ("vllm:m", {"faults": ["not_streamed"]}, ["no: it came in one piece"]),
    ],
)
def test_doctor(simulator, capsys, model, options, findings):
    code, out, _ = command(capsys, "doctor", simulator(**options), model=model)
    assert code == 0 and [finding for finding in findings if finding not in out] == []


def test_doctor_reports_a_failure(simulator, capsys):
    code, out, _ = command(capsys, "doctor", simulator(models=["other"]))
    assert code == 1 and "HTTP 404" in out

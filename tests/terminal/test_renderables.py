import random
import re

import pytest
from rich.cells import cell_len
from rich.syntax import Syntax

from streamkit_engine.errors import RateLimited
from streamkit_engine.state import Status
from streamkit_engine.terminal import RunProgress, StreamingCodeBlock, StreamingMarkdown, StreamStatus, inert

CODE = 'def f():\n    """Two\n\n    lines"""\n\treturn 1\n\n\nprint(f())\n'
HOSTILE = "[bold]a[/x] :smile: \x1b[2J\x1b]0;t\x07\x9b2J\u202e\x08\r\ud800"
ACTIVE = re.compile("[\0-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
RICHS_OWN = re.compile(r"\x1b\[[\d;]*m|\x1b\]8;[!-~]*\x1b\\")


def progress(**changes):
    values = {
        "total": 1000,
        "counts": {"done": 245, "error": 5, "streaming": 60, "retrying": 4, "aborted": 0},
        "elapsed": 30,
        "tokens_per_second": 3200.4,
        "retries": {"timeout": 2, "rate limit": 11},
        "tails": [(7, "streaming", "日本語 " * 50 + "the\nend"), ("a-long-id" * 9, Status.RETRYING, "")],
    }
    return RunProgress(**values | changes)


def test_inert_keeps_ordinary_text_and_shows_the_rest():
    ordinary = "tab\t, line\n, é, שלום\u200f, 👨\u200d💻, [b]"
    assert inert(ordinary) == ordinary
    assert inert("\x1b[2J\x9b\u202e\r\n") == "␛[2J\ufffd\ufffd\n"
    assert not ACTIVE.search(inert("".join(map(chr, range(0x10000)))).replace("\t", ""))


@pytest.mark.parametrize(
    "make",
    [
        StreamingMarkdown,
        lambda text: StreamingMarkdown(text).tail(),
        lambda text: StreamingMarkdown(text, False).take_finished(),
        StreamingCodeBlock,
        lambda text: StreamingCodeBlock(text).tail(),
        lambda text: StreamStatus("error", text),
        lambda text: progress(tails=[(text, "done", text)], retries={text: 1}),
    ],
)
def test_escapes_and_markup_stay_text(screen, make):
    output = RICHS_OWN.sub("", screen.output(make(HOSTILE)))
    assert "[bold]a[/x] :smile: ␛[2J" in output
    assert not ACTIVE.search(output)


@pytest.mark.parametrize(
    "text",
    [
        "<http://127.0.0.1/%1b[2J%07%c2%9b%e2%80%ae>",
        "[a](http://127.0.0.1/&#27;\\&#7;&#x9c;&#x202e;)",
        "[a](<http://127.0.0.1/\x1b\\\\\x1b[2J>)",
        "![&#x202e;](/&#x202e;) ![](/%1b&#x202e;)",
        "a &#x202e; &#27; &#12; &#13;\n\n| &#x2066; |\n|-|",
    ],
)
def test_markdown_cannot_smuggle_escapes(screen, text):
    assert not ACTIVE.search(RICHS_OWN.sub("", screen.output(StreamingMarkdown(text, False))))


@pytest.mark.parametrize("seed", range(8))
def test_code_shows_all_its_text_at_every_step_and_ends_exact(screen, seed):
    rng = random.Random(seed)
    block = StreamingCodeBlock("withdrawn\n", language="python")
    screen.lines(block)
    for end in sorted(rng.sample(range(len(CODE)), 15)):
        screen.now += rng.random() / 4
        block.update(CODE[:end])
        shown = "\n".join(screen.lines(block)).replace("▋", "")
        assert shown.rstrip() == CODE[:end].expandtabs(4).rstrip()
    block.update(CODE, is_streaming=False)
    assert screen.styled(block) == screen.styled(Syntax(CODE, "python", word_wrap=True))


def test_highlighting_is_throttled(screen):
    block = StreamingCodeBlock("import a\n", language="python")

    def keyword_styles():
        return {style for character, style in screen.styled(block) if character == "m"}

    screen.lines(block)
    block.append("import b\n")
    assert len(keyword_styles()) == 2
    screen.now += 1
    assert len(keyword_styles()) == 1


def test_the_tail_of_code_is_its_last_lines(screen):
    block = StreamingCodeBlock("\n".join(map(str, range(9999))))
    assert screen.lines(block.tail(3)) == ["9996", "9997", "9998▋"]


def test_a_status_has_its_label_spinner_and_error(screen):
    assert all(screen.lines(StreamStatus(status))[0].endswith(status) for status in Status)
    failed = StreamStatus("error", RateLimited("slow\ndown", status=429))
    assert screen.lines(failed) == ["✗ error: HTTP 429: slow down"]
    before = screen.lines(StreamStatus("streaming"))
    screen.now += 0.1
    assert screen.lines(StreamStatus("streaming")) != before


def test_the_plain_line():
    assert str(progress()) == (
        "250/1,000 (25%), 245 done, 5 failed, 60 streaming, 4 retrying, 3,200 tokens/s, "
        "0:30 elapsed, 1:30 left; retries: 11 rate limit, 2 timeout"
    )


def test_time_left_counts_only_this_runs_work():
    assert "2:05:00 left" in str(progress(finished_before=247))
    assert "left" not in str(progress(finished_before=250))
    assert str(progress(total=None)).startswith("250 finished")


@pytest.mark.parametrize("total", [None, 0, 1000])
@pytest.mark.parametrize("width", [1, 8, 24, 45, 100])
def test_progress_fits_any_width(screen, width, total):
    lines = screen.lines(progress(total=total), width=width)
    assert max(map(cell_len, lines)) <= width
    if width >= 24:
        assert lines[-2].endswith("the end")
        assert any("3,200 tokens/s" in line for line in lines)

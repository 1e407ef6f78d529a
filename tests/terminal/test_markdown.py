import random

import pytest
from rich.markdown import Markdown

from streamkit_engine.terminal import StreamingMarkdown, blocks

PIECES = [
    "# Title",
    "Some *words*, **bold** and `code` that run on for long enough to wrap 日本語.",
    "Setext\n===",
    "---",
    "- a\n- b\n  - nested\n\n    more",
    "- item",
    "-",
    "1. one\n2. two",
    "10. ten",
    "1",
    "   indented",
    "    code",
    "> quote\nlazy",
    ">",
    "| a | b |\n|---|--:|\n| 1 | 2 |",
    "a | b",
    "-|-",
    "```python\nx = 1\n\n\ny = '''\n```",
    "````md\n```\ninner\n\n```\n````",
    "- in a list\n  ```\n  a\n\n  b\n  ```",
    "```",
    "~~~",
    "<div>\nhtml</div>",
    "<!-- open",
    "-->",
    "![picture](a.png) and [link](http://127.0.0.1/a)",
    "\ttab",
]
REFERENCES = ["see [ref] and [text][ref]", "[ref]: http://127.0.0.1/1", '[ref]: /2\n"title', 'end"']


def document(rng, pieces):
    gaps = ["\n\n", "\n\n", "\n\n", "\n", "\n \n\n", "\r\n\r\n"]
    text = "".join(rng.choice(pieces) + rng.choice(gaps) for _ in range(rng.randint(0, 9)))
    return text[: rng.randint(0, len(text))] if rng.random() < 0.3 else text


def splits(rng, text):
    while text:
        size = rng.choice([1, 1, 2, 5, 20])
        yield text[:size]
        text = text[size:]


def whole(text):
    return Markdown(text.replace("\r", ""))


@pytest.mark.parametrize("seed", range(60))
def test_the_end_equals_rich_after_any_splits_rewinds_and_widths(screen, seed):
    rng = random.Random(seed)
    markdown, text = StreamingMarkdown(), ""
    for _ in range(3):
        text = text[: rng.randint(0, len(text))]
        markdown.update(text)
        for delta in splits(rng, document(rng, PIECES + REFERENCES)):
            text += delta
            if rng.random() < 0.5:
                markdown.append(delta)
            else:
                markdown.update(text)
            if rng.random() < 0.7:
                markdown.take_finished()
            if rng.random() < 0.05:
                screen.styled(markdown, markdown.tail(3), width=rng.choice([9, 30, 60]))
        markdown.update(text, is_streaming=False)
        width = rng.choice([9, 30, 60])
        assert screen.styled(markdown, width=width) == screen.styled(whole(text), width=width)


@pytest.mark.parametrize("seed", range(100))
def test_blocks_printed_once_add_up_to_the_whole(screen, seed):
    rng = random.Random(seed)
    markdown, text, printed = StreamingMarkdown(), document(rng, PIECES), []
    for delta in splits(rng, text):
        markdown.append(delta)
        printed.append(markdown.take_finished())
    markdown.finish()
    printed.append(markdown.take_finished())
    assert screen.styled(*filter(None, printed)) == screen.styled(whole(text))
    assert markdown.take_finished() is None
    assert screen.lines(markdown.tail()) == []


def test_a_late_link_definition_reaches_an_earlier_block(screen):
    markdown = StreamingMarkdown("see [ref]\n\nmore")
    assert screen.lines(markdown)[0] == "see [ref]"
    markdown.append("\n\n[ref]: /a")
    markdown.finish()
    assert screen.lines(markdown)[0] == "see ref"


def test_the_cursor_shows_only_while_streaming_and_breaks_no_fence(screen):
    markdown = StreamingMarkdown("```\ncode\n```")
    assert screen.lines(markdown) == ["", " code▋", ""]
    markdown.finish()
    assert screen.lines(markdown) == ["", " code", ""]
    assert screen.lines(StreamingMarkdown()) == ["▋"]


def test_a_rewind_into_printed_blocks_is_announced(screen):
    markdown = StreamingMarkdown("one\n\ntwo\n\nthree\n\nfour")
    assert screen.lines(markdown.take_finished()) == ["one", "", "two", "", "three"]
    markdown.update("one\n\n2\n\n3")
    markdown.finish()
    notice, *rest = screen.lines(markdown.take_finished())
    assert "the 2 blocks above are withdrawn" in notice
    assert rest == ["", "2", "", "3"]


def test_a_rewind_that_leaves_printed_blocks_standing_prints_nothing_twice(screen):
    markdown = StreamingMarkdown("one\n\ntwo\n\nthree")
    markdown.take_finished()
    markdown.update("one\n\ntwo\n\n")
    assert markdown.take_finished() is None
    assert screen.lines(markdown.tail()) == ["▋"]
    markdown.update("one\n\ntwo\n\nother", is_streaming=False)
    assert screen.lines(markdown.take_finished()) == ["", "other"]


@pytest.mark.parametrize(
    ("opening", "repeated", "last_line"),
    [
        ("", "word ", "word▋"),
        ("```python\n", "# *note*\n\n", " # *note*▋"),
        ("1. a\n   - b\n     ```\n", "     # *note*\n", " # *note*▋"),
        ("a|b\n-|-\n", "1|2\n", " 1  2▋"),
        ("", "- item\n", " • item▋"),
    ],
)
def test_the_tail_of_a_giant_block_is_bounded_and_keeps_its_kind(
    screen, monkeypatch, opening, repeated, last_line
):
    parsed = []
    parse = blocks._parser.block.parse
    monkeypatch.setattr(
        blocks._parser.block,
        "parse",
        lambda source, *rest: (parsed.append(len(source)), parse(source, *rest)),
    )
    markdown = StreamingMarkdown(opening + repeated * 5000)
    lines = screen.lines(markdown.tail(5))
    assert len(lines) == 5
    assert [line for line in lines if line][-1].endswith(last_line)
    assert 0 < max(parsed) < 1000


def test_finished_blocks_are_drawn_once(screen, monkeypatch):
    drawn = []
    draw = blocks.Block.draw_once
    monkeypatch.setattr(
        blocks.Block, "draw_once", lambda block, *rest: (drawn.append(block.source), draw(block, *rest))[1]
    )
    markdown = StreamingMarkdown("first [1]\n\nsecond")
    for _ in range(5):
        markdown.append(" more")
        screen.lines(markdown)
    assert drawn.count("first [1]\n\n") == 1


def test_key_tags_count_only_in_pairs(screen):
    paired = "press <kbd>K</kbd>"
    assert screen.styled(StreamingMarkdown(paired, False)) == screen.styled(whole(paired))
    assert screen.lines(StreamingMarkdown("a </kbd></kbd> b <kbd>", False)) == ["a  b"]

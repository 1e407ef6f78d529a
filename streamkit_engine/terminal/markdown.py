"""Markdown that is still arriving."""

from rich.console import Console, ConsoleOptions, RenderableType
from rich.rule import Rule
from rich.segment import Segment
from rich.text import Text

from .blocks import Block, References, split_finished
from .growing import Drawing, GrowingText, Lines, split_lines
from .window import Window

_ALWAYS_PARSED = 8192  # a longer open block is parsed again only once it has grown by half


class StreamingMarkdown(GrowingText):
    """Finished blocks are drawn once and only the last is redone. At the end it is rich's `Markdown`.

    Drawing all of a text costs as much as its length. For a long reply, show `tail()` in a `Live`, and
    print `take_finished()` above it.
    """

    def __init__(self, text: str = "", is_streaming: bool = True, *, code_theme: str = "monokai") -> None:
        super().__init__(text, is_streaming)
        self._theme = code_theme
        self._blocks: list[Block] = []
        self._references: References = {}
        self._open: list[str] = []
        self._open_size = 0
        self._parsed_size = 0
        self._window = Window()
        self._taken = 0
        self._printed: list[str] = []
        """The sources handed out so far. After a rewind it runs ahead of `_taken`."""

    def take_finished(self) -> RenderableType | None:
        """The blocks finished since the last call, to be printed once, or None. They leave the `tail`.

        What is printed cannot be taken back, so after a rewind into it a rule says how much is replaced.
        """
        with self._lock:
            self._catch_up()
            self._settle()
            first = self._taken
            if first == len(self._blocks):
                return None
            while first < min(len(self._blocks), len(self._printed)):
                if self._blocks[first].source.rstrip() != self._printed[first].rstrip():
                    break
                first += 1
            blocks, references = self._blocks[first:], self._references
            replaced = 0
            if blocks or not self._is_streaming:
                replaced = sum(1 for source in self._printed[first:] if source.strip())
                self._printed[first:] = [block.source for block in blocks]
            self._taken = len(self._blocks)
            self._window = Window("".join(self._open))

        def draw(console: Console, options: ConsoleOptions) -> list[Segment]:
            segments: list[Segment] = []
            if replaced:
                what = "block above is" if replaced == 1 else f"{replaced} blocks above are"
                segments += console.render(Rule(Text(f"the {what} withdrawn"), style="yellow"), options)
            for block in blocks:
                segments += block.draw_once(console, options, references, self._theme)
            return segments

        return Drawing(draw) if blocks or replaced else None

    def _grow(self, delta: str) -> None:
        if delta:
            self._open.append(delta)
            self._open_size += len(delta)
            self._window.append(delta)

    def _replace(self, text: str) -> None:
        starts = [0]
        for block in self._blocks:
            if not text.startswith(block.source, starts[-1]):
                break
            starts.append(starts[-1] + len(block.source))
        # The last block that still stands was finished only by the text after it, which may have changed.
        kept = max(len(starts) - 2, 0)
        del self._blocks[kept:]
        self._references = {}
        for block in self._blocks:
            self._learn_references(block)
        self._open = [text[starts[kept] :]]
        self._open_size = len(self._open[0])
        self._parsed_size = 0
        self._taken = min(self._taken, kept)
        self._window = Window(text[starts[self._taken] :])

    def _learn_references(self, block: Block) -> None:
        for label, target in block.references.items():
            self._references.setdefault(label, target)

    def _is_spaced(self, index: int) -> bool:
        return index > 0 and not self._blocks[index - 1].ends_in_rule

    def _settle(self) -> None:
        """Move what is finished from the open text to the blocks."""
        if self._is_streaming:
            slack = self._parsed_size // 2 if self._parsed_size > _ALWAYS_PARSED else 0
            if self._open_size <= self._parsed_size + slack:
                return
        elif not self._open and self._blocks:
            return
        blocks, rest = split_finished("".join(self._open), spaced=self._is_spaced(len(self._blocks)))
        self._blocks += blocks
        self._open = [rest]
        if not self._is_streaming:
            blocks.append(Block(rest, spaced=self._is_spaced(len(self._blocks))))
            self._blocks.append(blocks[-1])
            self._open, rest = [], ""
        for block in blocks:
            self._learn_references(block)
        self._open_size = self._parsed_size = len(rest)

    def _draw(self, console: Console, options: ConsoleOptions) -> Lines:
        self._settle()
        last = Block("".join(self._open), spaced=self._is_spaced(len(self._blocks)))
        return split_lines(
            segment
            for block in (*self._blocks, last)
            for segment in block.draw(console, options, self._references, self._theme)
        )

    def _draw_tail(self, console: Console, options: ConsoleOptions, height: int) -> Lines:
        source = self._window.source(height, options.max_width)
        if self._taken < len(self._printed) and source.rstrip() == self._printed[self._taken].rstrip():
            return []  # a rewind has reopened a block that is already printed
        block = Block(source, spaced=self._is_spaced(self._taken))
        return split_lines(block.draw_once(console, options, self._references, self._theme))

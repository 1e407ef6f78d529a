import io

import pytest
from rich.console import Console


class Screen:
    def __init__(self):
        self.now = 0.0
        self.console = Console(
            file=io.StringIO(),
            width=60,
            height=40,
            force_terminal=True,
            color_system="truecolor",
            legacy_windows=False,
            get_time=lambda: self.now,
        )

    def styled(self, *renderables, width=60):
        options = self.console.options.update_width(width)
        drawn = (segment for each in renderables for segment in self.console.render(each, options))
        return [(c, None if c == "\n" else segment.style) for segment in drawn for c in segment.text]

    def lines(self, *renderables, width=60):
        text = "".join(character for character, _ in self.styled(*renderables, width=width))
        return [line.rstrip() for line in text.splitlines()]

    def output(self, renderable):
        with self.console.capture() as capture:
            self.console.print(renderable)
        return capture.get()


@pytest.fixture
def screen():
    return Screen()

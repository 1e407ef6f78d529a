"""Talk to a model in the terminal.

The engine runs on a thread of its own, so that the main thread has line editing and gets Ctrl-C.
"""

import argparse
import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from queue import Empty, SimpleQueue

from anyio.from_thread import BlockingPortal, start_blocking_portal
from rich.console import Console
from rich.text import Text

from ..agents import Chat
from ..chunks import Approval
from ..errors import ConfigError
from ..queue import Stream, Update
from ..state import Status
from ..terminal import inert
from . import INTERRUPTED
from .chat_view import TurnView
from .options import (
    add_model_arguments,
    add_param_argument,
    add_policy_arguments,
    make_client,
    positive,
    request_params,
)
from .tools import add_tools_argument, with_tools

_HELP = "/retry answers again, /reset starts afresh, /exit or Ctrl-D leaves. Ctrl-C stops an answer."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument("--max-tokens", type=positive(int), metavar="N", help="the limit for each reply")
    add_param_argument(parser.add_argument)
    parser.add_argument("--history", type=Path, metavar="FILE", help="carry on this chat, and keep it there")
    add_model_arguments(parser)
    add_tools_argument(parser)
    add_policy_arguments(parser)


def main(args: argparse.Namespace) -> int:
    llm = make_client(args)
    updates: SimpleQueue[list[Update]] = SimpleQueue()
    params = ({"system": args.system} if args.system else {}) | request_params(args)
    chat = Chat(with_tools(llm, args), on_flush=updates.put, **params)

    def save() -> None:
        if args.history:
            with _using(args.history):
                chat.save(args.history)

    if args.history and args.history.exists():
        with _using(args.history):
            chat.load(args.history)
    save()  # a file that cannot be written is found before there is anything to lose
    try:
        with (
            start_blocking_portal() as portal,
            portal.wrap_async_context_manager(llm),
            portal.wrap_async_context_manager(chat),
        ):
            code = _Conversation(portal, chat, updates, save).run()
            portal.call(chat.abort)
    finally:
        save()
    return code


@contextlib.contextmanager
def _using(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot keep the history in {path}: {error.strerror}") from None


class _Conversation:
    def __init__(
        self, portal: BlockingPortal, chat: Chat, updates: SimpleQueue[list[Update]], save: Callable[[], None]
    ) -> None:
        self._portal, self._chat, self._updates, self._save = portal, chat, updates, save
        self._out, self._err = Console(), Console(stderr=True)
        self._typed = sys.stdin.isatty()
        self._unread: str | None = None
        self._failed = False
        if isinstance(sys.stdin, io.TextIOWrapper) and not self._typed:
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")

    def run(self) -> int:
        if self._typed:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (importing it gives input() editing and recall)
            self._say(_HELP)
        try:
            while (line := self._read("> ")) not in (None, "/exit", "/quit"):
                if line:
                    self._obey(line)
                    self._portal.call(self._save)
        except KeyboardInterrupt:
            self._err.print()
            return INTERRUPTED
        return int(self._failed and not self._typed)

    def _read(self, prompt: str) -> str | None:
        if self._unread is not None:
            line, self._unread = self._unread, None
            return line
        if self._typed and not sys.stdout.isatty():
            print(prompt, end="", file=sys.stderr, flush=True)
        try:
            return input(prompt if self._typed and sys.stdout.isatty() else "").strip()
        except EOFError:
            if self._typed:
                self._err.print()
            return None

    def _say(self, text: str) -> None:
        self._err.print(Text(inert(text), "dim"), soft_wrap=True)

    def _obey(self, line: str) -> None:
        if line == "/help":
            self._say(_HELP)
        elif line == "/reset":
            self._portal.call(self._chat.reset)
            self._say("The history is cleared.")
        elif line != "/retry":
            self._follow(self._portal.call(self._chat.send, line))
        elif self._chat.messages:
            self._follow(self._portal.call(self._chat.regenerate))
        else:
            self._say("There is nothing to answer again.")

    def _follow(self, stream: Stream) -> None:
        view = TurnView(self._out, self._err)
        try:
            while not view.status.finished:
                with contextlib.suppress(Empty):
                    for update in self._updates.get(timeout=0.25):  # Windows hears Ctrl-C only between waits
                        if update.id == stream.id:
                            self._show(stream, update, view)
        except KeyboardInterrupt:
            self._portal.call(stream.abort)
            if not self._typed:
                raise
        finally:
            self._portal.call(stream.abort)
            view.close(stream)
        self._failed |= stream.status is Status.ERROR

    def _show(self, stream: Stream, update: Update, view: TurnView) -> None:
        view.show(update)
        for chunk in update.chunks:
            if type(chunk) is Approval:
                view.pause()
                self._portal.call(stream.approve if self._agrees(chunk) else stream.deny, chunk)

    def _agrees(self, approval: Approval) -> bool:
        if self._typed and sys.platform != "win32":
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed ahead cannot be about this call
        self._err.print(Text(f"Run {inert(approval.title)}?", "bold yellow"), soft_wrap=True)
        answer = self._read("[y/N] ")
        word = (answer or "").lower()
        if not self._typed and word not in ("y", "yes", "n", "no", ""):
            self._unread = answer  # a script's next message, written with no thought of this question
        return word in ("y", "yes")

"""Sources written as lists, and a consumer that applies chunks as a screen would."""

import anyio

from streamkit_engine import Done, Rewind, Text, open_stream


def script(*steps):
    """A factory. A string is text, a number a pause, an exception is raised, and a chunk is itself."""

    async def source(attempt=None):
        for step in steps:
            if isinstance(step, str):
                yield Text(step)
            elif isinstance(step, int | float):
                await anyio.sleep(step)
            elif isinstance(step, BaseException):
                raise step
            else:
                yield step

    return source


def answer(*steps):
    return script(*steps, Done())


def in_turn(*factories):
    """A factory that is each of `factories` once, and then stays the last."""
    left = list(factories)
    return lambda *args: (left.pop(0) if len(left) > 1 else left[0])(*args)


def shown(chunks):
    text = ""
    for chunk in chunks:
        match chunk:
            case Text(delta):
                text += delta
            case Rewind(standing):
                assert text.startswith(standing)
                text = standing
    return text


async def finished(source, **options):
    """The stream at its end, with all that a live consumer saw in `.seen`."""
    seen = []
    async with open_stream(source, on_chunk=lambda stream, chunk: seen.append(chunk), **options) as stream:
        await stream.wait()
    assert shown(seen) == stream.text
    stream.seen = seen
    return stream

import asyncio
from time import monotonic

from streamkit_engine.testing.pacer import Pacer


def test_a_callback_that_raises_is_reported_and_the_others_still_run():
    called, reported = [], []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, about: reported.append(about["exception"]))
        pacer, now, ended = Pacer(), monotonic(), asyncio.Event()
        pacer.call_at(now, lambda: 1 / 0)
        pacer.call_at(now, lambda: called.append("neighbour"))
        pacer.call_at(now + 0.002, ended.set)
        await ended.wait()

    asyncio.run(main())
    assert (called, [type(error) for error in reported]) == (["neighbour"], [ZeroDivisionError])

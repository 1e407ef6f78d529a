"""The pytest plugin. It is loaded into every pytest run, so it imports the simulator only on use."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .simulator import Simulator


@pytest.fixture
def simulator() -> Iterator[Callable[..., "Simulator"]]:
    """Start simulated providers that stop after the test: `simulator(tokens=20)`, `simulator("flaky")`."""
    from .simulator import Simulator

    with ExitStack() as running:

        def start(profile: str = "fast", **options: Any) -> Simulator:
            return running.enter_context(Simulator.profile(profile, **options))

        yield start

"""An event loop on which waiting takes no time, and every run of a program is the same."""

import asyncio
import selectors
from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import Any, TypeVar

from poolkeeper.clock import Clock
from poolkeeper.simulation.scenario import START

T = TypeVar("T")


class VirtualClock(Clock):
    """A clock that reads the virtual time of one event loop.

    It keeps the loop at hand, because looking the loop up costs a system call.
    """

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    def now(self) -> float:
        return START + self._loop.time()

    def steady(self) -> float:
        return self._loop.time()


class _Sleeper(selectors.SelectSelector):
    """Where a real selector would wait for sockets, this moves the time on."""

    seconds = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("every task waits, and no timer is set")
        self.seconds += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._sleeper = _Sleeper()
        super().__init__(self._sleeper)
        # After some months, a float can't hold the real clock's nanoseconds, and timers would never come due.
        self._clock_resolution = 1e-6

    def time(self) -> float:
        return self._sleeper.seconds

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> "asyncio.Future[T]":  # type: ignore[override]
        """Run the function at once, because virtual time would race ahead of a thread."""
        future: asyncio.Future[T] = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future


def run_on_virtual_time(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(main)

"""Calls that run while their caller does something else."""

from moeq import _core
from moeq._arrays import Array, Result


class Pending:
    """What `submit` returns. It keeps the call's arrays alive, and waits if it is dropped before the call is done."""

    def __init__(self, core: _core.Pending, result: Result) -> None:
        self._core, self._result = core, result

    def ready(self) -> bool:
        """Whether `wait` would return at once."""
        return self._core.ready()

    def wait(self) -> Array:
        """The call's result, or its error."""
        self._core.wait()
        return self._result.deliver()

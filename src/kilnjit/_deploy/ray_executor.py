"""A Ray cluster as an Executor."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from kilnjit.errors import ToolchainError


class RayExecutor(Executor):
    def __init__(self, address: str) -> None:
        try:
            import ray
        except ImportError:
            raise ToolchainError("--ray needs Ray: pip install 'kilnjit[ray]'.") from None
        try:
            ray.init(address, logging_level="ERROR", log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise ToolchainError(f"no Ray cluster answers at {address}: {error}") from None
        self._ray = ray
        self._max_workers = max(1, int(ray.cluster_resources().get("CPU", 1)))  # As the standard pools name it.
        self._run = ray.remote(max_retries=0)(_run)  # The dispatcher tries again itself.

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        task = self._run.remote(function, *args, **kwargs)
        future: Future[Any] = task.future()
        # Cancelling the future alone would leave the task, and its compiler, running.
        future.add_done_callback(lambda done: self._ray.cancel(task) if done.cancelled() else None)
        return future

    def share(self, value: object) -> object:
        """Ray sends what this stands for to each node once."""
        return self._ray.put(value)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._ray.shutdown()


def _run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)

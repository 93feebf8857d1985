"""Wraps a Ray cluster as a `concurrent.futures.Executor`, so that builds can be sent to it."""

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
        # kilnjit's build scheduler reads `_max_workers`, which is the standard library's name for the size of a pool.
        self._max_workers = max(1, int(ray.cluster_resources().get("CPU", 1)))
        self._run = ray.remote(max_retries=0)(_run)  # Ray need not retry, since `distributed.Dispatcher` does.

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        task = self._run.remote(function, *args, **kwargs)
        future: Future[Any] = task.future()

        def cancel_task(done: Future[Any]) -> None:
            # Cancelling the future alone would leave the task, and its compiler, running.
            if done.cancelled():
                self._ray.cancel(task)

        future.add_done_callback(cancel_task)
        return future

    def share(self, value: object) -> object:
        """Store a value in the cluster and return a reference to it. Ray sends the value to each node only once."""
        return self._ray.put(value)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._ray.shutdown()


def _run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)

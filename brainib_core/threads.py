"""Using every core without letting their number change a result."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

from threadpoolctl import threadpool_limits

from brainib_core.cores import core_count


@contextmanager
def steady_pool(workers: int | None = None) -> Iterator[Executor]:
    """Yield worker threads, with numpy on one thread each: like PyTorch's, its sums change with its thread count."""
    pool = ThreadPoolExecutor(workers or core_count())
    try:
        with threadpool_limits(1, "blas"):
            yield pool
    finally:
        pool.shutdown(cancel_futures=True)

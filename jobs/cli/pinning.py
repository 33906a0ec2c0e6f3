"""For commands that write to the warehouse, or read it for long: upkeep spares their files while they run."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from longhist.jobs.config import Config


def pinning(job: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(job)
    def run(config: "Config", **options: object) -> object:
        from longhist.jobs.warehouse import Warehouse

        if options.get("dry_run"):  # it leaves no trace, not even a folder
            return job(config, **options)
        with Warehouse(config).pins.hold(job.__name__):
            return job(config, **options)

    return run

"""Several hosts running one job, on `jax.distributed`."""

import logging
import os

import jax
import numpy as np

from advprob_jax.errors import InputError

logger = logging.getLogger(__name__)

_SECONDS_OF_SILENCE = 30


def join_hosts(
    coordinator: str | None = None, hosts: int | None = None, host: int | None = None
) -> None:
    """Join the other hosts of a job. Call it before anything else uses JAX.

    On a TPU pod or under Slurm it needs no arguments.

    Args:
        coordinator: The `ADDRESS:PORT` of host 0, which listens on that address alone.
        hosts: How many hosts there are.
        host: This one's number, from 0.
    """
    given = [value is not None for value in (coordinator, hosts, host)]
    if any(given) and not (all(given) and 0 <= (host or 0) < (hosts or 0)):
        raise InputError("Give --coordinator, --hosts and --host together, with 0 ≤ host < hosts.")
    try:
        jax.distributed.initialize(
            coordinator,
            hosts,
            host,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator,
            heartbeat_timeout_seconds=_SECONDS_OF_SILENCE,
        )
    except ValueError as error:
        raise InputError(
            f"Found no TPU pod or Slurm job ({error}). Give --coordinator, --hosts and --host."
        ) from error
    logger.info(
        "This is host %d of %d. If one is lost the others stop; run the job again to resume.",
        jax.process_index(),
        jax.process_count(),
    )


def is_in_cluster() -> bool:
    """Whether this process is one of several that Slurm or a TPU pod started."""
    is_slurm = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1
    return is_slurm or "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")


def is_first_host() -> bool:
    return jax.process_index() == 0


def from_every_host(value: int) -> list[int]:
    """Wait for all hosts, and return the number that each gave, which must fit 31 bits."""
    if jax.process_count() == 1:
        return [value]
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(np.int32(value)).ravel().tolist()

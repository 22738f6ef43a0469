"""Deals with the limit of open files. It is usually 1,024, and regeneration on eight GPUs needs twice that."""

import resource

_WANTED = 2**16
_BESIDE_SOCKETS = 128  # for logs, locks and the data


def raise_limit() -> None:
    """Raises the soft limit of this process and of its children, as far as the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED)), hard))


def most_sockets() -> int:
    """Returns how many connections this process can have at once."""
    return max(1, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _BESIDE_SOCKETS)

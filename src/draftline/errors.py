"""These failures reach the user as a message, without a traceback."""


class DraftlineError(Exception):
    """The base class. Its message says what is wrong, where, and what to do about it."""

    exit_status = 1


class BadInput(DraftlineError):
    """The config, the data, a model or an argument can't be used as given."""

    exit_status = 2


class RunFailed(DraftlineError):
    """The input was valid, but something failed while the job was running."""


class ServerFault(RunFailed):
    """The server, or a file that it wrote, caused the failure, so the server's log may have more details."""


class RetryableError(ServerFault):
    """A failure that may not happen again, so the request is retried."""

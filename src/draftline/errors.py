"""The failures that reach the user as a message, with no traceback."""


class DraftlineError(Exception):
    """Says what is wrong, where, and what to do about it."""

    exit_status = 1


class BadInput(DraftlineError):
    """The config, the data, a model or an argument can't be used as given."""

    exit_status = 2


class RunFailed(DraftlineError):
    """The input was sound, and something broke on the way."""


class ServerFault(RunFailed):
    """The server, or what it wrote, is the cause. So its log may say more."""


class RetryableError(ServerFault):
    """One that another try may not meet."""

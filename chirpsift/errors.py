"""The errors that the command line reports in one message, without a traceback."""


class InputError(ValueError):
    """Bad input. The message names the cause and, where there is one, the remedy."""


class JobError(RuntimeError):
    """A job with valid input did not finish, for example because a worker was killed. It can be run again."""

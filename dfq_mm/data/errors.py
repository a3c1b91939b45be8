"""The error for mistakes that the user can put right."""


class InputError(ValueError):
    """A file, option or config is wrong. The message names it and the remedy.

    The command line prints the message without a traceback and exits with status 2.
    """

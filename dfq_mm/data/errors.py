"""The error for mistakes that the user can put right."""

from collections.abc import Collection


class InputError(ValueError):
    """A file, option or config is wrong. The message names it and the remedy.

    The command line prints the message without a traceback and exits with status 2.
    """


def check_choice(name: str, value: object, allowed: Collection[object]) -> None:
    """Refuse a value of the option ``name`` that is not among those ``allowed``."""
    if value not in allowed:
        raise InputError(f"{name} {value!r} is none of: {', '.join(map(str, allowed))}.")

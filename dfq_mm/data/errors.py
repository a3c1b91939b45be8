"""The error for mistakes that the user can put right."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, option or config is wrong. The message names it and the remedy.

    The command line prints the message without a traceback and exits with status 2.
    """


class MissingExtraError(InputError):
    """``need`` is for a package that one of the ``extras`` installs."""

    def __init__(self, need: str, *extras: str) -> None:
        super().__init__(need, *extras)
        self.need, self.extras = need, extras

    def __str__(self) -> str:
        commands = " or ".join(f"pip install '.[{extra}]'" for extra in self.extras)
        return (
            f"{self.need}. Install dfq-mm again with the extra {' or '.join(self.extras)}. "
            f"In its checkout, run: {commands}"
        )


@contextmanager
def as_input_error(prefix: str) -> Iterator[None]:
    """A context in which a ``ValueError``, such as ``dfq_mm.core``'s, is the user's mistake."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{prefix}{str(error).rstrip('.')}.") from error


def check_choice(name: str, value: object, allowed: Collection[object]) -> None:
    """Refuse a value of the option ``name`` that is not among those ``allowed``."""
    if value not in allowed:
        raise InputError(f"{name} {value!r} is none of: {', '.join(map(str, allowed))}.")


def first_line(error: BaseException) -> str:
    """What an error says before its advice and its context, or else its kind."""
    return str(error).strip().partition("\n")[0] or type(error).__name__

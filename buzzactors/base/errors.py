"""Errors that end the process, and how any error is put into words."""

import os


class Fatal(Exception):
    """The service cannot go on. The text is the one line that the operator sees."""

    status = 1


class Misconfigured(Fatal):
    """Starting again will not help until someone changes a setting."""

    status = os.EX_CONFIG


def first_cause(error: BaseException) -> BaseException:
    """Unwrap the groups that nurseries put around an error."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> str:
    """Network libraries wrap the telling error in vaguer ones, so use the innermost."""
    error = first_cause(error)
    while error.__cause__ is not None:
        error = first_cause(error.__cause__)
    return str(error) or type(error).__name__

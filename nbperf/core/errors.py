"""The exceptions that nbperf raises."""


class NbperfError(Exception):
    """Something that the user can mend. The message names the cause."""


class StopRun(BaseException):
    """Ends the user's loop early.

    Not a ``KeyboardInterrupt``, which Lightning turns into ``sys.exit`` and skorch swallows,
    and not an ``Exception``, which the loop itself may catch.
    """


def describe(error: BaseException, limit: int = 300) -> str:
    """One line that names an exception and its message."""
    first = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first}"[:limit].removesuffix(": ")

"""The error that marks a mistake in what the user supplied."""


class InputError(ValueError):
    """Something given to the library is unusable. The message names the cause and the fix."""

"""The one error that conversion raises."""


class CheckpointError(ValueError):
    """A checkpoint cannot be read, or does not hold a supported classifier."""

"""Why one way to a build has failed. There may be another."""

from tapster.native.errors import StartupError


class BuildFailed(StartupError):
    pass


class Unreachable(BuildFailed):
    """The server does not answer, so its other files need not be tried."""

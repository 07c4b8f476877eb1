"""Why one way to a build has failed. There may be another."""

from tapster.native.errors import StartupError


class BuildFailed(StartupError):
    pass


class NoCompiler(BuildFailed):
    def __init__(self) -> None:
        super().__init__("No C++ compiler was found. With one, Tapster can compile llama.cpp.")

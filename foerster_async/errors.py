"""The library's own errors. Each message names the site, the cause and the repair."""


class FoersterError(Exception):
    """Base of every error that the library raises itself."""


class InvalidValueError(FoersterError, ValueError):
    """An argument has the right type and a value that cannot be used."""


class InvalidTypeError(FoersterError, TypeError):
    """An argument has a type that cannot be used."""


class UnknownNameError(InvalidValueError, KeyError):
    """A name matches no site."""

    __str__ = Exception.__str__  # KeyError would print the message as a repr


class OutsideSupport(InvalidValueError):
    """An observed value is one that its site cannot take."""


class SimulatorError(InvalidValueError):
    """The simulator breaks a rule: a repeated name, a forgotten `yield`, changing sites."""


class SimulationError(InvalidValueError):
    """One row failed: it had an invalid parameter, timed out, or left its support."""


class UnsupportedError(InvalidValueError):
    """The request is well formed, but this task or model cannot answer it."""


class StorageError(FoersterError):
    """A file is damaged, too new, made for another task, or could not be written."""


class MissingFileError(StorageError, FileNotFoundError):
    """There is no file at the path."""


class MissingExtraError(FoersterError, ImportError):
    """A feature needs an optional dependency that is not installed."""

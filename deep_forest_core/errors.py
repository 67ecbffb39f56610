"""Errors that commands and nodes report without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class DeepForestError(Exception):
    """Base class of errors that the user can correct. The message names the cause."""


class InputError(DeepForestError):
    """An input file, message or array is missing or invalid."""


class FormatVersionError(InputError):
    """A file has a `format_version` that this release cannot read."""


class OutputError(DeepForestError, OSError):
    """A result cannot be written, or would replace a file that must be kept."""


class OptionError(DeepForestError):
    """An option, node parameter or configuration value is invalid."""


class LimitExceededError(DeepForestError):
    """An input or a result exceeds a size limit."""


class MissingDependencyError(DeepForestError):
    """An optional package or program is not installed."""


class InsufficientCoverageError(DeepForestError):
    """The views are too few, or have too little overlap, parallax or texture."""


class PoseValidationError(DeepForestError):
    """The camera poses are inconsistent with the images."""


class ModelError(DeepForestError):
    """A model cannot be loaded, or does not support the input or the options."""


class SimulatorError(DeepForestError):
    """Gazebo or a simulation node has failed."""


class WorkerError(DeepForestError):
    """A worker process or a Dask cluster is unreachable, or has failed."""


class WaitTimeoutError(DeepForestError):
    """A node's wait for a condition has timed out."""


@contextmanager
def prefix_errors(
    prefix: object,
    *other_types: type[Exception],
    error_type: type[DeepForestError] = InputError,
) -> Iterator[None]:
    """Prepend `prefix` to the message of an error that the block raises.

    A `DeepForestError` keeps its subtype and its attributes.

    Args:
        prefix: The location of the error, such as a path.
        *other_types: Other exception types to catch and convert to `error_type`.
        error_type: The type that `other_types` are raised as.
    """
    try:
        yield
    except DeepForestError as error:
        # __new__ sets the message without calling a subclass's constructor, whose signature
        # is unknown.
        prefixed_error = type(error).__new__(type(error), f"{prefix}: {error}")
        vars(prefixed_error).update(vars(error))
        raise prefixed_error from error
    except other_types as error:
        raise error_type(f"{prefix}: {error}") from error


@contextmanager
def wrap_parse_errors(location: object) -> Iterator[None]:
    """Convert the built-in errors of parsing malformed data to an `InputError` at `location`."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{location}: missing key {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{location}: {error}") from error


@contextmanager
def require_extra(name: str) -> Iterator[None]:
    """Convert an `ImportError` to a `MissingDependencyError` that names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise MissingDependencyError(
            f"{error}; install deep_forest with its `{name}` extra"
        ) from error

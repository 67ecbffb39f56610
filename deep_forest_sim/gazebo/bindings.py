"""Lazy access to Gazebo's Python bindings and command, for whichever release is installed."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from deep_forest_core.errors import MissingDependencyError

# The transport and message modules of each release, newest first.
_MODULE_NAMES = {
    "Jetty": ("gz.transport", "gz.msgs"),
    "Ionic": ("gz.transport14", "gz.msgs11"),
    "Harmonic": ("gz.transport13", "gz.msgs10"),
}

# When gz-msgs loads, it reads every descriptor file under its installation prefix. If two releases
# share the prefix, protobuf reports each message type as "File already exists in database". Only
# reflection needs those files, and we use compiled message types, so we set an empty prefix.
_MSGS_PREFIX_VARIABLE = "GZ_MSGS_INSTALL_PREFIX"
_EMPTY_PREFIX = os.devnull


@dataclass(frozen=True)
class Bindings:
    """The `gz.transport` and `gz.msgs` modules of one release."""

    transport: Any
    messages: Any


@cache
def load_bindings() -> Bindings:
    """Import the newest installed bindings, and set `GZ_IP` to loopback unless it is set.

    Raises:
        MissingDependencyError: No release's bindings can be imported.
    """
    # Gazebo's services have no authentication, so by default they are not on the network.
    os.environ.setdefault("GZ_IP", "127.0.0.1")
    import_errors = []
    for transport_name, messages_name in _MODULE_NAMES.values():
        try:
            with _skip_descriptor_files():
                return Bindings(import_module(transport_name), import_module(messages_name))
        except ImportError as error:
            import_errors.append(str(error))
    raise MissingDependencyError(
        f"Gazebo's Python modules are missing ({'; '.join(dict.fromkeys(import_errors))}); "
        "`make env` installs Gazebo if micromamba, mamba or conda is on PATH, and the embedded "
        "renderer does not need it"
    )


def get_message_class(proto_name: str, class_name: str = "") -> Any:
    """Return a `gz.msgs` class.

    Args:
        proto_name: The name of its `.proto` file, such as `entity_factory`.
        class_name: The name of the class, if it is not `proto_name` in CamelCase.
    """
    module = import_module(f"{load_bindings().messages.__name__}.{proto_name}_pb2")
    return getattr(module, class_name or proto_name.title().replace("_", ""))


def create_transport_node(partition: str) -> Any:
    """Create a gz-transport node in `partition`."""
    transport = load_bindings().transport
    options = transport.NodeOptions()
    options.partition = partition
    return transport.Node(options)


def find_gz_command() -> str:
    """Return the path of the `gz` command, or raise `MissingDependencyError`."""
    command = shutil.which("gz") or shutil.which("gz", path=_get_search_path())
    if command is None:
        raise MissingDependencyError("Gazebo is missing: there is no `gz` command on PATH")
    return command


def create_gz_environment() -> dict[str, str]:
    """Return the environment for the `gz` command. It works in an unactivated conda prefix too."""
    environment = {_MSGS_PREFIX_VARIABLE: _EMPTY_PREFIX, **os.environ, "PATH": _get_search_path()}
    ogre_directory = Path(sys.prefix, "lib", "OGRE-Next")
    if ogre_directory.is_dir():
        environment.setdefault("OGRE2_RESOURCE_PATH", str(ogre_directory))
    return environment


def _get_search_path() -> str:
    return os.pathsep.join([str(Path(sys.prefix, "bin")), os.environ.get("PATH", "")])


@contextmanager
def _skip_descriptor_files() -> Iterator[None]:
    if _MSGS_PREFIX_VARIABLE in os.environ:
        yield
        return
    os.environ[_MSGS_PREFIX_VARIABLE] = _EMPTY_PREFIX
    try:
        yield
    finally:
        del os.environ[_MSGS_PREFIX_VARIABLE]

"""Array trees: NumPy arrays and scalars, nested in lists, tuples, dicts and dataclasses.

A tree is converted to JSON and a list of arrays without pickle, whatever fields its classes have.
"""

import sys
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

_PACKAGE_PREFIX = "deep_forest_"


def map_arrays[Tree](
    function: Callable[[Any], Any], tree: Tree, array_type: type = np.ndarray
) -> Tree:
    """Return a copy of `tree` with `function` applied to each array. Other leaves are shared."""
    result: Any = tree
    if isinstance(tree, array_type):
        result = function(tree)
    elif isinstance(tree, list | tuple):
        items = [map_arrays(function, item, array_type) for item in tree]
        result = getattr(type(tree), "_make", type(tree))(items)
    elif isinstance(tree, dict):
        result = {key: map_arrays(function, item, array_type) for key, item in tree.items()}
    elif is_dataclass(tree):
        result = copy(tree)
        vars(result).update(map_arrays(function, _get_fields(tree), array_type))
    return result


def encode_tree(tree: Any, arrays: list[np.ndarray]) -> Any:
    """Return `tree` as a value for `json.dumps`, which refers to its arrays by their indices.

    Args:
        tree: The tree.
        arrays: The arrays of `tree` are appended, except those objects that it already contains.

    Raises:
        TypeError: A node has another type.
    """
    return _encode_node(tree, arrays, {id(array): index for index, array in enumerate(arrays)})


def decode_tree(document: Any, arrays: Sequence[np.ndarray]) -> Any:
    """Invert `encode_tree`. It imports no module, and calls no constructor of a dataclass.

    Raises:
        ValueError: `document` is malformed, or names a class that is not one of this project's.
    """
    match document:
        case str() | int() | float() | None:
            return document
        case list():
            return [decode_tree(item, arrays) for item in document]
        case {"array": int(index)} if index < len(arrays):
            return arrays[index]
        case {"dtype": str(dtype), "scalar": value}:
            return np.dtype(dtype).type(value)
        case {"tuple": list(items)}:
            return tuple(decode_tree(items, arrays))
        case {"dict": list(pairs)}:
            return dict(decode_tree(pairs, arrays))
        case {"class": str(name)} if node_class := _find_class(name):
            if issubclass(node_class, Enum):
                return node_class[document["member"]]
            if issubclass(node_class, tuple):
                return tuple.__new__(node_class, decode_tree(document["items"], arrays))
            if hasattr(node_class, "__dataclass_fields__"):
                node = object.__new__(node_class)
                vars(node).update(decode_tree(document["fields"], arrays))
                return node
    raise ValueError(f"not a node of an array tree: {document!s:.100}")


def _encode_node(node: Any, arrays: list[np.ndarray], indices: dict[int, int]) -> Any:
    # A recursive closure would be a reference cycle, which keeps `arrays` until a full collection.
    encode_node = partial(_encode_node, arrays=arrays, indices=indices)
    class_name = f"{type(node).__module__}:{type(node).__qualname__}"
    if isinstance(node, np.ndarray):
        if id(node) not in indices:
            indices[id(node)] = len(arrays)
            arrays.append(node)
        return {"array": indices[id(node)]}
    if isinstance(node, np.generic):
        return {"dtype": node.dtype.str, "scalar": node.item()}
    if isinstance(node, Enum):
        return {"class": class_name, "member": node.name}
    if isinstance(node, str | int | float | None):
        return node
    if isinstance(node, list):
        return [encode_node(item) for item in node]
    if isinstance(node, tuple):
        items = [encode_node(item) for item in node]
        return {"tuple": items} if type(node) is tuple else {"class": class_name, "items": items}
    if isinstance(node, dict):
        return {"dict": [encode_node(list(pair)) for pair in node.items()]}
    if is_dataclass(node):
        return {"class": class_name, "fields": encode_node(_get_fields(node))}
    raise TypeError(f"an array tree cannot contain a {class_name}")


def _get_fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _find_class(name: str) -> Any:
    """Return the class `module:name` if an imported module of this project defines it."""
    module_name, _, class_name = name.partition(":")
    node_class = getattr(sys.modules.get(module_name), class_name, None)
    is_own = isinstance(node_class, type) and node_class.__module__.startswith(_PACKAGE_PREFIX)
    return node_class if is_own else None

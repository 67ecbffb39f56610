"""Conversions between arrays and rclpy's message classes."""

import array
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from sensor_msgs.msg import PointCloud2, PointField
from std_msgs.msg import Header

from deep_forest_core.errors import MissingDependencyError
from deep_forest_core.messages.encoding import MessageEncoder

_DATATYPES_BY_DTYPE = {"u1": PointField.UINT8, "u2": PointField.UINT16, "f4": PointField.FLOAT32}
_DTYPES_BY_DATATYPE = {datatype: dtype for dtype, datatype in _DATATYPES_BY_DTYPE.items()}


@cache
def get_message_class(message_type: str) -> Any:
    """Import the class of a type name such as `sensor_msgs/msg/Image`.

    Raises:
        MissingDependencyError: The message package is not installed, or lacks the type.
    """
    package, _, name = message_type.split("/")
    try:
        return getattr(import_module(f"{package}.msg"), name)
    except (ImportError, AttributeError) as error:
        raise MissingDependencyError(
            f"{message_type} is not installed; source a workspace that provides it"
        ) from error


def _convert_bytes(data: Any) -> Any:
    """Return `data` as an `array.array`, the only type that rclpy does not check byte by byte."""
    byte_array = array.array("B")
    byte_array.frombytes(data)
    return byte_array


ROS_ENCODER = MessageEncoder(get_message_class, _convert_bytes, list)


def encode_point_cloud(points: np.ndarray, header: Header) -> PointCloud2:
    """Encode a 1-D or 2-D structured array whose fields are uint8, uint16 or float32."""
    points = np.atleast_2d(points)
    fields = [
        PointField(name=name, offset=offset, datatype=_DATATYPES_BY_DTYPE[dtype.str[1:]], count=1)
        for name, (dtype, offset, *_) in (points.dtype.fields or {}).items()
    ]
    height, width = points.shape
    return PointCloud2(
        header=header,
        height=height,
        width=width,
        fields=fields,
        point_step=points.itemsize,
        row_step=width * points.itemsize,
        data=_convert_bytes(points.ravel().view(np.uint8)),
        is_dense=True,
    )


def decode_point_cloud(message: PointCloud2) -> np.ndarray:
    """Return the data of a cloud from `encode_point_cloud` as a (height, width) structured view."""
    layout: Any = {
        "names": [field.name for field in message.fields],
        "formats": [_DTYPES_BY_DATATYPE[field.datatype] for field in message.fields],
        "offsets": [field.offset for field in message.fields],
        "itemsize": message.point_step,
    }
    return np.ndarray((message.height, message.width), layout, message.data)

"""The protobuf messages that the profiler writes.

`descriptors.binpb` is the `.proto` files of this folder, compiled. After changing one, run here:

    python -m grpc_tools.protoc -I. -o descriptors.binpb *.proto

Modules that protoc generates would not do. They refuse any protobuf older than that protoc, and
they register in the pool that TensorFlow and xprof use.
"""

import functools
from pathlib import Path
from typing import Any

from pytest_devmem.errors import Unsupported


def new_message(name: str, **fields: object) -> Any:
    """Makes a message, such as an "XSpace". Raises Unsupported if protobuf is not installed."""
    return _classes()[f"devmem.{name}"](**fields)


@functools.cache
def _classes() -> dict[str, Any]:
    try:
        from google.protobuf import descriptor_pb2, message_factory
    except ImportError:
        raise Unsupported(
            "this format needs protobuf: install the extra, pytest-devmem[protobuf]"
        ) from None
    compiled = Path(__file__).with_name("descriptors.binpb").read_bytes()
    files = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    return message_factory.GetMessages(files)  # This makes a pool of its own.

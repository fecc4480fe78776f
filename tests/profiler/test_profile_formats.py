"""The compiled form of the profiler's `.proto` files."""

from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

from pytest_devmem.profiler import formats

FOLDER = Path(formats.__file__).parent


def test_the_descriptors_are_those_of_the_proto_files(tmp_path):
    """If this fails, compile them again, with the command in the package's docstring."""
    protoc = pytest.importorskip("grpc_tools.protoc")
    fresh = tmp_path / "fresh.binpb"
    sources = [path.name for path in FOLDER.glob("*.proto")]
    assert protoc.main(["protoc", f"-I{FOLDER}", f"-o{fresh}", *sources]) == 0

    def by_name(path):
        files = descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file
        return {file.name: file for file in files}

    assert by_name(FOLDER / "descriptors.binpb") == by_name(fresh)


def test_our_messages_stay_out_of_the_pool_that_other_libraries_use():
    assert formats.new_message("XSpace").DESCRIPTOR.file.pool is not descriptor_pool.Default()


def test_zeros_are_written_where_xprof_tells_them_from_no_value():
    event = formats.new_message("XEvent", offset_ps=0, duration_ps=0, stats=[{"int64_value": 0}])
    # A field starts with 8 times its number, plus 2 if a length follows.
    assert list(event.SerializeToString()) == [8 * 2, 0, 8 * 4 + 2, 2, 8 * 4, 0]

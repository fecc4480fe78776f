"""The protobuf messages that we write, described at run time so that no protoc is needed."""

import functools
from typing import Any

from pytest_devmem.core.errors import Unsupported

# Each field is "name type number". A leading * repeats it; a leading ? puts it in a oneof,
# where a zero is still written. A map is a repeated entry on the wire.
_MESSAGES = {
    "XSpace": "*planes XPlane 1, *warnings string 3, *hostnames string 4",
    "XPlane": """id int64 1, name string 2, *lines XLine 3, *event_metadata Entry 4,
        *stat_metadata Entry 5""",
    "Entry": "key int64 1, value Metadata 2",
    "Metadata": "id int64 1, name string 2",
    "XLine": "id int64 1, name string 2, timestamp_ns int64 3, *events XEvent 4",
    "XEvent": "metadata_id int64 1, ?offset_ps int64 2, duration_ps int64 3, *stats XStat 4",
    "XStat": "metadata_id int64 1, ?real double 2, ?integer int64 4, ?text string 5",
    "StepStats": "*dev_stats DeviceStepStats 1",
    "DeviceStepStats": "device string 1, *node_stats NodeExecStats 2",
    "NodeExecStats": """node_name string 1, all_start_micros int64 2, op_end_rel_micros int64 4,
        all_end_rel_micros int64 5, *memory AllocatorMemoryUsed 6, timeline_label string 8,
        thread_id uint32 10, all_start_nanos int64 13, op_end_rel_nanos int64 15,
        all_end_rel_nanos int64 16""",
    "AllocatorMemoryUsed": """allocator_name string 1, total_bytes int64 2, peak_bytes int64 3,
        live_bytes int64 4, allocator_bytes_in_use int64 5,
        *allocation_records AllocationRecord 6""",
    "AllocationRecord": "alloc_micros int64 1, alloc_bytes int64 2",
    "OpMetricsDb": """total_host_infeed_enq_duration_ps uint64 2,
        total_host_infeed_enq_start_timestamp_ps_diff uint64 3, *metrics_db OpMetrics 10,
        total_time_ps uint64 11, total_op_time_ps uint64 12, precision_stats PrecisionStats 13""",
    "PrecisionStats": "compute_16bit_ps uint64 1, compute_32bit_ps uint64 2",
    "OpMetrics": """self_time_ps uint64 1, flops uint64 2, occurrences uint32 3,
        bytes_accessed uint64 5, name string 6, time_ps uint64 7, dma_stall_ps uint64 10,
        category string 11, provenance string 12, hlo_module_id uint64 13, layout Layout 14,
        deduplicated_name string 15, children OpMetricsDb 16, min_time_ps uint64 17,
        is_eager bool 18, *memory_accessed_breakdown MemoryAccessed 19, long_name string 20""",
    "MemoryAccessed": "operation_type int32 1, memory_space uint64 2, bytes_accessed uint64 3",
    "Layout": "*dimensions Dimension 1",
    "Dimension": "size int32 1, alignment int32 2, semantics int32 3",
}


@functools.cache
def message_classes() -> dict[str, Any]:
    try:
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    except ImportError:
        raise Unsupported(
            "this format needs protobuf: install the extra, pytest-devmem[protobuf]"
        ) from None
    field_proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name="devmem.proto", package="devmem", syntax="proto3"
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if "?" in fields:
            message.oneof_decl.add(name="one")
        for label, kind, number in map(str.split, fields.split(",")):
            field = message.field.add(name=label.lstrip("*?"), number=int(number))
            repeated = label.startswith("*")
            field.label = field_proto.LABEL_REPEATED if repeated else field_proto.LABEL_OPTIONAL
            if label.startswith("?"):
                field.oneof_index = 0
            if kind in _MESSAGES:
                field.type, field.type_name = field_proto.TYPE_MESSAGE, f".devmem.{kind}"
            else:
                field.type = getattr(field_proto, f"TYPE_{kind.upper()}")
    pool: Any = descriptor_pool.DescriptorPool()  # our own: TensorFlow may be loaded too
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"devmem.{name}"))
        for name in _MESSAGES
    }

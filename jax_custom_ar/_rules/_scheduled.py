"""The few fields of XLA's `HloModuleProto` that a pass of ours reads.

Their numbers are those of xla/service/hlo.proto. protobuf keeps all other fields as they came.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# For each message, its fields' numbers and types. A type in a list is repeated.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Module": {"computations": (3, ["Computation"]), "schedule": (7, "Schedule")},
    "Computation": {"instructions": (2, ["Instruction"]), "id": (5, "int64")},
    "Instruction": {
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "custom_call_target": (28, "bytes"),
        "id": (35, "int64"),
        "operand_ids": (36, ["int64"]),
        "control_predecessor_ids": (37, ["int64"]),
        "called_computation_ids": (38, ["int64"]),
        "backend_config": (43, "bytes"),
        "operand_shapes_with_layout": (57, ["Shape"]),
    },
    "Shape": {"element_type": (2, "int64"), "dimensions": (3, ["int64"])},
    "Schedule": {"entries": (1, ["Entry"])},
    "Entry": {"computation_id": (1, "int64"), "sequence": (2, "Sequence")},
    "Sequence": {"instruction_ids": (1, ["int64"])},
}


def _module_class() -> Any:
    Field = descriptor_pb2.FieldDescriptorProto
    scalars = {"int64": Field.TYPE_INT64, "string": Field.TYPE_STRING, "bytes": Field.TYPE_BYTES}
    file = descriptor_pb2.FileDescriptorProto(name="scheduled.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for name, (number, kind) in fields.items():
            label = Field.LABEL_OPTIONAL if isinstance(kind, str) else Field.LABEL_REPEATED
            one = kind if isinstance(kind, str) else kind[0]
            field = described.field.add(name=name, number=number, label=label)
            field.type = scalars.get(one, Field.TYPE_MESSAGE)
            if one not in scalars:
                field.type_name = f".{one}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Module"))


Module = _module_class()


def local(instruction_id: int) -> int:
    """An id within its computation. Some fields also have the computation's, in the upper half."""
    return instruction_id & 0xFFFFFFFF

"""The files beside an ONNX model in which it keeps its weights."""

import mmap
import os
import re

# In ONNX's protobuf, the key "location" and then the length of a file's name, as a varint.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


def weight_files(model: bytes | mmap.mmap) -> set[str]:
    """As the model names them, relative to its folder."""
    names = set()
    for match in _LOCATION.finditer(model):
        size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[1]))
        names.add(model[match.end() : match.end() + size])
    return {os.fsdecode(name) for name in names if b"\0" not in name}

"""Makers of random operators that only move data. Each takes a `Draw` and returns an `Op`."""

import math

from support.tflite import Op, constant, tensor_type


def moved(draw, x, *operands, options=None, **fields):
    inputs = [x, *map(draw.operand, operands)]
    return Op(draw.name, inputs, [draw.like(x)], options, **fields)


def reshape(draw):
    x = draw.tensor(draw.shape())
    shape = [*draw.rng.permutation(x.shape).tolist(), 1]
    if draw.chance():
        shape[draw.axis(len(shape))] = -1
    if draw.chance(0.3):
        return moved(draw, x, options="ReshapeOptions", newShape=shape)
    return moved(draw, x, shape)


def expand_dims(draw):
    x = draw.tensor(draw.shape(0))
    return moved(draw, x, draw.axis(len(x.shape) + 1))


def squeeze(draw):
    x = draw.tensor(draw.shape(largest=2))
    ones = [axis for axis, size in enumerate(x.shape) if size == 1 and draw.chance()]
    axes = [axis - len(x.shape) * draw.chance() for axis in ones]
    return moved(draw, x, options="SqueezeOptions", squeezeDims=axes)


def transpose(draw):
    x = draw.tensor(draw.shape(1, 5))
    return moved(draw, x, draw.rng.permutation(len(x.shape)) - len(x.shape) * draw.chance(0.2))


def reverse(draw):
    x = draw.tensor(draw.shape())
    first = draw.integer(0, len(x.shape) - 1)
    return moved(draw, x, range(first, draw.integer(first + 1, len(x.shape))))


def tile(draw):
    x = draw.tensor(draw.shape(largest=4))
    return moved(draw, x, [draw.integer(1, 3) for _ in x.shape])


def broadcast_to(draw):
    shape = draw.shape()
    return moved(draw, draw.tensor(draw.broadcastable(shape)), shape, version=2)


def fill(draw):
    value = draw.tensor()
    return Op("FILL", [draw.operand(draw.shape()), value], [draw.like(value)])


def plain_slice(draw):
    x = draw.tensor(draw.shape(1, 5))
    begin = [draw.integer(0, size - 1) for size in x.shape]
    room = [size - start for size, start in zip(x.shape, begin, strict=True)]
    return moved(draw, x, begin, [draw.choice([-1, draw.integer(1, left)]) for left in room])


def strided_slice(draw):
    x = draw.tensor(draw.shape(1, 4))
    sizes = list(x.shape)
    fields = dict.fromkeys(["beginMask", "endMask", "shrinkAxisMask", "newAxisMask"], 0)
    if draw.chance(0.3):
        start = draw.integer(0, len(sizes) - 1)
        sizes[start : draw.integer(start + 1, len(sizes))] = [1]
        fields["ellipsisMask"] = 1 << start
    elif draw.chance(0.3):
        start = draw.integer(0, len(sizes))
        sizes.insert(start, 1)
        fields["newAxisMask"] = 1 << start
    elif draw.chance(0.3):
        sizes = sizes[: draw.integer(1, len(sizes))]
    entries = []
    for position, size in enumerate(sizes):
        first, stride = draw.integer(0, size - 1), draw.choice([1, 1, 2, 3, -1, -2])
        beyond = draw.integer(first + 1, size + 2) if stride > 0 else draw.integer(-2, first - 1)
        mask = draw.choice([None, None, None, "beginMask", "endMask", "shrinkAxisMask"])
        if mask and not (fields.get("ellipsisMask", 0) | fields["newAxisMask"]) >> position & 1:
            fields[mask] |= 1 << position
        if mask == "shrinkAxisMask":
            beyond, stride = first + 1, 1
        entries.append((first - size * draw.chance(), beyond - size * (beyond < 0), stride))
    return moved(draw, x, *zip(*entries, strict=True), options="StridedSliceOptions", **fields)


def split(draw):
    shape, count = draw.shape(), draw.integer(1, 4)
    axis = draw.axis(len(shape))
    sizes = [draw.integer(1, 3) for _ in range(count)]
    shape[axis] = {"SPLIT": count * sizes[0], "SPLIT_V": sum(sizes), "UNPACK": count}[draw.name]
    x = draw.tensor(shape)
    parts = [draw.like(x) for _ in range(count)]
    if draw.name == "UNPACK":
        return Op("UNPACK", [x], parts, "UnpackOptions", num=count, axis=axis)
    if draw.name == "SPLIT":
        return Op("SPLIT", [draw.operand(axis), x], parts, "SplitOptions", numSplits=count)
    if draw.chance():
        sizes[draw.axis(count)] = -1
    inputs = [x, draw.operand(sizes), draw.operand(axis)]
    return Op("SPLIT_V", inputs, parts, "SplitVOptions", numSplits=count)


def pack(draw):
    x = draw.tensor(draw.shape(0, 3))
    others = [draw.like(x, x.shape, fixed=draw.chance()) for _ in range(draw.integer(0, 3))]
    fields = {"valuesCount": len(others) + 1, "axis": draw.axis(len(x.shape) + 1)}
    return Op("PACK", [*others, x], [draw.like(x)], "PackOptions", **fields)


def pad(draw):
    x = draw.tensor(draw.shape(1, 5, 4))
    op = moved(draw, x, draw.rng.integers(0, 3, (len(x.shape), 2)))
    if draw.name == "PADV2":
        op.inputs.append(draw.like(x, fixed=draw.chance()))
    return op


def mirror_pad(draw):
    x, mode = draw.tensor(draw.shape()), draw.integer(0, 1)
    margins = [draw.rng.integers(0, size + mode, 2) for size in x.shape]
    return moved(draw, x, margins, options="MirrorPadOptions", mode=mode)


def space_to_batch(draw):
    x = draw.tensor(draw.shape(3, 4))
    block = [draw.integer(1, 3) for _ in x.shape[2:]]
    before = [draw.integer(0, 2) for _ in block]
    sides = zip(x.shape[1:], block, before, strict=False)
    return moved(draw, x, block, [(start, -(size + start) % side) for size, side, start in sides])


def batch_to_space(draw):
    shape = [size + 2 for size in draw.shape(3, 4, 3)]
    block = [draw.integer(1, 3) for _ in shape[2:]]
    shape[0] = math.prod(block) * draw.integer(1, 2)
    return moved(draw, draw.tensor(shape), block, draw.rng.integers(0, 2, (len(block), 2)))


def swap_depth(draw):
    (batch, height, width, depth), side = draw.shape(4, 4, 3), draw.integer(1, 3)
    if draw.name == "SPACE_TO_DEPTH":
        x = draw.tensor([batch, height * side, width * side, depth])
    else:
        x = draw.tensor([batch, height, width, depth * side * side])
    return moved(draw, x, options=f"{draw.name.title().replace('_', '')}Options", blockSize=side)


def gather(draw):
    fixed = draw.integer(0, 2)
    x = draw.tensor(draw.shape(), fixed=fixed == 0)
    axis = draw.axis(len(x.shape))
    shared = draw.integer(0, axis % len(x.shape)) * draw.chance()
    shape = [*x.shape[:shared], *draw.shape(0, 2)]
    indices = draw.indices(shape, x.shape[axis], draw.choice(["int32", "int64"]), fixed == 1)
    if shared < len(shape) and draw.chance(0.3):
        shared -= len(shape)
    return Op("GATHER", [x, indices], [draw.like(x)], "GatherOptions", axis=axis, batchDims=shared)


def gather_nd(draw):
    fixed = draw.integer(0, 2)
    x = draw.tensor(draw.shape(), fixed=fixed == 0)
    depth = draw.integer(1, len(x.shape))
    dtype = draw.choice(["int32", "int64"])
    indices = draw.indices([*draw.shape(0, 2), depth], x.shape[:depth], dtype, fixed == 1)
    return Op("GATHER_ND", [x, indices], [draw.like(x)])


def embedding_lookup(draw):
    table = draw.tensor([draw.integer(2, 9), *draw.shape(1, 2)], fixed=True)
    output = draw.like(table)
    if draw.dtype == "int8" and draw.chance():
        scales = draw.rng.uniform(0.01, 0.1, draw.choice([1, table.shape[0]]))
        table.scale, table.zero_point, output = scales, 0, draw.tensor(dtype="float32")
    return Op(draw.name, [draw.indices(draw.shape(1, 1), table.shape[0]), table], [output])


def one_hot(draw):
    depth, shape = draw.integer(1, 6), draw.shape(0, 3)
    on = draw.tensor(fixed=draw.chance())
    indices = draw.indices(shape, depth + 2, draw.choice(["int32", "int64"]))
    inputs = [indices, draw.operand(depth), on, draw.like(on, fixed=True)]
    axis = draw.integer(-1, len(shape))
    return Op("ONE_HOT", inputs, [draw.like(on)], "OneHotOptions", axis=axis)


def select(draw):
    shape = [*draw.shape(0, 3), draw.integer(2, 6)]
    if draw.name == "SELECT":
        shapes = [draw.choice([shape, shape[:1], []]), shape, shape]
    else:
        shapes = [draw.broadcastable(shape) for _ in range(3)]
        shapes[draw.integer(0, 2)] = shape[-1:]  # For single elements, LiteRT infers no shape.
    x = draw.tensor(shapes[1])
    inputs = [draw.tensor(shapes[0], dtype="bool"), x, draw.like(x, shapes[2], fixed=draw.chance())]
    return Op(draw.name, inputs, [draw.like(x)])


def of_shape(draw):
    x = draw.tensor(draw.shape())
    if draw.name == "ZEROS_LIKE":
        x.zero_point = 0
        return Op(draw.name, [x], [draw.like(x)])
    if draw.name == "RANK":
        return Op(draw.name, [x], [draw.tensor(dtype="int32")])
    dtype = draw.choice(["int32", "int64"])
    return Op("SHAPE", [x], [draw.tensor(dtype=dtype)], "ShapeOptions", outType=tensor_type(dtype))


def broadcast_args(draw):
    shape = draw.shape()
    shapes = [constant(draw.broadcastable(shape) or [1], draw.dtype) for _ in range(2)]
    return Op("BROADCAST_ARGS", shapes, [draw.tensor()])


MAKERS = {
    name: maker
    for maker, names in {
        reshape: "RESHAPE",
        expand_dims: "EXPAND_DIMS",
        squeeze: "SQUEEZE",
        transpose: "TRANSPOSE",
        reverse: "REVERSE_V2",
        tile: "TILE",
        broadcast_to: "BROADCAST_TO",
        fill: "FILL",
        plain_slice: "SLICE",
        strided_slice: "STRIDED_SLICE",
        split: "SPLIT SPLIT_V UNPACK",
        pack: "PACK",
        pad: "PAD PADV2",
        mirror_pad: "MIRROR_PAD",
        space_to_batch: "SPACE_TO_BATCH_ND",
        batch_to_space: "BATCH_TO_SPACE_ND",
        swap_depth: "SPACE_TO_DEPTH DEPTH_TO_SPACE",
        gather: "GATHER",
        gather_nd: "GATHER_ND",
        embedding_lookup: "EMBEDDING_LOOKUP",
        one_hot: "ONE_HOT",
        select: "SELECT SELECT_V2",
        of_shape: "SHAPE RANK ZEROS_LIKE",
        broadcast_args: "BROADCAST_ARGS",
    }.items()
    for name in names.split()
}

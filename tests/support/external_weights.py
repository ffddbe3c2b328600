"""ONNX models that multiply their input by weights in another file."""

import numpy as np
import onnx
import onnx.parser

SIZE = 1 << 16  # onnxruntime maps only weights of some size.
ONES = np.ones((1, SIZE), np.float32)
_ROWS = f"float[B, {SIZE}]"
_CONSTANT = "w = Constant<value=float[1] {1}>()"
_BRANCHES = f"""s = ReduceSum<keepdims=0>(x)  c = Cast<to=9>(s)
    y = If(c) <then_branch = a () => ({_ROWS} p) {{ p = Mul(x, w) }},
               else_branch = b () => ({_ROWS} q) {{ q = Neg(x) }}>"""
_BODIES = {
    "graph": "y = Mul(x, w)",
    "sparse": "y = Mul(x, w)",
    "constant": f"{_CONSTANT}  y = Mul(x, w)",
    "function": "y = local.scale(x)",
    "if": _BRANCHES,
    "loop": f"""once = Constant<value=int64 {{1}}>()  yes = Constant<value=bool {{1}}>()
        y = Loop(once, yes, x) <body = a (int64 i, bool c, {_ROWS} p) => (bool d, {_ROWS} q)
            {{ d = Identity(c)  q = Mul(p, w) }}>""",
}
HOLDERS = list(_BODIES)


def weights(factor):
    return np.full(SIZE, factor, np.float32).tobytes()


def model_bytes(holder="graph", location="w.bin"):
    """`holder` is the part of the model that names the weights."""
    imports = 'opset_import: ["" : 17, "local" : 1]'
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, {imports}> g ({_ROWS} x) => ({_ROWS} y) {{ {_BODIES[holder]} }}
        <domain: "local", {imports}> scale (x) => (y) {{ {_CONSTANT}  y = Mul(x, w) }}"""
    )
    if holder == "graph":
        tensor = model.graph.initializer.add()
    elif holder == "sparse":
        places = onnx.numpy_helper.from_array(np.arange(SIZE))
        tensor = model.graph.sparse_initializer.add(dims=[SIZE], indices=places).values
    elif holder in ("if", "loop"):
        tensor = model.graph.node[-1].attribute[0].g.initializer.add()
    else:
        tensor = (
            (model.graph if holder == "constant" else model.functions[0]).node[0].attribute[0].t
        )
    kinds = {"data_type": onnx.TensorProto.FLOAT, "data_location": onnx.TensorProto.EXTERNAL}
    tensor.CopyFrom(onnx.TensorProto(name="w", dims=[SIZE], **kinds))
    tensor.external_data.add(key="location", value=location)
    return model.SerializeToString()


def save(folder, factor, holder="graph", location="w.bin"):
    """Returns the model's path. Files that exist are written over in place."""
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    (folder / location).write_bytes(weights(factor))
    (folder / "m.onnx").write_bytes(model_bytes(holder, location))
    return folder / "m.onnx"

"""Models from ONNX's textual syntax, and seeded inputs for them."""

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

# What a symbolic size is unless a given input fixes it.
FREE_SIZE = 3


def make_model(model, *, opset=21, initializers=None):
    """Parse a graph such as "(float[2] x) => (float[2] y) { y = Relu(x) }", or copy a ModelProto.

    `initializers` maps names to arrays or TensorProtos. They are constants, even if listed as inputs.
    """
    if isinstance(model, str):
        ir_version = max(8, helper.find_min_ir_version_for([helper.make_opsetid("", opset)], True))
        domains = f'"" : {opset}, "com.microsoft" : 1' + ', "ai.onnx.ml" : 3' * ("ai.onnx.ml." in model)
        header = f"<ir_version: {ir_version}, opset_import: [{domains}]> graph "
        result = onnx.parser.parse_model(model if model.lstrip().startswith("<") else header + model)
    else:
        result = onnx.ModelProto()
        result.CopyFrom(model)
    for name, value in (initializers or {}).items():
        tensor = result.graph.initializer.add()
        tensor.CopyFrom(
            value if isinstance(value, onnx.TensorProto) else numpy_helper.from_array(np.asarray(value))
        )
        tensor.name = name
        for listed in [each for each in result.graph.input if each.name == name]:
            result.graph.input.remove(listed)
    return result


def make_feeds(model, given=None, *, seed=0):
    """Complete `given` with seeded inputs: normal floats, integers from 0 to 9, and booleans.

    A list or a number in `given` takes its input's type.
    """
    rng = np.random.default_rng(seed)
    feeds = dict(given or {})
    constants = {tensor.name for tensor in model.graph.initializer}
    tensors = {v.name: v.type.tensor_type for v in model.graph.input if v.type.HasField("tensor_type")}
    sizes = {}
    for name in tensors.keys() & feeds.keys():
        if not isinstance(feeds[name], np.ndarray):
            feeds[name] = np.asarray(feeds[name], helper.tensor_dtype_to_np_dtype(tensors[name].elem_type))
        dims = zip(tensors[name].shape.dim, feeds[name].shape, strict=False)
        sizes |= {dim.dim_param: size for dim, size in dims if dim.dim_param}
    for name, tensor in tensors.items():
        if name in feeds or name in constants:
            continue
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        shape = [
            d.dim_value if d.HasField("dim_value") else sizes.get(d.dim_param, FREE_SIZE)
            for d in tensor.shape.dim
        ]
        if dtype.kind in "biu":
            feeds[name] = np.asarray(rng.integers(0, 2 if dtype.kind == "b" else 10, shape), dtype)
        else:
            feeds[name] = np.asarray(rng.standard_normal(shape), dtype)
    return feeds

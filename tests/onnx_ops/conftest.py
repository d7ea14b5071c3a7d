import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator


@pytest.fixture
def check_node(check):
    """Checks a graph of one node.

    An input is a shape (a tuple, for seeded floats), an array that is fed, None if it is absent, or a list
    that becomes a constant. `constants` lists the positions of further inputs that are constants.
    `by_onnx` compares with ONNX's reference evaluator, for forms that ONNX Runtime lacks or gets wrong.
    An operator of another domain is written "com.microsoft.Gelu". `outputs` may list which ones are present.
    """

    def run(op, *inputs, outputs=1, constants=(), opset=22, tolerance=1e-5, by_onnx=False, **attributes):
        random = np.random.default_rng(0)
        names = [f"x{i}" if given is not None else "" for i, given in enumerate(inputs)]
        feeds, initializers = {}, []
        for i, (name, given) in enumerate(zip(names, inputs, strict=True)):
            if given is None:
                continue
            array = random.standard_normal(given) if isinstance(given, tuple) else np.asarray(given)
            array = array.astype(np.float32) if array.dtype == np.float64 else array
            if isinstance(given, list) or i in constants:
                initializers.append(onnx.numpy_helper.from_array(array, name))
            else:
                feeds[name] = array
        present = [True] * outputs if isinstance(outputs, int) else outputs
        results = [f"y{i}" if wanted else "" for i, wanted in enumerate(present)]
        domain, _, op = op.rpartition(".")
        graph = helper.make_graph(
            [helper.make_node(op, names, results, domain=domain, **attributes)],
            op,
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
                for name, array in feeds.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in results if name],
            initializers,
        )
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        expected = ReferenceEvaluator(model).run(None, feeds) if by_onnx else None
        model = onnx.shape_inference.infer_shapes(model)
        return check(model, feeds, rtol=tolerance, atol=tolerance, expected=expected)

    return run

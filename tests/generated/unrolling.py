"""Writes control flow out for one set of feeds, so that the nodes in its bodies can be judged one by one.

It knows the forms of enclosing.py: a Loop runs for its trip count, and a Scan has no state.
"""

import copy
import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

from generated.enclosing import rename


def constant(name, value):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(value)))


def copies(sources, names):
    return [helper.make_node("Identity", [x], [y]) for x, y in zip(sources, names, strict=True)]


def defined_in(nodes):
    for node in nodes:
        yield from node.output
        for body in (each.g for each in node.attribute if each.HasField("g")):
            yield from (each.name for each in (*body.input, *body.initializer))
            yield from defined_in(body.node)


def call(body, arguments, prefix):
    """The body's nodes under names of their own, and the names of its results."""
    weights = [constant(each.name, numpy_helper.to_array(each)) for each in body.initializer]
    nodes = copy.deepcopy([*weights, *body.node])
    names = {name: f"{prefix}/{name}" for name in defined_in(nodes) if name}
    names |= {each.name: argument for each, argument in zip(body.input, arguments, strict=True)}
    rename(nodes, names)
    return nodes, [names.get(each.name, each.name) for each in body.output]


def stacked(steps, names):
    """`steps` has each step's results."""
    for name, rows in zip(names, zip(*steps, strict=True), strict=True):
        lifted = [f"{name}/row{i}" for i in range(len(rows))]
        yield constant(f"{name}/axes", np.int64([0]))
        for row, each in zip(rows, lifted, strict=True):
            yield helper.make_node("Unsqueeze", [row, f"{name}/axes"], [each])
        yield helper.make_node("Concat", lifted, [name], axis=0)


def branch(node, values, then_branch, else_branch):
    nodes, results = call(then_branch if values[node.input[0]].item() else else_branch, [], node.output[0])
    return nodes + copies(results, node.output)


def loop(node, values, body):
    nodes, states, steps = [], node.input[2:], []
    for i in range(values[node.input[0]].item()):
        step = f"{node.output[0]}/{i}"
        called, results = call(body, [step, node.input[1], *states], step)
        nodes += [constant(step, np.int64(i)), *called]
        states, rows = results[1 : 1 + len(states)], results[1 + len(states) :]
        steps.append(rows)
    return [*nodes, *copies(states, node.output[: len(states)]), *stacked(steps, node.output[len(states) :])]


def scan(node, values, body, scan_input_directions, **_):
    nodes, steps = [], []
    for i in range(len(values[node.input[0]]))[:: -1 if scan_input_directions[0] else 1]:
        step = f"{node.output[0]}/{i}"
        called, rows = call(body, [f"{step}/row"], step)
        row = helper.make_node("Gather", [node.input[0], step], [f"{step}/row"])
        nodes += [constant(step, np.int64(i)), row, *called]
        steps.append(rows)
    return [*nodes, *stacked(steps, node.output)]


UNROLLERS = {"If": branch, "Loop": loop, "Scan": scan}


def unrolled(model, values_of):
    """`values_of` gives every value of a model's outermost graph, by name."""
    model = copy.deepcopy(model)
    while any(node.op_type in UNROLLERS for node in model.graph.node):
        values = values_of(model)

        def written_out(node, values=values):
            if node.op_type not in UNROLLERS:
                return [node]
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            return UNROLLERS[node.op_type](node, values, **attributes)

        graph = onnx.GraphProto(node=itertools.chain.from_iterable(map(written_out, model.graph.node)))
        model.graph.ClearField("node")
        model.graph.node.extend(graph.node)
        for node in model.graph.node:
            node.name = ""  # those of a body would repeat
    return model

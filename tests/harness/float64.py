"""Evaluates a model in float64 with ONNX's reference evaluator, as the truth for judging rounding errors.

The operators defined here replace those of the evaluator that round to fp32 or take minutes on real models.
"""

import math

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

NARROW_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


class Erf(OpRun):
    def _run(self, x):
        return (np.fromiter(map(math.erf, x.ravel().tolist()), np.float64).reshape(x.shape),)


class LayerNormalization(OpRun):
    def _run(self, x, scale, bias=0, *, axis, epsilon, **_):
        axes = tuple(range(axis % x.ndim, x.ndim))
        centred = x - x.mean(axes, keepdims=True)
        return (centred / np.sqrt(x.var(axes, keepdims=True) + epsilon) * scale + bias,)


class DynamicQuantizeLinear(OpRun):
    def _run(self, x):
        low, high = x.min(initial=0), x.max(initial=0)
        scale = (high - low) / 255 or 1.0
        zero = np.rint(-low / scale)
        return (
            np.clip(np.rint(x / scale) + zero, 0, 255).astype(np.uint8),
            np.array(scale),
            np.array(zero, np.uint8),
        )


class DequantizeLinear(OpRun):
    def _run(self, x, scale, zero=0, *, axis, **_):
        shape = [-1 if scale.size > 1 and i == axis % x.ndim else 1 for i in range(x.ndim)]
        return ((x.astype(np.float64) - np.reshape(zero, shape)) * scale.reshape(shape),)


class MatMulInteger(OpRun):
    def _run(self, x, y, x_zero=0, y_zero=0):
        return (((x.astype(np.float64) - x_zero) @ (y.astype(np.float64) - y_zero)).astype(np.int32),)


class Conv(OpRun):
    """Over one axis, as in speech models."""

    def _run(self, x, weight, bias=None, *, dilations, group, pads, strides, **_):
        (dilation,), (stride,) = dilations or [1], strides or [1]
        x = np.pad(x, [(0, 0), (0, 0), pads or (0, 0)])
        x = x.reshape(len(x), group, -1, x.shape[-1])
        taps = np.moveaxis(weight.reshape(group, -1, *weight.shape[1:]), -1, 0).copy()
        span = x.shape[-1] - dilation * (len(taps) - 1)
        y = sum(tap @ x[..., i * dilation :][..., :span:stride].copy() for i, tap in enumerate(taps))
        y = y.reshape(len(x), len(weight), -1)
        return (y if bias is None else y + bias[:, None],)


class ConvTranspose(OpRun):
    """Over one axis, without dilation."""

    def _run(self, x, weight, bias=None, *, group, output_padding, pads, strides, **_):
        (stride,), (extra,), (before, after) = strides or [1], output_padding or [0], pads or (0, 0)
        x = x.reshape(len(x), group, -1, x.shape[-1])
        taps = weight.reshape(group, -1, *weight.shape[1:]).transpose(3, 0, 2, 1).copy()
        span = (x.shape[-1] - 1) * stride + 1
        y = np.zeros((len(x), group * weight.shape[1], span + len(taps) - 1 + extra))
        for i, tap in enumerate(taps):
            y[..., i : i + span : stride] += (tap @ x).reshape(*y.shape[:2], -1)
        y = y[..., before : y.shape[-1] - after]
        return (y if bias is None else y + bias[:, None],)


class STFT(OpRun):
    """One-sided, of a real signal."""

    def _run(self, signal, step, window, *_, **__):
        frames = np.lib.stride_tricks.sliding_window_view(signal.reshape(len(signal), -1), len(window), -1)
        spectra = np.fft.rfft(frames[:, ::step] * window)
        return (np.stack([spectra.real, spectra.imag], -1),)


# These cover only the forms that the zoo's models use.
FOR_THE_ZOO = (
    LayerNormalization,
    DynamicQuantizeLinear,
    DequantizeLinear,
    MatMulInteger,
    Conv,
    ConvTranspose,
    STFT,
)


def widen_tensor(tensor):
    if tensor.data_type in NARROW_FLOATS:
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64), tensor.name)
        )


def widen_graph(graph):
    for tensor in graph.initializer:
        widen_tensor(tensor)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                widen_tensor(attribute.t)
            elif attribute.HasField("g"):
                widen_graph(attribute.g)
            elif attribute.name == "to" and attribute.i in NARROW_FLOATS:
                attribute.i = TensorProto.DOUBLE


def open_in_float64(model, operators=()):
    """A function from feeds to outputs."""
    wide = onnx.ModelProto()
    wide.CopyFrom(model)
    widen_graph(wide.graph)
    evaluator = ReferenceEvaluator(wide, new_ops=[Erf, *operators])

    def run(feeds):
        feeds = {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in feeds.items()}
        with np.errstate(all="ignore"):
            return [np.asarray(each) for each in evaluator.run(None, feeds)]

    return run


def run_in_float64(model, feeds):
    return open_in_float64(model)(feeds)

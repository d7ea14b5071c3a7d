"""Ways to extend a graph with the gates and the stateful layers of language models, from com.microsoft."""

import numpy as np

from generated.growing import FLOATS
from harness.releases import released_before

SINGLE = (np.float32,)
RULES = ("gated_delta", "gated_delta", "gated", "delta", "linear")


def divisor(g, number):
    return g.one_of(*(each for each in range(1, number + 1) if number % each == 0))


def maybe(g, **attributes):
    return {name: value for name, value in attributes.items() if g.sometimes()}


def gated_add(g):
    x = g.tensor(FLOATS, (1, 5), special=True, empty=False)
    g.add("com.microsoft.GatedAdd", x, g.like(x.shape, x.dtype), g.like((*x.shape[:-1], 1), x.dtype))


def gated_rms_norm(g):
    x = g.tensor(FLOATS, (1, 5))
    scale = g.weight([divisor(g, x.shape[-1] or 2)], x.dtype)
    attributes = maybe(g, activation=g.one_of("silu", "swish", "sigmoid"), epsilon=0.01)
    g.add("com.microsoft.GatedRMSNorm", x, scale, g.like(x.shape, x.dtype), **attributes)


def scaled_silu(g):
    scale = [g.weight((), g.one_of(*FLOATS))][: g.integer(0, 1)]
    g.add("com.microsoft.ScaledSiLU", g.tensor(), *scale, **maybe(g, alpha=g.one_of(0.25, -1.5, 0.0)))


def linear_attention_gate(g):
    a = g.tensor(FLOATS, (1, 4), empty=False)
    per_head = [g.weight(a.shape[-1:], np.float32) for _ in range(2)]
    b = [g.like(a.shape, a.dtype)][: g.integer(0, 1)]
    g.add("com.microsoft.LinearAttentionGate", a, *per_head, *b, outputs=g.integer(1, 1 + len(b)))


def engram_gate(g):
    key = g.tensor(FLOATS, (4, 4))
    query, value = g.like(key.shape, key.dtype), g.like((*key.shape[:2], key.shape[3]), key.dtype)
    scales = [g.weight(key.shape[2:], key.dtype) for _ in range(g.integer(2, 3))]
    outputs = g.integer(1, len(scales) - 1)
    g.add("com.microsoft.EngramGate", key, query, value, *scales, outputs=outputs, **maybe(g, epsilon=0.01))


def hyper_connection(g):
    x = g.tensor(FLOATS, (1, 5), empty=False)
    branches = divisor(g, x.shape[-1]) if x.rank == 1 or g.sometimes() else 0
    *rows, count, size = (*x.shape[:-1], branches, x.shape[-1] // branches) if branches else x.shape
    other = g.one_of(x.dtype, *FLOATS)
    gates = [(*rows, count), (*rows, count, 1), (*rows, count, size)]
    op = g.one_of("BranchwiseRMSNorm", "HyperConnectionPreMix", "HyperConnectionPostMix")
    if op == "BranchwiseRMSNorm":
        inputs = [g.weight(g.one_of([size], [count, size], [count * size]), other)][: g.integer(0, 2)]
        attributes = maybe(g, epsilon=0.01)
    elif op == "HyperConnectionPreMix":
        inputs, attributes = [g.like(g.one_of(*gates, x.shape), other)], maybe(g, reduction_scale=0.25)
    else:
        inputs, attributes = [g.like((*rows, size), x.dtype), g.like(g.one_of(*gates), other)], {}
        inputs += [g.like((*rows, count, count), other)] if g.sometimes() else []
    g.add(f"com.microsoft.{op}", x, *inputs, num_branches=branches, **attributes)


def multimodal_rotary(g):
    batch, heads, length, pairs = g.integer(1, 2), g.integer(1, 3), g.integer(1, 5), g.integer(1, 12)
    size, dtype = 2 * pairs + g.one_of(0, 0, 3), g.one_of(np.float32, *FLOATS)
    x = g.like(g.one_of((batch, length, heads * size), (batch, heads, length, size)), dtype)
    sections = np.diff([0, *sorted(g.integer(0, pairs) for _ in range(2)), pairs]).tolist()
    attributes = maybe(g, interleaved=1, mrope_layout=1, scale=0.5, is_packed_batching=1)
    attributes |= {"rotary_embedding_dim": 2 * pairs} if size > 2 * pairs or g.sometimes() else {}
    positions = g.given(g.random.integers(0, 9, (3, batch, length)))
    tables = [g.weight((9, pairs), dtype) for _ in range(2)]
    g.add(
        "com.microsoft.MRotaryEmbedding",
        x,
        positions,
        *tables,
        num_heads=heads,
        mrope_section=sections,
        **attributes,
    )


def short_keys(g, shape, size, dtype):
    """At most of length 1, or the delta rule diverges."""
    return g.given(np.asarray(g.numbers(shape, dtype) / 2 ** np.ceil(1 + np.log2(size) / 2), dtype))


def log_decays(g, shape, dtype):
    return g.given(np.asarray(-abs(g.numbers(shape, dtype)) / g.one_of(1, 16), dtype))


def rates(g, shape, dtype):
    return g.given(np.asarray(abs(g.numbers(shape, dtype)) / 2, dtype))


def offsets(g, tokens, count):
    """Of packed sequences, some of which may be empty."""
    inner = sorted(g.integer(0, tokens) for _ in range(count - 1))
    return g.given(np.array([0, *inner, tokens], np.int32))


def capture_counts(g, count):
    return g.given(g.random.integers(-1, 5, count).astype(np.int32))


def linear_attention(g):
    heads, rule, size, width = g.one_of(1, 2, 4), g.one_of(*RULES), g.integer(1, 9), g.size()
    readers = g.one_of(heads, 2 * heads, divisor(g, heads))
    tokens = g.integer(1, 2), g.size(empty=True)
    inputs = [
        g.like((*tokens, readers * size), np.float32),
        short_keys(g, (*tokens, divisor(g, heads) * size), size, np.float32),
        g.like((*tokens, heads * width), np.float32),
        g.like((tokens[0], heads, size, width), np.float32) if g.sometimes() else None,
        log_decays(g, (*tokens, heads * g.one_of(1, size)), np.float32) if "gated" in rule else None,
        rates(g, (*tokens, g.one_of(heads, 1)), np.float32) if "delta" in rule else None,
    ]
    attributes = {"q_num_heads": readers, "kv_num_heads": heads, **maybe(g, scale=0.25)}
    g.add("com.microsoft.LinearAttention", *inputs, outputs=2, update_rule=rule, **attributes)


def delta_net_gates(g, tokens, heads, size, dtype):
    """The inputs decay and beta, the inputs a_log and dt_bias, and their attributes."""
    rule, gate = g.one_of(*RULES), g.one_of("none", "softplus", "qwen", "sigmoid", "kda")
    attributes = {"update_rule": rule, **maybe(g, beta_activation="sigmoid")}
    row = g.one_of((heads,), (heads, size))
    decay = log_decays(g, (*tokens, *row), dtype) if "gated" in rule else None
    beta = rates(g, (*tokens, heads), dtype) if "delta" in rule else None
    if not decay or gate == "none":
        return [decay, beta], [None, None], attributes
    shapes = [heads], g.one_of([heads], row, [int(np.prod(row))])
    attributes |= {"gate_activation": gate, **maybe(g, gate_lower_bound=-0.5)}
    return [decay, beta], [g.weight(shape, np.float32) for shape in shapes], attributes


def gated_delta_net(g):
    dtype, count, length = g.one_of(np.float32, *FLOATS), g.integer(1, 3), g.size()
    key_heads, size, width = g.integer(1, 2), g.integer(1, 9), g.size()
    heads, layout = key_heads * g.integer(1, 2), g.one_of("batch", "even", "ragged")
    tokens = {"batch": (count, length), "even": (count * length,), "ragged": (length,)}[layout]
    if is_packed := g.sometimes(3):
        qkv = [short_keys(g, (*tokens, 2 * key_heads * size + heads * width), size, dtype), None, None]
    else:
        shape = *tokens, key_heads, size
        qkv = [
            g.like(shape, dtype),
            short_keys(g, shape, size, dtype),
            g.like((*tokens, heads, width), dtype),
        ]
    has_state = is_packed or layout == "even" or g.sometimes()
    state = g.like((count, heads, width, size), np.float32) if has_state else None
    gates, parameters, attributes = delta_net_gates(g, tokens, heads, size, g.one_of(dtype, np.float32))
    inputs = [*qkv, offsets(g, length, count) if layout == "ragged" else None, *gates, state, *parameters]
    if g.sometimes(3):
        attributes["state_update_capacity"] = g.integer(1, 3)
        inputs += [capture_counts(g, count), g.given(np.int32([g.integer(0, 2)])) if g.sometimes() else None]
    attributes |= maybe(g, qk_l2_norm=1, scale=0.25)
    g.add("com.microsoft.GatedDeltaNet", *inputs, outputs=g.one_of(1, 2, 3, 3), **attributes)


def causal_filter(g, channels, dtype):
    """The weight, the bias, the length of the state and the attributes."""
    taps, dilation = g.integer(1, 4), g.one_of(1, 1, 2, 3)
    bias = g.weight([channels], dtype) if g.sometimes() else None
    attributes = {"dilation": dilation, **maybe(g, activation=g.one_of("silu", "swish"))}
    return g.weight((channels, 1, taps), dtype), bias, (taps - 1) * dilation, attributes


def causal_convolution(g):
    x = g.tensor(SINGLE, (3, 4), empty=False)
    last = int(x.rank > 3 or g.sometimes())
    channels = int(np.prod(x.shape[2:])) if last else x.shape[1]
    weight, bias, history, attributes = causal_filter(g, channels, x.dtype)
    shape = (x.shape[0], history, *x.shape[2:]) if last else (*x.shape[:2], history)
    past = g.like(shape, x.dtype) if g.sometimes() else None
    g.add(
        "com.microsoft.CausalConvWithState",
        x,
        weight,
        bias,
        past,
        outputs=2,
        channels_last=last,
        **attributes,
    )


def packed_causal_convolution(g):
    x = g.tensor(FLOATS, (2, 2), empty=False)
    tokens, channels = x.shape
    count = g.integer(1, min(tokens, 4))
    weight, bias, history, attributes = causal_filter(g, channels, x.dtype)
    inputs = [x, weight, offsets(g, tokens, count), bias, g.like((count, channels, history), x.dtype)]
    if g.sometimes(3):
        attributes["state_update_capacity"] = g.integer(1, 3)
        inputs.append(capture_counts(g, count))
    g.add("com.microsoft.VarlenCausalConvWithState", *inputs, outputs=g.integer(2, 3), **attributes)


GATES = [gated_add, gated_rms_norm, scaled_silu, linear_attention_gate, engram_gate, hyper_connection]
LAYERS = [multimodal_rotary, linear_attention, gated_delta_net, causal_convolution, packed_causal_convolution]
MOVES = [] if released_before(1, 32) else GATES + LAYERS

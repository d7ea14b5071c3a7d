import numpy as np
import pytest

from harness import make_model, reference_outputs
from harness.releases import needs_1_32, released_before


def scalar(value):
    return np.array(value)


@pytest.mark.parametrize("inverse", [0, 1])
@pytest.mark.parametrize("parts", [1, 2])
def test_dft_on_a_middle_axis(check_node, parts, inverse):
    check_node("DFT", (2, 12, 3, parts), None, scalar(1), inverse=inverse, tolerance=1e-4)


@needs_1_32
def test_dft_of_an_empty_signal_is_empty(check_node):
    check_node("DFT", (3, 0, 1), None, scalar(1))


@pytest.mark.parametrize("length", [6, 15])
def test_dft_cuts_or_pads(check_node, length):
    check_node("DFT", (2, 10, 1), scalar(length), axis=1, onesided=1, opset=17, tolerance=1e-4)


@pytest.mark.parametrize("length", [1024, 1000, 1021], ids=["power of two", "composite", "prime"])
def test_long_dft(check_node, length):
    # ONNX Runtime's own error sets the first tolerance; NumPy's result is exact.
    x = np.random.default_rng(0).normal(0, length**-0.5, (2, length, 2)).astype(np.float32)
    (y,) = check_node("DFT", x, tolerance=2e-3)
    np.testing.assert_allclose(y @ [1, 1j], np.fft.fft(x @ [1, 1j]), atol=1e-5)


@pytest.mark.parametrize("length", [None, scalar(9)], ids=["even", "odd"])
def test_inverse_dft_of_half_a_spectrum(check_node, length):
    half = np.fft.rfft(np.random.default_rng(0).standard_normal((2, length or 8)))
    x, lacks_it = np.stack([half.real, half.imag], -1), released_before(1, 27)
    check_node("DFT", x, length, inverse=1, onesided=1, tolerance=1e-4, by_onnx=lacks_it)


@pytest.mark.parametrize(("length", "step"), [(20, 5), (1024, 300)])
def test_stft_of_a_real_signal(check_node, length, step):
    check_node(
        "STFT", (2, 3 * length, 1), scalar(step), np.hanning(length) / 8, constants=(1, 2), tolerance=1e-4
    )


def test_stft_of_a_complex_signal(check_node):
    x = np.random.default_rng(0).standard_normal((1, 40, 2)).astype(np.float32)
    overreads = released_before(1, 28)
    (y,) = check_node("STFT", x, scalar(8), None, scalar(16), onesided=0, tolerance=1e-4, by_onnx=overreads)
    np.testing.assert_allclose(y[0, 1] @ [1, 1j], np.fft.fft(x[0, 8:24] @ [1, 1j]), atol=1e-5)


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_window(check_node, op, periodic):
    check_node(op, scalar(25), periodic=periodic)


@pytest.mark.parametrize("arguments", [(8, 16, 8192, 0.0, 4096.0), (80, 400, 16000, 20.0, 7600.0)], ids=str)
def test_mel_weight_matrix(check_node, arguments):
    check_node("MelWeightMatrix", *map(scalar, arguments))


def stft_of(length):
    return f"""(float[1,{3 * length},1] x) => (y) <int64 n = {{{length}}}> {{ y = STFT(x, n, "", n) }}"""


def silence_then_sound(length):
    x = -np.random.default_rng(0).uniform(0.1, 1, (1, 3 * length, 1)).astype(np.float32)
    x[:, :length] = 0
    return {"x": x}


@pytest.mark.parametrize("length", [16, 20, 400])
def test_the_spectrum_of_silence_is_exactly_zero(check, length):
    (y,) = check(stft_of(length), silence_then_sound(length), atol=2e-3)
    assert not y[0, 0].any()


def test_the_mean_has_no_imaginary_part_where_onnx_runtime_has_none(check):
    model, feeds = make_model(stft_of(16)), silence_then_sound(16)
    for (y,) in (check(model, feeds), *reference_outputs(model, [feeds])):
        assert not y[0, :, 0, 1].any()


def test_the_phase_of_a_negative_mean_is_plus_pi_as_pytorch_exports_it(check):
    (y,) = check(stft_of(20), silence_then_sound(20), atol=1e-4)
    assert (y[0, 1:, [0, -1], 1] > 0).all()


@pytest.mark.parametrize("length", [16, 20])
def test_a_short_transform_stays_in_fp32(check, length):
    offset = {"x": silence_then_sound(length)["x"] + 10}  # whose rounding would swamp the other bins
    check(stft_of(length), offset, rtol=1e-3, atol=1e-3, options={"Precision": "Float16"})

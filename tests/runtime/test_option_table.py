import enum
import re
import typing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxruntime_ep_coreml as coreml
from harness import assert_placed, open_session
from onnxruntime_ep_coreml import _core
from onnxruntime_ep_coreml._provider.options import parse_options

RELU = "(float[2] x) => (float[2] y) { y = Relu(x) }"
TABLE = _core.option_table()
CHOICES = [(spec["key"], choice) for spec in TABLE for choice in spec["choices"]]


def parse(**options):
    return parse_options(options, must_be_available=False)


def test_the_keywords_are_the_table():
    hints = typing.get_type_hints(coreml.ProviderOptions)
    assert [name.replace("_", "") for name in hints] == [spec["key"].lower() for spec in TABLE]
    for hint, spec in zip(hints.values(), TABLE, strict=True):
        first = typing.get_args(hint)[0]
        # SizeClasses takes lists beside its named values, so its type is no Literal.
        named = {"choice": list(typing.get_args(first)), "classes": ["Auto", "Off"]}
        assert named.get(spec["kind"], []) == spec["choices"]
        assert (first is bool) == (spec["kind"] == "flag")


def test_the_manual_lists_every_option_and_value():
    manual = (Path(__file__).parents[2] / "docs" / "options.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"^\|`(\w+)`\|([^|]*)\|", manual, re.MULTILINE))
    for spec in TABLE:
        assert all(f"`{choice}`" in rows[spec["key"]] for choice in spec["choices"])
        if spec["default"] and spec["kind"] != "bytes":
            assert rows[spec["key"]].startswith(f"`{spec['default']}`")


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(CHOICES), st.randoms(use_true_random=False))
def test_case_and_separators_do_not_matter(pair, rng):
    def retyped(text):
        letters = (rng.choice([c.lower(), c.upper()]) + rng.choice(["", "", "_", " "]) for c in text)
        return " " + "".join(letters) + "\r\n"

    assert parse(**{retyped(pair[0]): retyped(pair[1])}) == dict([pair])


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([spec["key"] for spec in TABLE]), st.text("019.,e-+ gibé\0%", max_size=12))
def test_any_text_is_refused_or_reads_back_the_same(key, text):
    try:
        parsed = parse(**{key: text})
    except ValueError as error:
        assert "Unknown value" in str(error)
    else:
        assert parse(**parsed) == parsed


class ComputeUnit(enum.Enum):
    CPU_AND_NE = 4


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("ProfileComputePlan", True, "1"),
        ("ProfileComputePlan", "True", "1"),
        ("ProfileComputePlan", 0, "0"),
        ("CPUFallback", "off", "0"),
        ("SpecializationStrategy", "fastprediction", "FastPrediction"),
        ("Precision", "fp16", "Float16"),
        ("MLComputeUnits", ComputeUnit.CPU_AND_NE, "CPUAndNeuralEngine"),
        ("MLComputeUnits", "ComputeUnit.CPU_ONLY", "CPUOnly"),
        ("ModelCacheMaxBytes", "4 GiB", str(4 << 30)),
        ("ModelCacheMaxBytes", "1.5gb", "1500000000"),
        ("ModelCacheMaxBytes", "1,000,000", "1000000"),
        ("ModelCacheMaxBytes", 2e9, "2000000000"),
        ("ModelCacheDirectory", Path("/tmp/mes modèles"), "/tmp/mes modèles"),
        ("ModelCacheDirectory", "~/models", str(Path.home() / "models")),
    ],
)
def test_values_are_read_as_people_mean_them(key, typed, meant):
    assert parse(**{key: typed}) == {key: meant}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"SpecializationStrategy": "Fast"},
            'Unknown value "Fast" for SpecializationStrategy. Did you mean "FastPrediction"? '
            "Valid: Default, FastPrediction.",
        ),
        ({"Precison": "Float16"}, 'Unknown option "Precison". Did you mean "Precision"? Valid: Special'),
        ({"CPUFallback": -1}, 'Unknown value "-1" for CPUFallback'),
        ({"ModelCacheMaxBytes": "-5"}, "a number of bytes"),
        ({"ModelCacheMaxBytes": "1e30"}, "a number of bytes"),
        ({"backend": "CPU", "Backend": "Simulator"}, "Backend is given twice"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        coreml.provider(**options)


def test_none_and_empty_mean_the_default():
    assert parse(precision=None, Target="") == {}


def test_options_without_effect_are_reported():
    session = open_session(RELU, MLComputeUnits="CPUOnly", Precision="Float16", EnableOnSubgraphs=0)
    assert_placed(session)
    assert coreml.report(session).ignored_options.keys() == {"MLComputeUnits", "Precision"}


def test_the_older_format_is_served_with_one_warning():
    with pytest.warns(coreml.CoreMLWarning, match="served by an ML Program") as caught:
        session = open_session(RELU, ModelFormat="NeuralNetwork")
    assert len(caught) == 1
    assert_placed(session)

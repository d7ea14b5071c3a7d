"""Reads the ranges and sums in --shape and --dim."""

import re
import unicodedata
from collections.abc import Collection

from onnxruntime_ep_coreml.cli.flags import match_name, read_sizes, split_named
from onnxruntime_ep_coreml.cli.terminal import BadInputError

_TO = r"\s*(?:\.{2,3}=?|[-–—−~]|to)\s*"
_STEP = r"\s*(?:[:/]|step|by)\s*"
_RANGE = re.compile(rf"(\d+)(?:{_TO}|\s*:\s*)(\d+)(?:{_STEP}(\d+))?", re.IGNORECASE)
# A range's own ":" or "=" must not be taken for the one after a name.
_LAST_RANGES = re.compile(rf"\d+{_TO}\d[^=]*$", re.IGNORECASE)


def split_name(text: str) -> tuple[str, str]:
    """As `split_named`, for a value that may hold ranges."""
    plain = unicodedata.normalize("NFKC", text)
    if not (found := _LAST_RANGES.search(plain)) or ("=" in text and "..=" not in plain):
        return split_named(text)
    name, head = split_named(plain[: found.start()] + "0")
    return name, head[:-1] + split_named("=" + found[0].replace("..=", ".."))[1]


def read_ranges(value: str, flag: str, example: str) -> tuple[int | range, ...]:
    """As `read_sizes`, where any size may be a range such as `1..512` or `320..1280:32`, ends included."""
    sizes: list[int | range] = []
    try:
        # With its first size in the place of each range, the text is a plain shape.
        firsts = read_sizes(_RANGE.sub(r"\1", value), flag, example)
        for first, found in zip(firsts, re.finditer(rf"(?i){_RANGE.pattern}|\d+", value), strict=True):
            if not found[2]:
                sizes.append(first)
                continue
            last, step = read_sizes(f"{found[2]} {found[3] or 1}", flag, example)
            sizes.append(range(first, last + 1, step))
    except (BadInputError, ValueError):
        raise BadInputError(
            f'{flag} cannot read "{value}". Write whole numbers, as in {flag} {example}.'
        ) from None
    if range(0) in sizes:
        raise BadInputError(f'{flag} has an empty range in "{value}". Write the smaller size first.')
    return tuple(sizes)


def read_sum(value: str, names: Collection[str]) -> str | None:
    """`past+1` with the model's spelling of each name. None if the value names no size."""
    terms = [term.strip() for term in value.split("+")]
    is_name = any(terms[0].casefold() == name.casefold() for name in names)
    if not is_name and (len(terms) == 1 or all(map(str.isdecimal, terms))):
        return None
    return "+".join(
        term if term.isdecimal() else match_name(term, names, "named size", "--dim") for term in terms
    )

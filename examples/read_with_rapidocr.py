"""Prints the text in a picture with RapidOCR, which chooses its own providers.

python examples/read_with_rapidocr.py page.png
"""

import argparse
from pathlib import Path
from typing import Any

from rapidocr import RapidOCR

import onnxruntime_ep_coreml as coreml


def read(picture: Path) -> Any:
    return RapidOCR(params={"Global.log_level": "error"})(picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("picture", type=Path)
    picture = parser.parse_args().picture

    with coreml.prefer() as preference:
        result = read(picture)
    print(*result.txts or ["The picture has no text."], sep="\n")
    for session in preference.sessions:
        print(f"\n{coreml.report(session)}")


if __name__ == "__main__":
    main()

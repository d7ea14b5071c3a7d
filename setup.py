"""Builds the plugin library and the Python module with CMake, fetching the headers that they need."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pybind11
from rattler import Channel, Client
from rattler.package_streaming import download_and_extract
from setuptools import Command, Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
# It outlives pip's temporary folders, so that a second install compiles only what changed.
BUILD = ROOT / "build" / str(sys.implementation.cache_tag)


@dataclass(frozen=True)
class Headers:
    """Headers that no wheel ships. They come from a conda-forge package, and suit every platform."""

    variable: str
    library: str
    package: str
    sha256: str
    folder: str
    header: str

    def locate(self) -> Path:
        if supplied := os.environ.get(self.variable):
            if not (Path(supplied) / self.header).is_file():
                raise SystemExit(f"{self.variable} is {supplied}, which does not hold {self.header}.")
            return Path(supplied).resolve()
        unpacked = ROOT / "build" / "headers" / self.package
        if not unpacked.exists():
            self.fetch(unpacked)
        return unpacked

    def fetch(self, destination: Path) -> None:
        url = f"{Channel('conda-forge').base_url}linux-64/{self.package}.conda"
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
            try:
                digest, _ = asyncio.run(download_and_extract(Client(), url, Path(scratch)))
                if digest.hex() != self.sha256:
                    raise ValueError(f"its SHA-256 is {digest.hex()}, not {self.sha256}")
            except Exception as error:
                raise SystemExit(
                    f"Could not fetch the headers of {self.library} from {url}: {error}\n"
                    f"To supply them yourself, set {self.variable} to the folder that holds {self.header}."
                ) from None
            Path(scratch, self.folder).rename(destination)


HEADERS = (
    Headers(
        variable="ORT_INCLUDE_DIR",
        library="ONNX Runtime 1.24 or later",
        package="onnxruntime-cpp-1.24.2-hc421db2_0_cpu",
        sha256="b7bfb985994f2fd5efec3e513e07f4ee54b5b452db93f9e3c377fbffc4a1561c",
        folder="include/onnxruntime/core/session",
        header="onnxruntime_c_api.h",
    ),
    Headers(
        variable="HWY_INCLUDE_DIR",
        library="Highway 1.4 or later",
        package="libhwy-1.4.0-h57c4cff_2",
        sha256="06ab9eb5db305b29f0f671dced4a43eca4b0c1990351bad963d25341057f74d4",
        folder="include",
        header="hwy/highway.h",
    ),
)


class FetchHeaders(Command):
    description = "fetch the headers, for a build with CMake alone"
    user_options: ClassVar[list[tuple[str, str, str]]] = []

    def initialize_options(self) -> None: ...

    def finalize_options(self) -> None: ...

    def run(self) -> None:
        for headers in HEADERS:
            headers.locate()


class BuildWithCMake(build_ext):
    def run(self) -> None:
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": BUILD / "lib",
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),
            "COREML_EP_PYTHON": "ON",
            "COREML_EP_XNNPACK": os.environ.get("COREML_EP_XNNPACK", "AUTO"),
            "XNNPACK_SOURCE_DIR": os.environ.get("XNNPACK_SOURCE_DIR", ""),
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            **{headers.variable: headers.locate() for headers in HEADERS},
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        subprocess.run(["cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", *definitions], check=True)
        subprocess.run(["cmake", "--build", BUILD], check=True)

        package = Path(self.get_ext_fullpath(self.extensions[0].name)).parent
        package.mkdir(parents=True, exist_ok=True)
        for library in (BUILD / "lib").iterdir():
            # Writing into a library that a process has loaded would crash that process.
            (package / library.name).unlink(missing_ok=True)
            shutil.copy2(library, package)


setup(
    ext_modules=[Extension("onnxruntime_ep_coreml._core", sources=[])],
    cmdclass={"build_ext": BuildWithCMake, "fetch_headers": FetchHeaders},
)

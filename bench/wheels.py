"""Checks that every requirement except torch has a wheel for JetPack 7."""

import subprocess
import sys
import tempfile
from importlib.metadata import requires

from packaging.requirements import Requirement

PYTHON_VERSION = "3.12"
JETSON_MARKERS = {"platform_machine": "aarch64", "python_version": PYTHON_VERSION, "extra": ""}
# JetPack 7 is based on Ubuntu 24.04, which has glibc 2.39.
PLATFORMS = ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 40))]


def main():
    """Download the wheels, and fail if pip cannot resolve them."""
    specifiers = [
        f"{requirement.name}{requirement.specifier}"
        for requirement in map(Requirement, requires("deep_forest"))
        if requirement.name != "torch"
        and (not requirement.marker or requirement.marker.evaluate(JETSON_MARKERS))
    ]
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "pip", "download", "-q", "-d", directory]
        command += ["--only-binary=:all:", f"--python-version={PYTHON_VERSION}"]
        command += [f"--platform={platform}" for platform in PLATFORMS]
        subprocess.run([*command, "numpy<2", *specifiers], check=True)
    print(f"All {len(specifiers)} requirements and their dependencies have wheels for aarch64.")


if __name__ == "__main__":
    main()

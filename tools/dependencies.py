"""Checks of what pyproject.toml says about dependencies. Both commands need a package index.

wheels   download the base install from wheels alone, for each platform and Python version that is supported
lowest   print the lowest versions that pyproject.toml allows, as a constraints file
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
PYTHONS = [line.rpartition(" ")[2] for line in PROJECT["classifiers"] if "Python :: 3." in line]
# By sys_platform and platform_machine: pip's names for the platform.
PLATFORMS = {
    ("linux", "x86_64"): ["manylinux_2_28_x86_64", "manylinux2014_x86_64"],
    ("linux", "aarch64"): ["manylinux_2_28_aarch64", "manylinux2014_aarch64"],
    ("darwin", "arm64"): ["macosx_14_0_arm64"],
    ("darwin", "x86_64"): ["macosx_14_0_x86_64"],
    ("win32", "AMD64"): ["win_amd64"],
}


def requirements_for(platform, machine, python):
    """pip evaluates markers for the machine that it runs on, whatever --platform says, so that is done here."""
    target = {"sys_platform": platform, "platform_machine": machine, "python_version": python}
    requirements = map(Requirement, PROJECT["dependencies"])
    return [f"{each.name}{each.specifier}" for each in requirements if not each.marker or each.marker.evaluate(target)]


def download(target):
    (platform, machine), python = target
    flags = [f"--platform={name}" for name in PLATFORMS[platform, machine]]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}"]
        command += [f"--python-version={python}", *flags, *requirements_for(platform, machine, python)]
        result = subprocess.run(command, capture_output=True, text=True)
    errors = [line for line in result.stderr.splitlines() if line.startswith("ERROR")]
    print(f"{platform} {machine}, Python {python}: {errors[-1:] if result.returncode else 'wheels only'}", flush=True)
    return result.returncode == 0


def wheels():
    with ThreadPoolExecutor(4) as pool:
        sys.exit(not all(list(pool.map(download, itertools.product(PLATFORMS, PYTHONS)))))


def lowest():
    for each in map(Requirement, itertools.chain(PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())):
        for bound in each.specifier:
            if bound.operator == ">=":
                print(f"{each.name}=={bound.version}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["wheels", "lowest"])
    {"wheels": wheels, "lowest": lowest}[parser.parse_args().command]()

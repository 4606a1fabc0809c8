"""The build backend for pip: maturin's, with the `farput` command added to the wheel.

maturin builds either a module or a program. So this builds the command first, and leaves it where
`tool.maturin.data` looks for scripts. pip passes two settings with `--config-settings`:

    features=ibverbs,ro-mpi   Cargo features, beside the default ones
    profile=dev               Cargo's profile, which is `release` by default
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import maturin

Settings = dict[str, str | list[str]] | None

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"

DATA = Path("target/wheel-data")
# The names that FARPUT_BACKEND also accepts.
ALIASES = {"mpi": "ro-mpi", "ofi": "libfabric", "verbs": "ibverbs"}


def cargo_options(settings: Settings) -> list[str]:
    # A setting that is given twice comes as a list.
    given = {
        name: text if isinstance(text, str) else ",".join(text)
        for name, text in (settings or {}).items()
    }
    typed = re.findall(r"[^\s,;]+", given.pop("features", "").lower().replace("_", "-"))
    features = [ALIASES.get(word, word) for word in typed]
    profile = given.pop("profile", "release")
    if given:
        sys.exit(f"there is no setting '{min(given)}': use features or profile")
    known = tomllib.loads(Path("python/Cargo.toml").read_text())["features"].keys() - {"default"}
    if unknown := set(features) - known:
        sys.exit(f"there is no feature '{min(unknown)}': use some of {', '.join(sorted(known))}")
    return ["--locked", f"--profile={profile}", *(f"--features={name}" for name in features)]


@contextmanager
def command_in_place(settings: Settings) -> Iterator[dict[str, list[str]]]:
    """Builds the command, and gives maturin's settings for the same features and profile."""
    options = cargo_options(settings)
    if not shutil.which("cargo"):
        sys.exit("cargo was not found: install Rust, or see that sudo keeps it on PATH")
    # With the module's package named too, the library is compiled once for both.
    build = ["cargo", "build", "--package=farput-cli", "--package=farput-python", "--bin=farput"]
    build += [*options, "--message-format=json-render-diagnostics"]
    messages = subprocess.run(build, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    [program] = filter(None, (json.loads(line).get("executable") for line in messages))
    (DATA / "scripts").mkdir(parents=True, exist_ok=True)
    try:
        shutil.copy(program, DATA / "scripts")
        yield {"build-args": options}
    finally:
        shutil.rmtree(DATA)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with command_in_place(config_settings) as settings:
        return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    # maturin insists on the folder, though only a wheel has anything from it.
    DATA.mkdir(parents=True, exist_ok=True)
    return str(maturin.build_sdist(sdist_directory, config_settings))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with command_in_place(config_settings) as settings:
        return str(maturin.build_editable(wheel_directory, settings, metadata_directory))

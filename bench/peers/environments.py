"""Creates each library's virtual environment, and builds the commands that call its adapter there."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from bench.processes import SINGLE_THREAD

REPOSITORY_ROOT = Path(__file__).parents[2]
INTERPRETERS = {"recbole": "python3.11", "rectools": "python3.13"}


def add_environments_option(parser):
    parser.add_argument(
        "--environments",
        type=Path,
        default=REPOSITORY_ROOT / "build" / "peers",
        help="the directory of the peers' virtual environments, about 5 GB each (default: build/peers)",
    )


def install_environment(library, environments_directory):
    """Return the interpreter that has `library`. Installs the environment unless its requirements are unchanged."""
    if library == "fastsess":
        return Path(sys.executable)
    directory = environments_directory.absolute() / library
    interpreter, installed = directory / "bin" / "python", directory / "requirements.txt"
    requirements = Path(__file__).parent / "requirements" / f"{library}.txt"
    if not installed.exists() or installed.read_bytes() != requirements.read_bytes():
        if shutil.which(INTERPRETERS[library]) is None:
            raise SystemExit(f"{library} requires {INTERPRETERS[library]}, which is not on PATH")
        subprocess.run([INTERPRETERS[library], "-m", "venv", directory], check=True)
        subprocess.run([interpreter, "-m", "pip", "install", "--quiet", "--requirement", requirements], check=True)
        shutil.copyfile(requirements, installed)
    return interpreter


def get_versions(library, environments_directory):
    """Such as "recbole 1.2.1, torch 2.16.0, Python 3.11.7"."""
    script = (
        "import importlib.metadata, platform, sys\n"
        "versions = [f'{name} {importlib.metadata.version(name)}' for name in sys.argv[1:]]\n"
        "print(*versions, f'Python {platform.python_version()}', sep=', ', end='')"
    )
    interpreter = install_environment(library, environments_directory)
    return subprocess.check_output([interpreter, "-c", script, library, "torch"], text=True)


def build_adapter_call(library, function, arguments, environments_directory, working_directory):
    """The `subprocess.Popen` arguments that run `function(**arguments)` of an adapter on one CPU thread."""
    interpreter = install_environment(library, environments_directory)
    command = [interpreter, "-m", "bench.peers.adapters", library, function, json.dumps(arguments, default=str)]
    variables = os.environ | SINGLE_THREAD | {"PYTHONPATH": str(REPOSITORY_ROOT), "CUDA_VISIBLE_DEVICES": ""}
    return command, {"env": variables, "cwd": working_directory}

"""The built package is whole, and runs far from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder into which pip has installed a wheel of this checkout."""
    folder = tmp_path_factory.mktemp("site")
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", folder, ROOT], check=True)
    return folder


def files_under(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(folder) for file in files}


def test_the_wheel_holds_every_source_the_kernels_included(installed):
    shipped = files_under(installed / "legato")
    assert shipped == files_under(ROOT / "src" / "legato")
    assert any(file.suffix == ".cu" for file in shipped)


def test_the_installed_command_runs_the_kernel_source(installed, tiny_model, tmp_path):
    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(installed)}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert run(sys.executable, "-c", "import legato; print(legato.__file__)").startswith(str(installed))
    flags = "--token-ids --max-tokens 2 --ignore-eos --device emulator --num-sms 2 --json"
    result = json.loads(
        run(installed / "bin" / "legato", "generate", tiny_model("llama"), "5 6", *flags.split())
    )
    assert (len(result["token_ids"]), result["backend"]["name"]) == (2, "emulator")

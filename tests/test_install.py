"""The ways to install: the wheel, the choice of a CUDA toolkit, and the release workflow."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from harness.cache import ROOT
from harness.programs import find
from harness.server import binary

DEPLOY = ROOT / "deploy"


def run(*command, first=None, **options):
    """`first` is a folder of programs that goes before the PATH."""
    env = os.environ | ({"PATH": f"{first}:{os.environ['PATH']}"} if first else {})
    return subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, **options)


def output(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def test_the_wheel_installs_outside_the_checkout_and_answers_about_pictures(tmp_path):
    (built := tmp_path / "built").mkdir()
    for path in binary(), *binary().parent.glob("lib*.so.0"):
        (built / path.name).symlink_to(path)
    # In place of the plug-in, a library that needs CUDA 13's runtime as that does.
    cudart, plugin, shared = tmp_path / "libcudart.so.13", built / "libggml-cuda.so", ("gcc", "-shared", "-o")
    output(*shared, cudart, f"-Wl,-soname,{cudart.name}", "-x", "c", os.devnull)
    output(*shared, plugin, "-Wl,--no-as-needed", cudart)

    wheel = output(DEPLOY / "build-wheel", built, tmp_path)
    with zipfile.ZipFile(wheel) as files:
        assert "sublet_server/libggml-cuda.so" in files.namelist()
        (metadata,) = (files.read(name) for name in files.namelist() if name.endswith("/METADATA"))
    assert b"Requires-Dist: cuda-toolkit[cublas,cudart,nvrtc]==13." in metadata
    output(sys.executable, "-m", "gpu.wheel", wheel, "--cpu", "--offline", cwd=ROOT / "tests")


def test_the_workflow_and_the_scripts_pass_their_linters():
    if not (actionlint := find("actionlint")):
        pytest.skip("actionlint comes from conda-forge, and micromamba is not installed")
    output(actionlint, ".github/workflows/release.yml", first=Path(actionlint).parent, cwd=ROOT)
    scripts = [path for path in DEPLOY.iterdir() if path.is_file() and not path.suffix and os.access(path, os.X_OK)]
    options = "--external-sources", "--check-sourced", "--severity=warning"
    output(find("shellcheck"), *options, *scripts, "tests/run", ".ci/run", cwd=ROOT)


@pytest.mark.parametrize(
    ("driver", "release", "lacks", "cards", "complaint"),
    [
        ("550.54.14", "12.4", "sm_120", "86-real;89-real", None),
        ("580.65.06", "13.0", "sm_61", "86-real", None),
        ("550.54.14", "13.0", "sm_61", "86-real", "too new for driver 550"),
        ("570.86.16", "12.4", "sm_120", "86-real;120a-real", "cannot build for"),
        ("570.86.16", "12.8", "nvrtc.h", "86-real", "cannot build for"),
        ("570.86.16", "12.8", "cublas_v2.h", "86-real", "cannot build for"),
    ],
)
def test_a_machine_s_own_toolkit_is_used_only_if_it_suits_the_card_and_the_driver(
    tmp_path, driver, release, lacks, cards, complaint
):
    programs = {
        "nvidia-smi": f"echo {driver}",
        "nvcc": f'case "$*" in --version) echo "release {release}, V{release}";; *{lacks}*) exit 1;; esac',
    }
    (tmp_path / "bin").mkdir()
    for name, script in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    done = run(DEPLOY / "cuda-toolkit", cards, first=tmp_path / "bin")
    if complaint:
        assert done.returncode == 1
        assert complaint in done.stderr and "Update it to 580" in done.stderr
    else:
        assert (done.returncode, done.stdout.strip()) == (0, str(tmp_path))

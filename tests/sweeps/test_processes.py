"""Devices, hosts, SIGKILL and peak memory, each in a process of its own."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import jaxbound as jb

from . import jobs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def expected():
    return jobs.run()


@pytest.fixture
def start():
    started = []
    env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    env |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(jb.__file__).parents[1])}

    def launch(*arguments):
        command = [sys.executable, jobs.__file__, *map(str, arguments)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env))
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.communicate()


def output(process):
    text, _ = process.communicate(timeout=400)
    assert process.returncode == 0
    return text


def assert_same(file, expected):
    with np.load(file) as arrays:
        for name, values in expected.items():
            np.testing.assert_array_equal(arrays[name], values.values, strict=True)


def test_four_devices_match_one(start, expected, tmp_path):
    output(start("four_devices", tmp_path / "out.npz"))
    assert_same(tmp_path / "out.npz", expected)


def test_two_hosts_match_one_device_resume_and_fail_together(start, expected, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    for rank, process in enumerate([start("host", port, rank, tmp_path) for rank in (0, 1)]):
        text = output(process)
        assert_same(tmp_path / f"plain{rank}.npz", expected)
        assert_same(tmp_path / f"resumed{rank}.npz", expected)
        for message in ("No space left", "another key", "given different sweeps"):
            assert message in text
    xr.testing.assert_identical(jb.load_sweep(tmp_path / "store0"), expected)
    assert not (tmp_path / "store1").exists()


@pytest.mark.filterwarnings("error:The code of fn")
def test_a_killed_sweep_resumes_to_the_same_result(start, expected, tmp_path):
    process = start("stall", tmp_path)
    assert process.stdout.readline() == "stalled\n"
    process.send_signal(signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    saved = {file: file.stat().st_mtime_ns for file in tmp_path.glob("chunk-*")}
    assert 0 < jb.load_sweep(tmp_path, partial=True)["pick"].count() < expected["pick"].size
    (half_written,) = tmp_path.glob(".writing-*")
    os.utime(half_written, (0, 0))

    xr.testing.assert_identical(jobs.run(path=tmp_path), expected)
    xr.testing.assert_identical(jb.load_sweep(tmp_path), expected)
    assert saved == {file: file.stat().st_mtime_ns for file in saved}
    assert not half_written.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_million_cells_need_no_more_memory_than_a_tenth_of_them(start):
    small, large = map(float, output(start("peaks")).split())
    assert large - small < 100  # One vmap over the million needs over 400 MiB.

"""`make gpu-wheels` and `make gpu-report`: their parts, and a short rehearsal of the whole."""

import math
import os
import subprocess
import sys
import sysconfig
import time
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from bench import records
from bench.descent import descend
from bench.report import install, processes, stages, summary, wheels
from bench.report.__main__ import Report
from gds_store import _core
from tests.support import REPOSITORY, optional, python, python_command


def make_wheel(folder, name, tag="py3-none-any", nbytes=0):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-1-{tag}.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "#" * nbytes)
        info = f"{name}-1.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{info}/RECORD", "")


def test_wheels_are_gathered_for_the_python_asked_for_and_within_the_limit(tmp_path, monkeypatch):
    for tag in ("cp312-cp312", "cp313-cp313"):
        make_wheel(tmp_path / "index", "sample", f"{tag}-manylinux_2_24_x86_64", nbytes=5000)
    make_wheel(folder := tmp_path / "wheels", "stale")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    with pytest.raises(SystemExit, match="the limit is 5,000"):
        wheels.gather(folder, ["sample"], "3.13", "x86_64", 5000)
    assert os.listdir(folder) == ["stale-1-py3-none-any.whl"]
    wheels.gather(folder, ["sample"], "3.13", "x86_64", 10_000)
    assert os.listdir(folder) == ["sample-1-cp313-cp313-manylinux_2_24_x86_64.whl"]


def test_botocore_is_gathered_with_only_the_services_that_s3_needs(tmp_path, monkeypatch):
    make_wheel(tmp_path / "index", "botocore")
    kept = ["botocore/data/endpoints.json", "botocore/data/s3/1/a", "botocore/data/sso-oidc/1/a"]
    with zipfile.ZipFile(tmp_path / "index/botocore-1-py3-none-any.whl", "a") as wheel:
        for name in (*kept, "botocore/data/s3control/1/a", "botocore/data/ec2/1/a"):
            wheel.writestr(name, "{}")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    wheels.gather(tmp_path / "wheels", ["botocore"], "3.13", "x86_64", 10_000)
    with zipfile.ZipFile(tmp_path / "wheels/botocore-1-py3-none-any.whl") as wheel:
        assert [name for name in wheel.namelist() if "/data/" in name] == kept


def test_the_install_asks_for_every_dependency_at_the_projects_own_bounds():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    needs = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    gathered = {found.name: found for found in map(Requirement, wheels.requirements("13"))}
    for need in map(Requirement, needs):
        assert need.name.replace("-", "_") in install.NEEDED
        assert gathered.get(need.name, need) == need


def test_a_missing_package_ends_the_install_and_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "NEEDED", ("json", "absent_package"))
    with pytest.raises(SystemExit, match=r"has absent_package\. .*make gpu-wheels"):
        install.install(tmp_path / "wheels", tmp_path / "site")


def test_every_gpu_test_has_its_step():
    files = {path.stem for path in REPOSITORY.glob("tests/gpu/test_*.py")}
    assert files == {f"test_{name}" for name in (*stages.GPU_TESTS, "report")}
    assert all((REPOSITORY / path).exists() for path in stages.DEVICE_TESTS)


def test_an_unknown_stage_is_refused(tmp_path):
    with pytest.raises(SystemExit, match=r"no stage 'race'.* races .* tests\.jax"):
        stages.chosen(stages.stages(tmp_path, 1, 1), ["race"])


def test_a_late_command_gets_sigint_and_then_sigkill(tmp_path, monkeypatch):
    code = """
        import signal, time
        signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
        print("ready", flush=True)
        time.sleep(600)
    """
    log, wait, waited_for = tmp_path / "log", subprocess.Popen.wait, []

    def wait_once_it_has_spoken(process, seconds):
        waited_for.append(process)
        while process.poll() is None and len(log.read_text().split()) < len(waited_for):
            time.sleep(0.01)
        return wait(process, seconds)

    monkeypatch.setattr(subprocess.Popen, "wait", wait_once_it_has_spoken)
    assert processes.run(python_command(code), os.environ, log, 0, grace_seconds=0) is None
    assert (log.read_text().split(), waited_for[0].returncode) == (["ready", "interrupted"], -9)


def test_steps_that_fail_or_hang_lose_nothing_of_the_others(tmp_path):
    (tests := tmp_path / "test_sample.py").write_text(
        "import pytest\n"
        "def test_fails(): assert 1 == 2\n"
        "def test_skips(): pytest.importorskip('absent_package')\n"
    )
    pytest_run = ["-m", "pytest", "-p", "tests.gpu.recorder", "-p", "no:cacheprovider", str(tests)]
    steps = [
        stages.Step("first", 1, ["-c", "print('said first')"]),
        stages.Step("hangs", 0.001, ["-c", "import time; time.sleep(600)"]),
        stages.Step("tests", 1, pytest_run),
        stages.Step("last", 1, ["-c", "print('said last')"]),
    ]
    report = Report(tmp_path / "report", tmp_path / "scratch", tmp_path / "data", 1)
    assert not report.run_stage("stage", steps, 300)
    text = (tmp_path / "report/summary.md").read_text()
    for words in [
        *("stage.hangs | out of time", "stage.tests | failed", "stage.last | passed"),
        *("test_fails`: assert 1 == 2", "1 x could not import 'absent_package'"),
    ]:
        assert words in text
    log = (tmp_path / "report/stage.log").read_text().splitlines()
    assert {"said first", "said last"} <= set(log)


@pytest.mark.parametrize(
    ("simulated", "shrink", "verdicts"),
    [
        (False, 1, ["**missed**", "met"]),
        (True, 1, ["open: simulated"] * 2),
        (False, 4, ["open: sizes were shrunk"] * 2),
    ],
)
def test_only_a_real_card_at_full_size_gets_a_verdict(tmp_path, simulated, shrink, verdicts):
    path = tmp_path / "records"
    records.append(path, "races.machine", "began")
    records.append(path, "races.machine", "machine", card="H1", simulated=simulated, details="")
    for ours in (0.1, 1.0):  # The later run counts.
        records.append(path, "races.cached", "began", shrink=shrink)
        for name, seconds in {
            "gds_store": ours,
            "limit": 0.9,
            "KvikIO 1": 3,
            "KvikIO 4": 1.2,
        }.items():
            figures = {"name": name, "seconds": seconds, "rate": "", "spread": 0}
            records.append(path, "races.cached", "result", target="large read", **figures)
    records.append(path, "tests.jax", "began")
    records.append(path, "tests.jax", "test", outcome="skipped", reason="needs jax", gpu=True)
    with path.open("a") as file:
        file.write('{"step": "cut o')
    text = summary.render(records.latest(path))
    assert f"| a pinned copy |  ±0% | 0.90 | 0.95 | {verdicts[0]} |" in text
    assert f"| KvikIO 4 |  ±0% | 1.20 | 1.15 | {verdicts[1]} |" in text
    assert text.count("not measured") == len(summary.TARGETS) - 2
    assert ("H1" in text, "The GPU is simulated" in text) == (not simulated, simulated)
    assert "GPU tests that did not run:**\n\n- 1 x needs jax" in text
    assert "tests.jax | began, and has not ended" in text


def test_the_descent_finds_settings_that_depend_on_each_other_and_ignores_noise():
    def cost(point):
        if point["b"] == 3:
            return math.inf
        return abs(point["a"] - point["b"]) + 2 * abs(point["b"] - 2) - 0.01 * point["c"]

    start, choices = {"a": 0, "b": 0, "c": 0}, {"a": [0, 1, 2], "b": [0, 1, 2, 3], "c": [0, 1]}
    assert list(descend(start, choices, cost, lambda: True))[-1][1] == {"a": 2, "b": 2, "c": 0}
    has_time = iter([True] * 4 + [False]).__next__
    assert [name for name, _ in descend(start, choices, cost, has_time)] == ["a"]


def test_a_loader_that_is_wrong_crashes_or_hangs_is_reported(tmp_path):
    optional("torch")
    code = """
        import os, sys, time
        from pathlib import Path
        from bench import generated_models, weights

        def swapping(model, device):
            tensors = weights._ours(model, device)
            first, second = (f"model.layers.{n}.mlp.up_proj.weight" for n in (0, 1))
            return tensors | {first: tensors[second], second: tensors[first]}

        loaders = {"wrong": swapping, "crashes": lambda *_: os._exit(3), "gds_store": weights._ours}
        weights.LOADERS = {"cached": loaders}
        weights._race(Path(sys.argv[1]), "dense", generated_models.dense(4096))
        print(weights.in_child(lambda: time.sleep(600), 0.1))
    """
    printed = python(code, tmp_path)
    assert "wrong failed: SystemExit: wrong bytes" in printed
    assert "crashes failed: its process ended with 3" in printed
    assert "gds_store into" in printed
    assert printed.endswith("it took over 0.1 s")


def test_the_models_have_the_sizes_that_the_summary_names():
    from bench import generated_models

    assert 8e9 <= 2 * sum(map(math.prod, generated_models.dense(1).values())) < 8.1e9
    assert 18_000 <= len(generated_models.experts(1)) < 18_500


@pytest.mark.timeout(600)
def test_a_short_rehearsal(tmp_path, simgpu):
    optional("torch")
    make_wheel(tmp_path / "wheels", "sample")
    folders = {name: tmp_path / name.lower() for name in ("WHEELS", "REPORT", "SCRATCH")}
    chosen = "races tests.jax models chunks.race sweep"
    variables = folders | {"DISK": tmp_path, "STAGES": chosen, "SHRINK": 1024}
    variables |= {"PYTHON": sys.executable, "SIMULATOR": ""}
    # To spare the compiler, the build takes the core that is under test.
    core = f"_core{sysconfig.get_config_var('EXT_SUFFIX')}"
    (tmp_path / "wheels/CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(core NONE)\n"
        f'install(FILES "{Path(_core.__file__).resolve()}" DESTINATION gds_store RENAME {core})\n'
    )
    environment = os.environ | {
        "SKBUILD_CMAKE_SOURCE_DIR": str(tmp_path / "wheels"),
        "PYTEST_ADDOPTS": "-k int8",
    }
    command = ["make", "gpu-report", *(f"{name}={value}" for name, value in variables.items())]
    result = subprocess.run(
        command, cwd=REPOSITORY, env=environment, capture_output=True, text=True
    )
    logs = {path.name: path.read_text() for path in Path(folders["REPORT"]).iterdir()}
    assert result.returncode == 0, "\n".join([result.stderr, *logs.values()])

    text = logs["summary.md"]
    assert len(logs) == 7
    assert "The GPU is simulated" in text
    ours = [line for line in text.splitlines() if "not measured" in line]
    assert all("InstantTensor" in line or "fastsafetensors" in line for line in ours), text
    for words in ("`bounce`: the right bytes", "`cufile`: ", "| tests.jax | 2 | 0 | 2 |"):
        assert words in text
    assert "The best are `piece_bytes=" in text
    assert "Not swept" not in text
    assert "The copy is identical." in logs["races.log"]
    assert f"The core is {folders['SCRATCH']}/site/gds_store/{core}" in logs["races.log"]
    assert "is current" in logs["sweep.log"]
    assert (folders["SCRATCH"] / "site/sample.py").exists()
    assert sorted(os.listdir(tmp_path)) == ["report", "scratch", "wheels"]

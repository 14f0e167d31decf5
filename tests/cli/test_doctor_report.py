"""What doctor concludes, from made-up machines and made-up outcomes."""

import io
import struct

import pytest
from rich.console import Console

from gds_store.cli.doctor import show, trial
from gds_store.cli.doctor.advice import advice
from gds_store.cli.doctor.child import Failure, Outcome
from gds_store.cli.doctor.counters import Reads, parse_statistics
from gds_store.cli.doctor.report import diagnose, take_survey
from gds_store.cli.doctor.trial import Trial, judge_dma
from gds_store.errors import Unsupported
from gds_store.machine import platform
from tests import machines

INSTALLED = {"CuPy": ["cupy-cuda13x 14.2.0"], "KvikIO": ["kvikio-cu13 26.10.0"]}
UP_TO_THE_READ = {
    trial.ASK_DRIVER: {"cuda": "13.0", "gpus": ["NVIDIA H100"] * 2},
    trial.USE_GPU: None,
    trial.EXPLAIN: ["cufile", "ext4 supports GDS"],
    trial.LOAD_CUFILE: None,
    trial.ASK_CUFILE: [1, 15],
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.delenv("CUFILE_ENV_PATH_JSON", raising=False)
    monkeypatch.setattr(platform, "ROOT", tmp_path / "root")
    return platform.ROOT


@pytest.fixture
def report_of(root, tmp_path):
    def report_of(build, outcome, packages=INSTALLED):
        build(root)
        return diagnose(take_survey(tmp_path)._replace(packages=packages), Trial(outcome))

    return report_of


def causes(obstacles):
    return [obstacle.cause for obstacle in obstacles]


def counted(*reads):
    return Outcome({**UP_TO_THE_READ, trial.COUNT: reads}, {})


def test_healthy_machine(report_of):
    report = report_of(machines.dgx, counted(0, 8, 0))
    assert (report.route, report.dma.verdict, report.obstacles) == ("cufile", True, [])
    assert report.findings.items() >= {
        ("GPU", "2 x NVIDIA H100"),
        ("driver", "580.95.05, for CUDA 13.0"),
        ("cuFile", "1.15"),
        ("nvidia-fs", "2.26.6"),
        ("storage", "md1 (raid0 nvme1n1, nvme2n1)"),
    }


def test_obstacle_that_the_trial_meets_again_is_listed_once(report_of):
    refusal = Failure("there is no /run/udev, where cuFile looks up drives", "Mount it.")
    report = report_of(machines.plain_docker, Outcome(UP_TO_THE_READ, {trial.OPEN: refusal}))
    assert len(report.obstacles) == 3
    assert report.findings["container"] == "Docker"
    assert report.dma == (None, f"No proof of DMA, because {refusal.cause}.")


def test_refusal_by_cufile_gets_its_log_and_no_referral_to_doctor(root, tmp_path):
    machines.dgx(root)
    refusal = Failure("cuFile does not register the file", "Run gds-store doctor on this path.")
    tried = Trial(Outcome(UP_TO_THE_READ, {trial.OPEN: refusal}), "unsupported block device")
    [(cause, fix)] = diagnose(take_survey(tmp_path)._replace(packages=INSTALLED), tried).obstacles
    assert (cause, "doctor" in fix) == (refusal.cause, False)
    assert fix.endswith("unsupported block device")


def test_missing_packages_get_the_extra_for_the_driver(report_of):
    outcome = Outcome(
        {trial.ASK_DRIVER: {"cuda": "12.8", "gpus": []}}, {trial.USE_GPU: Failure("no CuPy")}
    )
    report = report_of(machines.dgx, outcome, {"CuPy": [], "KvikIO": []})
    assert causes(report.obstacles) == ["CuPy is not installed", "KvikIO is not installed"]
    assert '".[cuda12]"' in report.obstacles[0].fix


@pytest.mark.parametrize("step", [trial.ASK_DRIVER, trial.EXPLAIN, trial.LOAD_CUFILE, trial.READ])
def test_death_in_a_step_is_an_obstacle(report_of, step):
    death = Failure(f"the test process hung for 30 s while {step}")
    report = report_of(machines.dgx, Outcome({}, {step: death}, death))
    assert (causes(report.obstacles), report.advice) == ([death.cause], [])
    assert death.cause in report.dma.sentence


def test_death_at_exit_leaves_the_proof_standing(report_of):
    death = Failure("the test process died while exiting")
    report = report_of(machines.dgx, counted(0, 8, 0)._replace(death=death))
    assert (report.dma.verdict, report.obstacles) == (True, [])
    assert causes(report.advice) == [death.cause]


@pytest.mark.parametrize(
    ("reads", "verdict", "words"),
    [
        (Reads(3, 0, 0), True, "3 through P2PDMA"),
        (Reads(0, 7, 1), False, "1 of 8 reads. Its log says: no BAR"),
        (Reads(0, 0, 0), None, "counted no reads"),
    ],
)
def test_verdict(reads, verdict, words):
    proof = judge_dma(Trial(counted(*reads), "no BAR"))
    assert proof.verdict is verdict
    assert words in proof.sentence


@pytest.mark.parametrize(
    ("version", "count_at"), [((1, 15), 1024), ((1, 18), 1024), ((1, 19), 1136)]
)
def test_statistics_are_read_by_the_layout_of_their_release(version, count_at):
    raw = bytearray(8192)
    struct.pack_into("I", raw, count_at, 2)
    struct.pack_into("4Q", raw, count_at + 8 + 48, 3, 1, 2, 0)
    struct.pack_into("4Q", raw, count_at + 8 + 248 + 48, 9, 0, 5, 4)
    assert parse_statistics(raw, version) == Reads(p2pdma=1, nvidia_fs=7, posix=4)
    with pytest.raises(Unsupported, match="no known form"):
        parse_statistics(bytes(64) + raw, version)


def test_iommu_is_advice_unless_it_passes_through(root):
    tree = machines.dgx(root).write("sys/class/iommu/dmar0/uevent")
    tree.write("sys/kernel/iommu_groups/0/type", "identity\n")
    assert list(advice(root, None)) == []
    tree.write("sys/kernel/iommu_groups/1/type", "DMA-FQ\n")
    assert "iommu=pt" in next(advice(root, None)).fix


@pytest.mark.parametrize(
    ("next_at", "control", "readable_bytes", "advised"),
    [
        (0x140, 0x1D, 4096, True),
        (0x140, 0, 4096, False),
        (0x140, 0x1D, 64, False),
        (0x100, 0x1D, 4096, False),
    ],
    ids=["redirects", "off", "not root", "looping list"],
)
def test_acs(root, next_at, control, readable_bytes, advised):
    config = bytearray(4096)
    struct.pack_into("<I", config, 0x100, next_at << 20 | 0x1_0001)
    struct.pack_into("<IHH", config, 0x140, 0x1_000D, 0x5F, control)
    bridge = "sys/bus/pci/devices/0000:00:01.0"
    tree = machines.dgx(root).write(f"{bridge}/class", "0x060400\n")
    tree.write(f"{bridge}/config", bytes(config[:readable_bytes]))
    assert any("0000:00:01.0" in cause for cause in causes(advice(root, None))) is advised


@pytest.mark.parametrize(
    ("build", "advised"),
    [(machines.lustre, True), (machines.docker_for_gds, True), (machines.dgx, False)],
)
def test_lock_limit_matters_for_rdma_and_in_containers(root, tmp_path, build, advised):
    build(root).write("proc/self/limits", "Max locked memory    65536    65536    bytes\n")
    assert any("64 KiB" in cause for cause in causes(take_survey(tmp_path).advice)) is advised


@pytest.mark.parametrize(("encoding", "accent"), [("utf-8", "é"), ("ascii", r"\xe9")])
def test_any_name_is_shown_as_it_is(report_of, encoding, accent):
    report = report_of(machines.laptop, Outcome({}, {}))._replace(path="[/b]:smile:é\udcff\x1b")
    screen = io.TextIOWrapper(io.BytesIO(), encoding)
    show(report, Console(file=screen, width=200))
    screen.seek(0)
    text = screen.read()
    assert rf"[/b]:smile:{accent}\xff\x1b" in text
    assert all(cause in text and fix in text for cause, fix in report.obstacles)

"""The probe, on made-up machines."""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gds_store.machine import platform, ranks
from gds_store.machine.facts import read_machine
from gds_store.machine.mounts import find_mount, parse_mountinfo
from tests import machines


@pytest.fixture
def root(tmp_path, monkeypatch):
    for variable in ("CUFILE_ENV_PATH_JSON", "CUFILE_USE_PCIP2PDMA", "CUFILE_FORCE_COMPAT_MODE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(platform, "ROOT", tmp_path / "root")
    return platform.ROOT


@pytest.fixture
def fd(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as unlinked:
        yield unlinked.fileno()


def assert_obstacles(fd, *expected):
    """Each obstacle in turn has the expected words, and is worded to fit into a message."""
    found = list(platform.obstacles(read_machine(platform.ROOT), *platform.locate(fd)))
    assert len(found) == len(expected), found
    for (cause, fix), words in zip(found, expected, strict=True):
        assert words in f"{cause}. {fix}"
        assert (cause[0].islower(), cause.endswith(".")) == (True, False)
        assert (fix[0].isupper(), fix.endswith(".")) == (True, True)


TYPICAL = {
    machines.laptop: ["no NVIDIA driver", "nvidia-fs", "data=ordered", "device-mapper"],
    machines.geforce_desktop: ["GeForce RTX 4090", "modprobe nvidia_fs", "sda is not NVMe"],
    machines.wsl: ["WSL", "sdc is not NVMe"],
    machines.dgx: [],
    machines.p2pdma_host: [],
    machines.docker_for_gds: [],
    machines.plain_docker: ["-v /run/udev", "--device", "overlayfs"],
    machines.nfs_over_rdma: [],
    machines.nfs_over_tcp: ["filer:/data with `-o proto=rdma"],
    machines.lustre: [],
}


@pytest.mark.parametrize("build", TYPICAL)
def test_typical_machine(root, fd, build):
    build(root)
    assert_obstacles(fd, *TYPICAL[build])
    everything = platform.obstacles(read_machine(root), *platform.locate(fd))
    assert platform.gds_obstacle(fd) == next(everything, None)


@pytest.mark.parametrize(
    ("filesystem", "options", "expected"),
    [
        ("ext4", "rw", ["without an explicit data=ordered"]),
        ("ext4", "rw,data=writeback", ["with data=writeback"]),
        ("xfs", "rw", []),
        ("wekafs", "rw", ["rdma_dev_addr_list"]),
        ("gpfs", "rw", ["rdma_dev_addr_list"]),
        ("virtiofs", "rw", ["fs.virtiofs.use_pci_p2pdma"]),
        ("beegfs", "rw", []),
        ("nfs4", "rw,proto=rdma6", []),
        ("nfs", "rw,proto=tcp,mountproto=rdma", ["does not use RDMA"]),
        ("tmpfs", "rw", ["on tmpfs"]),
        ("btrfs", "rw", ["on btrfs"]),
        ("fuse.s3fs", "rw", ["on fuse.s3fs"]),
    ],
)
def test_file_system(root, fd, filesystem, options, expected):
    machines.dgx(root).mount(filesystem, "/dev/md1", options)
    assert_obstacles(fd, *expected)
    assert platform.locate(fd)[0].filesystem == filesystem


@pytest.mark.parametrize(
    ("name", "members", "raid_level", "expected"),
    [
        ("md2", ["nvme1n1", "sda"], "raid0", ["sda is not NVMe"]),
        ("md2", ["nvme1n1", "nvme2n1"], "raid5", ["md2 is a raid5 array"]),
        ("dm-3", ["md1"], "", ["dm-3 is a device-mapper volume"]),
    ],
)
def test_stacked_devices(root, fd, name, members, raid_level, expected):
    tree = machines.dgx(root).drive("sda").volume(name, *members, raid_level=raid_level)
    tree.mount("xfs", f"/dev/{name}")
    assert_obstacles(fd, *expected)


def test_drive_is_found_by_name_without_its_number(root, fd):
    machines.dgx(root).drive("sda").mount("xfs", "/dev/sda").remove("sys/dev")
    assert_obstacles(fd, "sda is not NVMe")


def test_what_a_sandbox_hides_is_no_obstacle(root, fd):
    machines.dgx(root).remove("sys").remove("proc/driver")
    assert_obstacles(fd)


def test_one_capable_gpu_is_enough(root, fd):
    machines.dgx(root).gpus("NVIDIA GeForce GT 1030")
    assert_obstacles(fd)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("proc/sys/kernel/osrelease", "5.15.0-91-generic", ["Linux 6.2"]),
        ("proc/sys/kernel/osrelease", "6.11.0", []),
        ("proc/sys/kernel/osrelease", "5.14.0-427.13.1.el9_4.x86_64", []),
        ("sys/module/nvme_core/parameters/multipath", "Y\n", ["nvme_core.multipath=N"]),
        ("etc/cufile.json", '{"properties": {/* "use_pci_p2pdma": true */}}', ["use_pci_p2pdma"]),
        ("etc/cufile.json", '{"properties": [], "fs": 3}', ["use_pci_p2pdma"]),
        ("etc/cufile.json", "[" * 100_000, ["no valid JSON", "use_pci_p2pdma"]),
        ("etc/cufile.json", machines.P2PDMA_JSON[:-1] + ",}", ["no valid JSON", "use_pci_p2pdma"]),
        ("etc/cufile.json", '{"properties": {"use_pci_p2pdma": true}}', ["set block.nvme.use_pci"]),
        ("sys/devices/block/nvme0n1/device/transport", "rdma", ["set block.nvmeof.use_pci"]),
        ("proc/driver/nvidia/params", 'RegistryDwords: ""', ["RMForceStaticBar1=1"]),
        ("proc/driver/nvidia/params", 'RegistryDwords: "RMForceStaticBar1=1;ForceP2P=0"', []),
        ("proc/driver/nvidia/gpus/0000:00:00.0/information", "Model: Tesla T4", ["Ampere"]),
        ("sys/module/nvidia_fs/version", "2.26.6", []),
    ],
    ids=lambda value: str(value)[:30],
)
def test_p2pdma_requirements(root, fd, name, content, expected):
    machines.p2pdma_host(root).write(name, content)
    assert_obstacles(fd, *expected)


def configure(tree, **sections):
    """Each of `sections` lists the kinds of storage that get P2PDMA."""
    on = {"use_pci_p2pdma": True}
    settings = {name: dict.fromkeys(kinds, on) for name, kinds in sections.items()}
    return tree.write("etc/cufile.json", json.dumps({"properties": on, **settings}))


@pytest.mark.parametrize("filesystem", ["lustre", "beegfs"])
def test_no_setting_gives_p2pdma_to_a_parallel_file_system(root, fd, filesystem):
    configure(machines.p2pdma_host(root), fs=[filesystem]).mount(filesystem, "server:/scratch")
    assert_obstacles(fd, f"{filesystem} has no P2PDMA")


def test_p2pdma_on_raid_needs_linux_7_1_or_grace(root, fd):
    tree = machines.p2pdma_host(root).volume("md0", "nvme0n1", raid_level="raid0")
    tree.mount("xfs", "/dev/md0")
    assert_obstacles(fd, "Linux 7.1 or later; set block.raid.use_pci_p2pdma")
    configure(tree, block=["nvme", "raid"]).write("proc/sys/kernel/osrelease", "7.1.0")
    assert_obstacles(fd)
    tree.write("proc/sys/kernel/osrelease", "6.8.0").gpus("NVIDIA GH200 480GB")
    assert_obstacles(fd)


def test_grace_needs_neither_multipath_off_nor_a_static_bar(root, fd):
    tree = machines.p2pdma_host(root).write("sys/module/nvme_core/parameters/multipath", "Y")
    tree.write("proc/driver/nvidia/params", 'RegistryDwords: ""')
    tree.write("sys/devices/soc0/soc_id", "jep106:036b:0241")
    assert_obstacles(fd)


def test_virtiofs_has_p2pdma(root, fd):
    configure(machines.p2pdma_host(root), fs=["virtiofs"]).mount("virtiofs", "share")
    assert_obstacles(fd)


@pytest.mark.parametrize(
    ("filesystem", "section", "key"),
    [("wekafs", "weka", "rdma_write_support"), ("gpfs", "gpfs", "gds_write_support")],
)
def test_weka_and_gpfs_write_by_posix_unless_told(root, fd, filesystem, section, key):
    settings = {"properties": {"rdma_dev_addr_list": ["mlx5_0"]}}
    tree = machines.dgx(root).mount(filesystem, "data")
    tree.write("etc/cufile.json", json.dumps(settings))
    assert platform.gds_obstacle(fd) is None
    assert key in platform.gds_obstacle(fd, write=True).fix
    tree.write("etc/cufile.json", json.dumps(settings | {"fs": {section: {key: True}}}))
    assert platform.gds_obstacle(fd, write=True) is None


@pytest.mark.parametrize(("value", "forced"), [("TRUE", True), ("1", False), ("false", False)])
def test_only_the_word_true_is_true(root, monkeypatch, value, forced):
    monkeypatch.setenv("CUFILE_FORCE_COMPAT_MODE", value)
    assert read_machine(root).config.forces_compat == forced


@pytest.mark.parametrize(
    ("variables", "several"),
    [
        ("LOCAL_RANK=0", True),
        ("LOCAL_RANK=-1", False),
        ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 WORLD_SIZE=4", False),
        ("SLURM_LOCALID=0 SLURM_NTASKS=8", False),
        ("SLURM_LOCALID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=8", True),
        ("SLURM_LOCALID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1", False),
        ("SLURM_LOCALID=0 SLURM_NTASKS=1 LOCAL_RANK=3", True),
        ("MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2", True),
    ],
)
def test_ranks(monkeypatch, variables, several):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    assert ranks.is_one_of_several() == several


def test_environment_overrides_the_system_configuration(root, fd, tmp_path, monkeypatch):
    machines.p2pdma_host(root)
    (tmp_path / "mine.json").write_text("{}")
    monkeypatch.setenv("CUFILE_ENV_PATH_JSON", str(tmp_path / "mine.json"))
    assert_obstacles(fd, "mine.json")
    (tmp_path / "mine.json").write_text('{"block": {"nvme": {"use_pci_p2pdma": true}}}')
    monkeypatch.setenv("CUFILE_USE_PCIP2PDMA", "true")
    assert_obstacles(fd)
    monkeypatch.setenv("CUFILE_FORCE_COMPAT_MODE", "true")
    assert_obstacles(fd, "compatibility mode")


MOUNTINFO = r"""
31 20 0:31 / /data/hidden rw - tmpfs hidden rw
20 1 8:1 / / rw shared:1 master:2 - ext4 root rw
33 32 0:33 / /data rw - btrfs upper rw
32 20 8:2 / /data rw - xfs lower rw
34 33 0:34 / /data/my\040disk\134 rw - tmpfs escaped rw
35 20 8:2 /sub /bound ro - xfs bound rw
36 20 0:36 / /nameless rw - tmpfs  rw
not a mount
"""


@pytest.mark.parametrize(
    ("device", "path", "source"),
    [
        ("0:99", "/database", "root"),
        ("0:99", "/data", "upper"),
        ("0:99", "/data/hidden/x", "upper"),
        ("0:99", "/data/my disk\\/#12 (deleted)", "escaped"),
        ("0:99", "/nameless/x", ""),
        ("8:2", "/bound/x", "bound"),
        ("0:31", "/data/hidden/opened-before-it-was-covered", "hidden"),
    ],
)
def test_mount_of_a_file(device, path, source):
    assert find_mount(parse_mountinfo(MOUNTINFO), device, path).source == source


def test_real_mount(monkeypatch):
    monkeypatch.setattr(platform, "ROOT", Path("/"))
    fd = os.open("/proc/self/status", os.O_RDONLY)
    try:
        assert platform.locate(fd)[0].filesystem == "proc"
    finally:
        os.close(fd)


def test_files_are_read_once_for_each_root(root, fd, tmp_path, monkeypatch):
    machines.dgx(root)
    assert platform.gds_obstacle(fd) is None
    shutil.rmtree(root)
    assert platform.gds_obstacle(fd) is None
    monkeypatch.setattr(platform, "ROOT", tmp_path / "nothing")
    assert platform.gds_obstacle(fd).cause == "no NVIDIA driver is loaded"


def test_an_obstacle_that_came_of_unreadable_files_does_not_last(root, fd):
    machines.dgx(root)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        obstacle = platform.gds_obstacle(fd)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert obstacle
    assert platform.gds_obstacle(fd) is None


def test_an_obstacle_is_looked_at_again_ever_more_rarely(root, fd, monkeypatch):
    looks, read = [], platform.read_machine
    monkeypatch.setattr(platform, "read_machine", lambda root: looks.append(root) or read(root))
    assert all(platform.gds_obstacle(fd) for _ in range(1000))
    assert len(looks) == 11


@settings(max_examples=40, deadline=None)
@given(st.data())
def test_garbled_files_never_raise(data):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(platform, "ROOT", Path(folder))
        machines.dgx(platform.ROOT).write("etc/cufile.json", machines.P2PDMA_JSON)
        files = sorted(path for path in platform.ROOT.rglob("*") if path.is_file())
        for path in (files[i] for i in data.draw(st.sets(st.sampled_from(range(len(files)))))):
            if (junk := data.draw(st.none() | st.binary())) is None:
                path.unlink()
                path.mkdir()
            else:
                path.write_bytes(path.read_bytes()[: data.draw(st.integers(0, 80))] + junk)
        with tempfile.TemporaryFile() as file:
            assert isinstance(platform.gds_obstacle(file.fileno()), platform.Obstacle | None)


def test_probe_loads_no_gpu_library():
    program = """
import sys
from gds_store.machine import platform
platform.gds_obstacle(1)
print(*{"cupy", "kvikio", "cuda"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b""


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ("", 1),
        ("LOCAL_WORLD_SIZE=8 WORLD_SIZE=64", 8),
        ("LOCAL_WORLD_SIZE=1 SLURM_STEP_TASKS_PER_NODE=4", 1),
        ("SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_STEP_NUM_TASKS=11", 4),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=16", 16),
        ("LOCAL_WORLD_SIZE=0", 1),
    ],
)
def test_the_ranks_of_this_machine(monkeypatch, variables, count):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    assert ranks.local_count(8) == count

"""What other libraries do with the adapters."""

import asyncio
import json

import fsspec
import numpy as np
import opendal
import pytest
from gds_store.adapters import opendal as ours

import gds_store as gs
from tests import servers
from tests.support import optional


@pytest.fixture
def s3fs_options(s3):
    optional("s3fs")
    with servers.Server(servers.forward(s3.server.endpoint)) as relay:
        login = {"key": s3.options["access_key_id"], "secret": s3.options["secret_access_key"]}
        yield login | {"endpoint_url": relay.url}, relay


@pytest.mark.parametrize("name", ["h5py", "pyarrow", "torch_load", "checkpoint"])
def test_at_most_twice_the_requests_of_s3fs(s3, s3fs_options, tmp_path, name):
    for module in ("h5py", "pyarrow", "torch"):
        optional(module)
    from bench import file_clients

    options, relay = s3fs_options
    job = getattr(file_clients, name)(tmp_path, 2 << 20)
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        s3.put(str(path.relative_to(tmp_path)), path.read_bytes())
    counts = []
    for prefix in ("", "gds::"):
        relay.requests.clear()
        assert job.check(job.read(f"{prefix}{s3.url}", options))
        counts.append(len(relay.requests))
    assert counts[1] <= 2 * counts[0]


def test_duckdb_globs_a_bucket(s3, s3fs_options):
    for name in "ab":
        s3.put(f"{name}.csv", b"x\n2\n")
    with optional("duckdb").connect() as database:
        database.register_filesystem(
            fsspec.filesystem("gds", target_protocol="s3", target_options=s3fs_options[0])
        )
        query = "SELECT sum(x) FROM read_csv(?)"
        assert database.execute(query, [f"gds://{s3.url[5:]}/*.csv"]).fetchall() == [(4,)]


def test_a_files_info_is_the_filesystems(s3, s3fs_options):
    s3.put("k", b"abc")
    with fsspec.open(f"gds::{s3.url}/k", **s3fs_options[0]) as file:
        assert (file.info()["size"], file.details["ETag"]) == (3, file.fs.info(file.path)["ETag"])


def test_to_json_can_leave_out_the_secrets(s3fs_options):
    options = s3fs_options[0]
    for given in ({"fs": fsspec.filesystem("s3", **options)}, {"target_protocol": "s3", **options}):
        filesystem = fsspec.filesystem("gds", **given)
        text = filesystem.to_json(include_password=False)
        assert options["secret"] not in text
        assert options["endpoint_url"] in json.dumps(json.loads(text))


def test_zarr_is_said_to_go_through_the_host(tmp_path):
    zarr = optional("zarr")
    (tmp_path / "k").write_bytes(b"x")
    with zarr.config.enable_gpu(), pytest.warns(UserWarning, match="GdsStore"):
        fsspec.filesystem("gds", gds="require").cat_file(tmp_path / "k")


def test_a_subclass_of_the_dataset_is_not_passed_by(tmp_path):
    torch = optional("torch")
    from gds_store.adapters.torch import ArrayDataset

    class Negated(ArrayDataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    gs.save(tmp_path / "a.npy", np.arange(3))
    dataset = Negated(gs.open_array(tmp_path / "a.npy", device="cpu"))
    assert next(iter(torch.utils.data.DataLoader(dataset, 3))).tolist() == [0, -1, -2]


@pytest.mark.parametrize("scheme", ["fs", "memory"])
@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("mode", ["rb", "wb"])
def test_opendals_files_refuse_in_the_same_words(tmp_path, scheme, mode, closed):
    calls = [("read",), ("tell",), ("write", b"x"), ("readinto", b"x"), ("readinto", bytearray(1))]

    def outcomes(package):
        operator = package.Operator(scheme, root=str(tmp_path))
        operator.write("f", b"abc")
        file = operator.open("f", mode)
        if closed:
            file.close()
        for verb, *arguments in calls:
            try:
                yield getattr(file, verb)(*arguments)
            except OSError as error:
                yield [w for w in ("closed file", "only file", "not writable") if w in str(error)]
        file.close()

    assert list(outcomes(ours)) == list(outcomes(opendal))


def test_a_cancelled_anext_loses_no_entry(tmp_path):
    async def listed():
        lister = await ours.AsyncOperator("fs", root=str(tmp_path)).list("/")
        future = anext(lister)
        await asyncio.sleep(0)
        assert future.cancel()
        return sorted([entry.path async for entry in lister])

    for name in "ab":
        (tmp_path / name).touch()
    assert asyncio.run(listed()) == ["/", "a", "b"]


def test_from_config_makes_text_of_its_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for package in (opendal, ours):
        package.Operator.from_config({"scheme": "fs", "root": 5}).write(package.__name__, b"")
        with pytest.raises(opendal.exceptions.Unsupported):
            package.Operator.from_config({"scheme": "fs", "root": 1.5})
    assert len(list((tmp_path / "5").iterdir())) == 2

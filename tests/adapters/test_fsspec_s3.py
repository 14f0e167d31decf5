"""The filesystem in front of s3fs, held to what s3fs does alone."""

import multiprocessing
import threading
from functools import partial

import fsspec
import pytest
from fsspec.callbacks import Callback

from tests import s3 as s3_tools
from tests import servers
from tests.support import MIB, optional


def wrap(**options):
    plain = optional("s3fs").S3FileSystem(skip_instance_cache=True, **options)
    return fsspec.filesystem("gds", fs=plain, device="cpu", skip_instance_cache=True), plain


def on(s3, **options):
    keys = {"key": s3_tools.KEY, "secret": s3_tools.SECRET}
    return *wrap(endpoint_url=s3.server.endpoint, **keys, **options), s3.url.removeprefix("s3://")


@pytest.mark.parametrize("changed", [None, "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AWS_ACCESS_KEY_ID"])
def test_bytes_go_where_s3fs_goes_and_as_its_user(monkeypatch, changed):
    def accept(request):
        return servers.Response(200, {"ETag": '"1"'})

    with servers.Server(accept) as first, servers.Server(accept) as second:
        monkeypatch.setenv("AWS_ENDPOINT_URL", first.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "first-user")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
        fs, plain = wrap()
        plain.connect()
        if changed:
            monkeypatch.setenv(changed, second.url if "ENDPOINT" in changed else "second-user")
        fs.pipe_file("bucket/f", b"x")
        assert first.url in fs.target.locate("bucket/f")[0].service.identity("bucket/f")
    assert not second.requests
    (request,) = first.requests
    headers = {name.lower(): value for name, value in request.headers.items()}
    assert "Credential=first-user/" in headers["authorization"]
    is_by_s3fs = "aiobotocore" in headers.get("user-agent", "")
    assert is_by_s3fs == (changed in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID"))


@pytest.mark.parametrize("options", [{}, {"use_ssl": False}], ids=["by us", "by s3fs"])
@pytest.mark.parametrize("size", [1, 17 * MIB])
def test_put_sets_the_content_type(s3, tmp_path, options, size):
    fs, plain, root = on(s3, **options)
    (tmp_path / "a.html").write_bytes(bytes(size))
    fs.put(f"{tmp_path}/a.html", f"{root}/page")
    fs.pipe(f"{root}/other", b"x")
    assert plain.info(f"{root}/page")["ContentType"] == "text/html"
    assert plain.info(f"{root}/other")["ContentType"] != "text/html"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("connected", [False, True])
def test_a_forked_child_writes_though_s3fs_cannot(s3, monkeypatch, connected):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_tools.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_tools.SECRET)
    fs, plain = wrap(endpoint_url=s3.server.endpoint)
    if connected:
        plain.connect()
    child = multiprocessing.get_context("fork").Process(target=fs.pipe, args=(f"{s3.url}/f", b"x"))
    child.start()
    child.join()
    assert s3.contents() == {"f": b"x"}


def test_a_missing_bucket_is_a_missing_file():
    body = b"<Error><Code>NoSuchBucket</Code></Error>"
    with servers.Server(lambda request: servers.Response(404, {}, body)) as server:
        fs, _ = wrap(endpoint_url=server.url, key="id", secret="secret")
        for call in (
            fs.cat_file,
            fs.open,
            *(partial(fs.pipe, value=bytes(n)) for n in (1, 40 * MIB)),
        ):
            with pytest.raises(FileNotFoundError, match="no such bucket"):
                call("bucket/f")


def test_several_files_move_side_by_side(s3, tmp_path, monkeypatch):
    fs, _, root = on(s3)
    files, together = {"a": b"1", "b": b"22", "d/c": b""}, threading.Barrier(3, timeout=20)

    def meeting(verb):
        def call(*arguments, **options):
            if arguments[0].endswith(tuple(f"/{name}" for name in files)):
                together.wait()
            verb(*arguments, **options)

        return call

    for name in ("pipe_file", "get_file", "put_file"):
        monkeypatch.setattr(fs, name, meeting(getattr(fs, name)))
    fs.pipe({f"{root}/in/{name}": data for name, data in files.items()})
    fs.get(f"{root}/in", f"{tmp_path}/here", recursive=True, callback=(progress := Callback()))
    fs.put(f"{tmp_path}/here", f"{root}/out", recursive=True, batch_size=5)
    assert progress.value == progress.size == 5
    assert s3.contents() == {f"{top}/{n}": x for top in ("in", "out") for n, x in files.items()}

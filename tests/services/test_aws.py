"""Requests go where AWS's own tools would send them, and under the same identity."""

import json
import time

import pytest

import gds_store as gs
from gds_store.services.opendal import aws
from tests import servers
from tests.servers import Response

ROLE = b"""<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>ROLE</AccessKeyId>
<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>
<Expiration>2099-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"""


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It stands for S3 and STS, and for every endpoint that a profile does not name."""

    def answer(request):
        return Response(200, {"ETag": '"1"'}, ROLE if request.method == "POST" else b"data")

    with servers.Server(answer) as server, servers.Server(lambda _: Response(403)) as elsewhere:
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_PROFILE", "work")
        monkeypatch.setenv("AWS_ENDPOINT", elsewhere.url)
        yield server
    assert not elsewhere.requests


def configure(folder, text):
    (folder / "config").write_text(text.replace("; ", "\n"))


def signer(server):
    """The key and the region of the last request."""
    scope = server.requests[-1].headers["authorization"].partition("Credential=")[2]
    return tuple(scope.split("/")[:3:2])


KEYS = "aws_access_key_id = PLAIN; aws_secret_access_key = secret"


def test_a_profiles_endpoint_and_region(server, tmp_path):
    configure(tmp_path, f"[profile work]; {KEYS}; region = eu-north-1; endpoint_url = {server.url}")
    assert gs.Store("s3://b").read("k").tobytes() == b"data"
    assert signer(server) == ("PLAIN", "eu-north-1")


@pytest.mark.parametrize("has_botocore", [True, False])
def test_the_variable_for_s3_outranks_the_general_one(server, tmp_path, monkeypatch, has_botocore):
    monkeypatch.setattr(aws, "_has_botocore", lambda: has_botocore)
    configure(tmp_path, f"[profile work]; {KEYS}")
    with servers.Server(lambda _: Response(403)) as general:
        monkeypatch.setenv("AWS_ENDPOINT_URL", general.url)
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.url)
        assert gs.Store("s3://b").read("k").tobytes() == b"data"


def test_a_role_is_assumed_from_its_source_profile(server, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    role = "role_arn = arn:aws:iam::123456789012:role/r; source_profile = base"
    configure(tmp_path, f"[profile base]; {KEYS}; [profile work]; region = us-east-1; {role}")
    gs.Store("s3://b").read("k")
    assert "Credential=PLAIN/" in server.requests[0].headers["authorization"]
    assert signer(server)[0] == "ROLE"


def test_keys_that_expire_are_renewed(server, tmp_path):
    soon = time.strftime("%FT%TZ", time.gmtime(time.time() + 120))
    keys = {"Version": 1, "SecretAccessKey": "s", "SessionToken": "t", "Expiration": soon}
    program = f"credential_process = cat {tmp_path}/keys"
    configure(tmp_path, f"[profile work]; {program}; endpoint_url = {server.url}")
    store = None
    for name in ("FIRST", "SECOND"):
        (tmp_path / "keys").write_text(json.dumps(keys | {"AccessKeyId": name}))
        store = store or gs.Store("s3://b")
        store.stat("k")
        assert signer(server)[0] == name


def test_no_request_is_made_under_another_identity(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    configure(tmp_path, f"[default]; {KEYS}")
    with pytest.raises(gs.StoreError, match="work"):
        gs.Store("s3://b").read("k")
    sso = "sso_start_url = http://127.0.0.1:1; sso_region = us-east-1; sso_role_name = r"
    configure(tmp_path, f"[default]; {KEYS}; [profile work]; {sso}; sso_account_id = 1")
    with pytest.raises(gs.PermissionDenied, match="SSO"):
        gs.Store("s3://b").read("k")
    monkeypatch.setattr(aws, "_has_botocore", lambda: False)
    with pytest.raises(gs.Unsupported, match=r"sets sso_.* needs botocore"):
        gs.Store("s3://b")
    assert not server.requests


LISTING = b"""<ListBucketResult><IsTruncated>false</IsTruncated><Contents><Key>k</Key><Size>4</Size>
<LastModified>2020-01-01T00:00:00Z</LastModified></Contents></ListBucketResult>"""


@pytest.mark.parametrize(
    ("url", "options", "host"),
    [
        ("s3://", {"bucket": "b"}, "127.0.0.1"),
        ("s3://b", {}, "b.127.0.0.1"),
        ("s3://b", {"region": "my_region"}, "127.0.0.1"),
        ("s3://", {"bucket": "tenant+b"}, "127.0.0.1"),
    ],
)
def test_settings_that_botocore_would_refuse_list_too(monkeypatch, url, options, host):
    monkeypatch.setenv("AWS_PROFILE", "missing")
    with servers.Server(lambda _: Response(200, {}, LISTING)) as server:
        endpoint = server.url.replace("127.0.0.1", host)
        options = {"access_key_id": "k", "secret_access_key": "s", "endpoint": endpoint} | options
        assert [entry.path for entry in gs.Store(url, options=options).list()] == ["k"]


def test_a_host_that_botocore_would_refuse_is_kept(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://my_minio:9000")
    assert aws.settings({})["endpoint"] == "http://my_minio:9000"

"""Requests go where AWS's own tools would send them, and under the same identity."""

import json
import pickle
import time

import botocore.session
import pytest

import gds_store as gs
from gds_store.services import urls
from gds_store.services.s3.service import S3Service
from tests import servers, tls
from tests.servers import Response
from tests.services.s3.mock import LOGIN, MockS3, error, kind, query, scope
from tests.support import MIB, python

KEYS = "aws_access_key_id = PLAIN; aws_secret_access_key = secret"
ROLE = b"""<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>ROLE</AccessKeyId>
<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>
<Expiration>2099-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"""
ARN = "arn:aws:iam::123456789012:role/r"


@pytest.fixture(autouse=True)
def _default_endpoint(mock, monkeypatch):
    mock.objects["k"] = b"data"
    monkeypatch.setenv("AWS_ENDPOINT_URL", mock.url)
    monkeypatch.setenv("https_proxy", mock.url)  # If a setting is missed, nothing reaches AWS.


def read(**options):
    return gs.Store("s3://bucket", options=options).read_bytes("k")


def in_minutes(minutes):
    return time.strftime("%FT%TZ", time.gmtime(time.time() + 60 * minutes))


def test_a_profiles_endpoint_and_region(mock, configure, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    configure(f"[profile work]; {KEYS}; region = eu-north-1; endpoint_url = {mock.url}")
    assert read(profile="work") == b"data"
    assert scope(mock.requests[-1]) == ("PLAIN", "eu-north-1", "s3")


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT", "AWS_S3_ENDPOINT"])
def test_opendals_variables_name_the_endpoint_too(mock, monkeypatch, variable):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv(variable, mock.url)
    assert urls.open_service("s3://bucket", LOGIN).resource("k").target().url.startswith(mock.url)


@pytest.mark.parametrize("by", ["profile", "options"])
def test_a_role_is_assumed(mock, configure, by):
    mock.fault = lambda r, answer: Response(200, {}, ROLE) if r.method == "POST" else answer(r)
    configure(f"[default]; {KEYS}; [profile work]; role_arn = {ARN}; source_profile = default")
    assert read(**({"profile": "work"} if by == "profile" else {"role_arn": ARN})) == b"data"
    assert [scope(request)[0] for request in mock.requests] == ["PLAIN", "ROLE"]
    assert mock.requests[1].headers["x-amz-security-token"] == "t"


def test_a_role_in_its_last_hour_is_asked_once(mock, monkeypatch):
    keys = {
        "AccessKeyId": "POD",
        "SecretAccessKey": "s",
        "Token": "t",
        "Expiration": in_minutes(30),
    }
    with servers.Server(lambda _: Response(200, {}, json.dumps(keys).encode())) as role:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", role.url)
        assert [read() for _ in range(5)] == [b"data"] * 5
    assert (len(role.requests), scope(mock.requests[-1])[0]) == (1, "POD")


@pytest.mark.parametrize("verb", ["read", "write"])
def test_keys_that_expire_during_a_transfer_are_renewed(mock, configure, tmp_path, verb):
    def issue(name):
        keys = {"AccessKeyId": name, "SecretAccessKey": "s", "SessionToken": name}
        (tmp_path / "keys").write_text(
            json.dumps(keys | {"Version": 1, "Expiration": in_minutes(5)})
        )

    def expire_the_first(request, answer):
        if request is mock.requests[0] or scope(request)[0] == "SECOND":
            return answer(request)
        return error(400, "ExpiredToken")

    issue("FIRST")
    configure(f"[default]; credential_process = cat {tmp_path}/keys")
    store, data = gs.Store("s3://bucket", device="cpu"), bytes(20 * MIB)
    mock.objects["big"] = data
    store.read("k")
    issue("SECOND")
    mock.requests.clear()
    mock.fault = expire_the_first
    if verb == "read":
        assert store.read_bytes("big") == data
    else:
        store.write("new", data)
        assert mock.objects["new"] == data
    assert {scope(request)[0] for request in mock.requests} == {"FIRST", "SECOND"}


def test_keys_that_stay_expired_are_named(mock):
    mock.fault = lambda request, answer: error(400, "ExpiredToken")
    for verb in (mock.store().read, mock.store().stat, mock.store().list):
        with pytest.raises(gs.PermissionDenied, match="ExpiredToken"):
            verb("k")


def test_no_request_is_made_under_another_identity(mock, configure, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(gs.PermissionDenied, match=r"no credentials.*skip_signature"):
        read()
    monkeypatch.setenv("AWS_PROFILE", "work")
    configure(f"[default]; {KEYS}")
    with pytest.raises(gs.StoreError, match="work"):
        read()
    sso = "sso_start_url = http://127.0.0.1:1; sso_region = us-east-1; sso_role_name = r"
    configure(f"[default]; {KEYS}; [profile work]; {sso}; sso_account_id = 1")
    with pytest.raises(gs.PermissionDenied, match="SSO"):
        read()
    assert not mock.requests


@pytest.mark.parametrize("trouble", ["a missing token file", "stale keys", "a line break"])
def test_broken_credentials_are_no_missing_object(mock, configure, tmp_path, monkeypatch, trouble):
    keys = {"Version": 1, "AccessKeyId": "K", "SecretAccessKey": "s", "SessionToken": "hush\nhush"}
    keys["Expiration"] = in_minutes(-5 if trouble == "stale keys" else 60)
    (tmp_path / "keys").write_text(json.dumps(keys))
    if trouble == "a missing token file":
        configure(f"[default]; role_arn = {ARN}; web_identity_token_file = {tmp_path}/gone")
    else:
        configure(f"[default]; credential_process = cat {tmp_path}/keys")
    store = gs.Store("s3://bucket")
    for verb in (store.exists, store.read):
        with pytest.raises(gs.PermissionDenied, match="credentials") as caught:
            verb("k")
        assert "hush" not in str(caught.value)
    assert not mock.requests


def test_a_store_keeps_the_keys_that_it_began_with_and_its_pickle_has_none(mock, monkeypatch):
    stores = []
    for name in ("ONE", "TWO"):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", name)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
        stores.append(gs.Store("s3://bucket"))
    pickled = pickle.dumps(stores[0])
    for store in (*stores, pickle.loads(pickled)):
        store.read("k")
    assert [scope(request)[0] for request in mock.requests] == ["ONE", "TWO", "TWO"]
    assert b"dummy-secret" not in pickled


def test_a_store_never_takes_keys_that_were_set_for_a_later_one(mock, monkeypatch):
    early = gs.Store("s3://bucket")
    with monkeypatch.context() as later:
        later.setenv("AWS_ACCESS_KEY_ID", "LATER")
        later.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
        with pytest.raises(gs.PermissionDenied, match="no credentials"):
            early.read("k")
    with pytest.raises(gs.PermissionDenied, match="no credentials"):
        read()


def test_a_forked_child_keeps_each_stores_identity(mock, configure):
    configure(f"[profile a]; {KEYS}; [profile b]; {KEYS.replace('PLAIN', 'OTHER')}")
    code = """
        import os, gds_store
        stores = []
        for profile, key in (("a", ""), ("b", ""), ("b", "ONE"), ("b", "TWO")):
            os.environ.update(AWS_PROFILE=profile, AWS_ACCESS_KEY_ID=key, AWS_SECRET_ACCESS_KEY="s")
            stores.append(gds_store.Store("s3://bucket"))
        if os.fork():
            os.wait()
        else:
            print(*(store.stat("k").size for store in stores))
    """
    assert python(code) == "4 4 4 4"
    assert [scope(request)[0] for request in mock.requests] == ["PLAIN", "OTHER", "ONE", "TWO"]


def test_opendal_gets_the_profiles_keys_and_their_successors(mock, configure, tmp_path):
    def issue(name):
        keys = {"AccessKeyId": name, "SecretAccessKey": "dummy-secret", "Expiration": in_minutes(5)}
        (tmp_path / "keys").write_text(json.dumps(keys | {"Version": 1}))

    configure(f"[default]; {KEYS}; [profile work]; credential_process = cat {tmp_path}/keys")
    issue("FIRST")
    options = {"profile": "work", "disable_list_objects_v2": False, "disable_ec2_metadata": True}
    store = gs.Store(service := urls.open_service("s3://bucket", options))
    store.stat("k")
    issue("SECOND")
    service._session().forget_keys()  # as after half a minute
    store.stat("k")
    pickle.loads(pickled := pickle.dumps(store)).stat("k")
    assert [scope(request)[0] for request in mock.requests] == ["FIRST", "SECOND", "SECOND"]
    assert b"dummy-secret" not in pickled


@pytest.mark.parametrize(
    ("options", "variable", "url"),
    [
        ({"endpoint": "https://s3.amazonaws.com"}, "", "https://s3.eu-west-1.amazonaws.com/b/k"),
        ({"endpoint": "b.one.localhost"}, "", "https://one.localhost/b/k"),
        ({"endpoint": "http://me:hush@one.localhost/s3"}, "", "http://one.localhost/s3/b/k"),
        ({}, "http://b.one.localhost", "http://b.one.localhost/b/k"),
    ],
)
def test_the_option_is_read_as_by_opendal_and_a_variable_as_by_boto3(
    monkeypatch, options, variable, url
):
    if variable:
        monkeypatch.setenv("AWS_ENDPOINT_URL", variable)
    service = urls.open_service("s3://b", LOGIN | {"region": "eu-west-1"} | options)
    assert service.resource("k").target().url == url


def test_stores_of_two_regions_share_the_order_of_their_writes(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    one = gs.Store("s3://b/d", options=LOGIN | {"region": "eu-west-1"})
    other = gs.Store("s3://b", options=LOGIN)
    assert one.engine.order.places("k") & other.engine.order.places("d/k")


@pytest.mark.parametrize("verb", ["read", "stat", "write"])
@pytest.mark.parametrize("told", ["in a header", "in the body"])
def test_a_bucket_in_another_region_is_found_once(mock, verb, told):
    def in_ireland(request, answer):
        if scope(request)[1] == "eu-west-1":
            return answer(request)
        if told == "in a header":
            return error(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-1"})
        return error(400, "AuthorizationHeaderMalformed", Region="eu-west-1")

    mock.fault = in_ireland
    arguments = ("k", b"data") if verb == "write" else ("k",)
    for _ in range(2):
        mock.requests.clear()
        getattr(mock.store(), verb)(*arguments)
    assert len(mock.requests) == 1


def test_a_redirect_that_leads_nowhere_is_an_error(mock):
    mock.fault = lambda request, answer: error(301, "PermanentRedirect")
    with pytest.raises(gs.StoreError, match="names no region"):
        mock.store().read("k")


def test_aws_ca_bundle_serves_every_verb(tmp_path, monkeypatch):
    files = tls.make(tmp_path)
    with MockS3(files) as server:
        for verb in (server.store().read, server.store().stat):
            with pytest.raises(gs.StoreError, match="not trusted"):
                verb("k")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(files.authority))
        (store := server.store()).write("k", b"data")
        assert ([entry.path for entry in store.list()], store.read_bytes("k")) == (["k"], b"data")


def test_a_directory_bucket_has_sessions_and_lists_whole_folders(mock):
    def express(request, answer):
        is_folder = (query(request).get("prefix") or "/").endswith("/")
        return answer(request) if is_folder else error(400, "InvalidRequest")

    mock.fault = express
    where = mock.store("s3://name--use1-az4--x-s3"), "run/model.safetensors"
    gs.save(where, {"a": bytes(8), "b": bytes(8)}, shard_bytes=8)
    assert list(gs.load(where)) == ["a", "b"]
    for request in (request for request in mock.requests if kind(request) != "session"):
        assert scope(request) == ("SESSION", "us-east-1", "s3express")
        assert request.headers["x-amz-s3session-token"] == "session-token"


def test_checksums_can_be_turned_off_as_for_aws_tools(mock, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    for nbytes in (1, 20 * MIB):
        mock.store().write("new", bytes(nbytes))
    assert not [name for r in mock.requests for name in r.headers if "checksum" in name]


@pytest.mark.parametrize(
    "options",
    [
        {"disable_list_objects_v2": False},
        {"checksum_algorithm": "md5"},
        {"region": "my_region"},
        {"bucket": "tenant+b"},
    ],
)
def test_what_botocore_has_no_word_for_selects_opendal(mock, options):
    service = urls.open_service(
        "s3://", {"bucket": "b", "disable_ec2_metadata": True} | LOGIN | options
    )
    assert not isinstance(service, S3Service)
    assert gs.Store(service).read_bytes("k") == b"data"


def test_a_host_that_botocore_refuses_is_never_swapped_for_aws(configure, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://my_minio.localhost:9")
    assert "my_minio" in urls.open_service("s3://b", LOGIN).identity("k")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    configure("[default]; endpoint_url = http://my_minio.localhost:9")
    with pytest.raises(ValueError, match="my_minio"):
        gs.Store("s3://b", options=LOGIN)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"access_key_id": "k"}, "go together"),
        ({"skip_signature": "yes"}, "true or false"),
        ({"default_acl": "private\r\nx-amz-grant-read: all"}, "no HTTP header"),
        ({"server_side_encryption_customer_key": "a2V5"}, "go together"),
        ({"root": "a/../b"}, "cannot hold"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        gs.Store("s3://bucket", options=options)


# As release 0.2 made them, whose caches must still hit.
@pytest.mark.parametrize(
    ("url", "options", "identity"),
    [
        (
            "s3://b/a%20b/",
            {},
            "s3 [('region', 'us-east-1'), ('AWS_CONFIG_FILE', '/dev/null')] b/a b/d/k",
        ),
        (
            "s3a://b",
            {"region": "eu-west-1", "root": "/r/"},
            "s3 [('region', 'eu-west-1'), ('AWS_CONFIG_FILE', '/dev/null')] b/r/d/k",
        ),
        (
            "s3://b",
            {"region": "cn-north-1"},
            "s3 [('endpoint', 'https://s3.cn-north-1.amazonaws.com.cn')] b/d/k",
        ),
        (
            "s3://",
            {"bucket": "b", "endpoint": "http://127.0.0.1:9/"},
            "s3 [('bucket', 'b'), ('endpoint', 'http://127.0.0.1:9')] /d/k",
        ),
        (
            "s3://b/r",
            {"disable_config_load": True},
            "s3 [('region', 'us-east-1'), ('disable_config_load', 'true'), "
            "('AWS_CONFIG_FILE', '/dev/null')] b/r/d/k",
        ),
    ],
)
def test_an_objects_identity_never_changes(monkeypatch, url, options, identity):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert urls.open_service(url, LOGIN | options).identity("d/k") == identity


def test_stores_share_botocores_clients(mock, monkeypatch):
    mock.store().stat("k")
    monkeypatch.setattr(botocore.session.Session, "create_client", None)
    assert mock.store("s3://bucket/other").exists("gone") is False


def test_botocore_is_loaded_only_for_s3():
    code = """
        import sys, gds_store
        gds_store.Store("http://127.0.0.1:1"), gds_store.Store("memory://")
        print("botocore" in sys.modules)
    """
    assert python(code) == "False"

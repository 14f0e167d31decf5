"""Random settings, keys and refusals. Our requests are boto3's, and so are our errors."""

import random
from types import SimpleNamespace
from urllib.parse import urlsplit

import boto3
import botocore
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError

import gds_store as gs
from gds_store.services import urls
from tests import servers
from tests.servers import Response
from tests.services.s3.mock import LOGIN, MockS3, error, scope

BUCKETS = ["plain", "with.dots", "Upper", "under_score", "ab", "a-" * 31 + "z", "10.0.0.1"]
REGIONS = ["us-east-1", "eu-west-1", "cn-north-1", "us-gov-west-1", "ap-east-9", "auto"]
LETTERS = "ab /+%?#&=:;,@$!*'()[]~._-\\\"<>^`{|}\n\té日😀"
SECRETS = {"KEY": "dummy-secret", "VARIABLE": "variable/secret", "PROFILE": "profile+secret"}
# What differs with the time, the body or the client.
INCIDENTAL = ("x-amz-date", "x-amz-content-sha256", "x-amz-checksum-", "x-amz-sdk-")


def draw_key(rng):
    names = "".join(rng.choices(LETTERS, k=rng.randint(1, 12))).split("/")
    return "/".join(name if name.strip(".") else "x" for name in names)


def draw_settings(rng, patch, folder, endpoint):
    """Sets variables and a profile. Returns our options, and a client of boto3's with the same."""
    profile, options, given, config = [], {}, {}, {}
    variables = {"AWS_CONFIG_FILE": str(folder / "config")}

    def somewhere(option, variable, line, values):
        """Any of the three places may name a value, and the first of them that does wins."""
        for place in rng.sample(["option", "variable", "profile"], rng.randint(1, 3)):
            value = values(place)
            if place == "option":
                options[option] = value
            elif place == "variable":
                variables[rng.choice(variable)] = value
            else:
                profile.append(f"{line} = {value}")

    somewhere("region", ["AWS_DEFAULT_REGION"], "region", lambda _: rng.choice(REGIONS))
    if endpoint:
        names = ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"]
        paths = ["", "/", "/base"]
        somewhere("endpoint", names, "endpoint_url", lambda p: endpoint(p) + rng.choice(paths))
    else:
        switches = ["use_fips_endpoint", "use_dualstack_endpoint"]
        profile += [f"{name} = true" for name in switches if rng.random() < 0.2]
    profile += ["aws_access_key_id = PROFILE", f"aws_secret_access_key = {SECRETS['PROFILE']}"]
    login = rng.choice(["options", "variables", "profile", "none"])
    if login == "options":
        options |= LOGIN | rng.choice([{}, {"session_token": "to/ken+="}])
        given = {f"aws_{name}": options.get(name) for name in (*LOGIN, "session_token")}
    elif login == "variables":
        variables |= {"AWS_ACCESS_KEY_ID": "VARIABLE", "AWS_SECRET_ACCESS_KEY": SECRETS["VARIABLE"]}
    elif login == "none":
        options["skip_signature"], config["signature_version"] = True, botocore.UNSIGNED
    if rng.random() < 0.5:
        profile += ["s3 =", f"  addressing_style = {rng.choice(['auto', 'path', 'virtual'])}"]
    if rng.random() < 0.3:
        options["enable_virtual_host_style"] = virtual = rng.random() < 0.5
        config["s3"] = {"addressing_style": "virtual" if virtual else "path"}
    if name := rng.choice([None, "work"]):
        options["profile"] = name
    (folder / "config").write_text("\n".join(["[profile work]" if name else "[default]", *profile]))
    for variable, value in variables.items():
        patch.setenv(variable, value)
    session = boto3.Session(profile_name=name, region_name=options.get("region"))
    config = Config(request_checksum_calculation="when_required", **config)
    return options, session.client(
        "s3", endpoint_url=options.get("endpoint"), config=config, **given
    )


def draw_parameters(rng):
    """Our options, boto3's parameters for any request, and those for a PUT alone."""
    options, always, put = {}, {}, {}
    if rng.random() < 0.3:
        options["enable_request_payer"], always["RequestPayer"] = True, "requester"
    if rng.random() < 0.3:
        options["default_storage_class"] = put["StorageClass"] = "STANDARD_IA"
        options["server_side_encryption"] = put["ServerSideEncryption"] = "aws:kms"
        options["server_side_encryption_aws_kms_key_id"] = put["SSEKMSKeyId"] = "alias/a  b"
    elif rng.random() < 0.3:
        always |= {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": b"key"}
        told = {"algorithm": "AES256", "key": "a2V5", "key_md5": "PG4LipwVIkqCKLmpjKFTHQ=="}
        options |= {f"server_side_encryption_customer_{n}": value for n, value in told.items()}
    return options, always, put


def essence(request):
    headers = {
        name: value
        for name, value in request.headers.items()
        if name.startswith("x-amz-") and not name.startswith(INCIDENTAL)
    }
    signer = "authorization" in request.headers and scope(request)
    return request.method, request.target, request.headers["host"], signer, headers


def check_signature(request):
    """botocore signs the request as it arrived."""
    told = request.headers["authorization"]
    names = told.partition("SignedHeaders=")[2].partition(",")[0].split(";")
    assert {name for name in request.headers if name.startswith("x-amz-")} <= set(names)
    again = AWSRequest(request.method, request.target, {n: request.headers[n] for n in names})
    again.context["timestamp"] = request.headers["x-amz-date"]
    key, region, service = scope(request)
    auth = S3SigV4Auth(Credentials(key, SECRETS[key]), service, region)
    text = auth.string_to_sign(again, auth.canonical_request(again))
    assert told.endswith(f"Signature={auth.signature(text, again)}")


@pytest.fixture
def proxy(monkeypatch):
    """It takes the requests for every host, and passes none on."""
    with servers.Server(lambda _: Response(200, {"ETag": '"1"'}, b"<a/>")) as server:
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, server.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield server


def test_requests_to_a_server_of_ones_own(proxy, tmp_path, long, seed, tally):
    rng, port = random.Random(seed), proxy.server_port
    for _ in range(300 if long else 6):
        with pytest.MonkeyPatch.context() as patch:
            options, client = draw_settings(
                rng, patch, tmp_path, lambda place: f"http://{place}.localhost:{port}"
            )
            more, always, put = draw_parameters(rng)
            always["Bucket"] = rng.choice(BUCKETS)
            store = gs.Store(f"s3://{always['Bucket']}", options=options | more, device="cpu")
            for key in (draw_key(rng) for _ in range(4)):
                proxy.requests.clear()
                client.get_object(**always, Key=key)["Body"].read()
                client.put_object(**always, **put, Key=key, Body=b"x")
                client.head_object(**always, Key=key)
                store.read(key), store.write(key, b"x"), store.stat(key)
                theirs, ours = proxy.requests[:3], proxy.requests[3:]
                assert list(map(essence, ours)) == list(map(essence, theirs))
                for request in ours if "skip_signature" not in options else ():
                    check_signature(request)
                tally("requests to S3 that were boto3's", 3)


def test_requests_to_aws_as_they_would_be_sent(proxy, tmp_path, long, seed, tally):
    class Built(Exception):
        pass

    def stop(request, **_):
        raise Built(request)

    rng = random.Random(seed)
    for _ in range(300 if long else 4):
        with pytest.MonkeyPatch.context() as patch:
            options, client = draw_settings(rng, patch, tmp_path, None)
            client.meta.events.register("before-send", stop)
            for bucket in BUCKETS:
                key = draw_key(rng)
                with pytest.raises((Built, BotoCoreError)) as caught:
                    client.get_object(Bucket=bucket, Key=key)
                resource = urls.open_service(f"s3://{bucket}", options).resource(key)
                if caught.type is not Built:  # Such as FIPS in China.
                    with pytest.raises(gs.StoreError):
                        resource.target()
                    continue
                theirs, ours = caught.value.args[0], resource.target()
                assert urlsplit(ours.url) == urlsplit(theirs.url)
                told = theirs.headers.get("Authorization", b"").decode()
                signer = told and scope(SimpleNamespace(headers={"authorization": told}))
                keys = ours.keys
                assert (signer or None) == (keys and (keys.access_key, keys.region, keys.service))
                tally("addresses at AWS that were boto3's")
    assert not proxy.requests


REFUSALS = [
    *((400, code) for code in ("InvalidArgument", "ExpiredToken", "RequestTimeout", "Unheard")),
    *((403, code) for code in ("AccessDenied", "SignatureDoesNotMatch", "InvalidObjectState")),
    *((404, "NoSuchKey"), (404, "NoSuchBucket"), (405, "MethodNotAllowed"), (409, "Conflict")),
    *((500, "InternalError"), (501, "NotImplemented"), (502, "BadGateway"), (503, "SlowDown")),
    *((504, "GatewayTimeout"), (200, "InternalError")),
]


def test_errors_name_boto3s_code_and_pass_where_it_retries(monkeypatch, long, seed, tally):
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=lambda seconds: None))
    rng = random.Random(seed)
    with MockS3() as server:
        config = Config(retries={"mode": "standard", "total_max_attempts": 2})
        store, where = server.store(attempts=1), {"Bucket": "bucket", "Key": "k"}
        client = boto3.Session(*LOGIN.values()).client("s3", endpoint_url=server.url, config=config)
        verbs = {
            "read": (lambda: store.read("k"), lambda: client.get_object(**where)),
            "write": (lambda: store.write("k", b""), lambda: client.put_object(**where)),
            "list": (store.list, lambda: client.list_objects_v2(Bucket="bucket")),
        }
        cases = [(verb, *r) for verb in verbs for r in REFUSALS if (verb, r[0]) != ("read", 200)]
        for verb, status, code in cases if long else rng.sample(cases, 25):
            refusal = error(status, code)
            server.fault = lambda request, answer, refusal=refusal: refusal
            with pytest.raises(ClientError) as theirs:
                verbs[verb][1]()
            with pytest.raises(gs.StoreError, match=theirs.value.response["Error"]["Code"]) as ours:
                verbs[verb][0]()
            retried = theirs.value.response["ResponseMetadata"]["RetryAttempts"] > 0
            assert isinstance(ours.value, ConnectionError) == retried, (verb, code)
            assert isinstance(ours.value, FileNotFoundError) == (code == "NoSuchKey")
            tally("refusals of S3 that were read as boto3 reads them")

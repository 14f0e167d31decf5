"""The S3 server that the other tests rely on."""

import os
import subprocess
import time
from pathlib import Path

import pytest
import urllib3

from tests import s3 as servers
from tests import support


def running(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


def test_a_prefix_holds_what_was_put_there_alone(s3):
    s3.put("a/b c", b"one")
    servers.Prefix(s3.server).put("other", b"two")
    assert s3.contents() == {"a/b c": b"one"}
    assert urllib3.request("GET", s3.presign("a/b c")).data == b"one"


def test_moto_serves_too_and_ends_with_the_block():
    support.optional("moto")
    support.optional("flask")
    with servers.serve("moto") as server:
        prefix = servers.Prefix(server)
        prefix.put("x", b"payload")
        assert prefix.contents() == {"x": b"payload"}
    assert not running(server.pid)


@pytest.mark.usefixtures("s3_server")
def test_the_server_and_its_data_go_when_the_parent_is_killed(tmp_path):
    code = """
        import sys
        from tests import s3
        s3._make_bucket = lambda server: None  # It would wait for the server to warm up.
        with s3.serve() as server:
            print(server.pid, flush=True)
            sys.stdin.read()
    """
    with subprocess.Popen(
        support.python_command(code),
        cwd=support.REPOSITORY,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as parent:
        pid = int(parent.stdout.readline())
        assert running(pid)
        parent.kill()
    deadline = time.monotonic() + 20
    while (running(pid) or any(tmp_path.glob("s3-*"))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not running(pid)
    assert not any(tmp_path.glob("s3-*"))


def test_the_users_account_is_out_of_reach():
    code = """
        import os
        from tests import s3
        s3.isolate()
        print(os.environ.get("AWS_PROFILE"), os.environ["AWS_EC2_METADATA_DISABLED"])
    """
    assert support.python(code, AWS_PROFILE="mine", AWS_EC2_METADATA_DISABLED="no") == "None true"

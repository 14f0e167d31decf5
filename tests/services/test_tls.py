import pytest

import gds_store as gs
from tests import servers, support

PAYLOAD = support.noise(9 * support.MIB)


@pytest.fixture
def secure(tmp_path):
    """A store on a server with TLS, and the authority that vouches for it."""
    support.optional("cryptography")
    from tests import tls

    (tmp_path / "blob").write_bytes(PAYLOAD)
    with servers.Server(servers.files(tmp_path), files := tls.make(tmp_path)) as server:
        yield server, str(files.authority)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_trusted_server_is_read(secure, monkeypatch, request, device):
    if device == "cuda":
        request.getfixturevalue("cupy")
    server, authority = secure
    monkeypatch.setenv("SSL_CERT_FILE", authority)
    assert gs.Store(server.url, device=device).read("blob").tobytes() == PAYLOAD


def test_an_unknown_authority_is_refused_before_any_request(secure):
    server, _ = secure
    with pytest.raises(gs.StoreError, match=r"certificate .* not trusted.*SSL_CERT_FILE"):
        gs.Store(server.url, options={"token": "secret"}).read("blob")
    assert not server.requests


def test_a_certificate_for_another_name_is_refused(secure, monkeypatch):
    server, authority = secure
    monkeypatch.setenv("SSL_CERT_FILE", authority)
    monkeypatch.setenv("no_proxy", "localhost")
    with pytest.raises(gs.StoreError, match="not trusted"):
        gs.Store(server.url.replace("127.0.0.1", "localhost")).read("blob")
    assert not server.requests

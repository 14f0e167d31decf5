"""nginx with TLS on loopback."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests import tls

_CONFIGURATION = """
{user}daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log off; keepalive_requests 100000;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
    uwsgi_temp_path t; scgi_temp_path t;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_protocols TLSv1.3; ssl_certificate certificate.pem; ssl_certificate_key key.pem;
        root root;
    }}
}}
"""


@contextmanager
def serve(folder: Path) -> Iterator[str]:
    """Serve a folder, by one process. From then on this one trusts its certificate alone."""
    if not (program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        raise SystemExit("this benchmark needs nginx, as from Debian's nginx-light or conda-forge")
    with tempfile.TemporaryDirectory() as name:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        (state := Path(name)).joinpath("root").symlink_to(folder)
        user = "" if os.geteuid() else "user root;"  # Its default group may not exist.
        (state / "nginx.conf").write_text(_CONFIGURATION.format(port=port, user=user))
        authority = str(tls.make(state).authority)
        os.environ.update(SSL_CERT_FILE=authority, AWS_CA_BUNDLE=authority, no_proxy="127.0.0.1")
        with subprocess.Popen([program, "-p", name, "-c", "nginx.conf", "-e", "stderr"]) as server:
            try:
                while not (state / "nginx.pid").exists():
                    if server.poll() is not None:
                        raise SystemExit("nginx did not start")
                    time.sleep(0.01)
                yield f"https://127.0.0.1:{port}"
            finally:
                server.kill()

"""Reaching a host through nginx, a tunnel and an HTTP proxy, all on loopback."""

import asyncio
import contextlib
import datetime
import ipaddress
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from support.faults import Line
from support.processes import free_port, posix_only, wait_until

from potluck.distributed.pool.invite import Invite
from potluck.launcher import tunnel
from potluck.utils.errors import PotluckError

SCRIPT = """
import torch, potluck
run = potluck.Run()
print("sum", int(run.gather(torch.ones(500_000)).sum()))
"""
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
  access_log off;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
  server {{
    listen 127.0.0.1:{plain};
    listen 127.0.0.1:{secure} ssl;
    ssl_certificate site.pem;
    ssl_certificate_key .site.key;
    location /pool/ {{
      proxy_pass http://127.0.0.1:{host};
      proxy_http_version 1.1;
      proxy_set_header Upgrade $http_upgrade;
      proxy_set_header Connection upgrade;
    }}
  }}
}}
"""


def make_certificate():
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    dates = datetime.datetime(2000, 1, 1), datetime.datetime(2999, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
    )
    pem = serialization.Encoding.PEM
    Path("site.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    Path(".site.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )


@contextlib.contextmanager
def http_proxy(allowed_port):
    """Its URL, and the requests that it got. It connects to one loopback port and nothing else."""
    requests, loop = [], asyncio.new_event_loop()

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def serve(reader, writer):
        requests.append((await reader.readuntil(b"\r\n\r\n")).split()[:2])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", allowed_port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    server = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", requests
    loop.call_soon_threadsafe(server.close)
    loop.call_soon_threadsafe(loop.stop)


@pytest.mark.skipif(NGINX is None, reason="needs nginx")
def test_nginx_with_and_without_tls_and_a_proxy(shell):
    ports = {name: free_port() for name in ("plain", "secure", "host")}
    make_certificate()
    Path("nginx.conf").write_text(CONFIGURATION.format(**ports))
    with subprocess.Popen([NGINX, "-p", Path.cwd(), "-e", "stderr", "-c", "nginx.conf"]) as nginx:
        try:
            where = (
                "--listen",
                f"127.0.0.1:{ports['host']}",
                "--public-url",
                f"https://127.0.0.1:{ports['secure']}/pool",
            )
            host, text = shell.host(*where, "--machines", 3, shell.script(SCRIPT))
            invite = Invite.decode(text)
            assert invite.url == f"wss://127.0.0.1:{ports['secure']}/pool"
            wait_until(Path("nginx.pid").exists)
            assert "certificate verify failed" in shell.join(text, "--wait", 0, "script.py").error()
            plain = Invite(f"ws://127.0.0.1:{ports['plain']}/pool", invite.fingerprint, invite.secret)
            joiners = [shell.join(plain.encode(), "script.py")]
            with http_proxy(ports["secure"]) as (url, requests):
                shell.env.update({name: "" for name in os.environ if name.lower().endswith("_proxy")})
                shell.env.update(SSL_CERT_FILE="site.pem", HTTPS_PROXY=url, https_proxy=url)
                joiners.append(shell.join(text, "script.py"))
                for machine in (host, *joiners):
                    assert machine.succeeds().out.endswith("sum 1500000\n")
            assert requests[0] == [b"CONNECT", f"127.0.0.1:{ports['secure']}".encode()]
        finally:
            nginx.kill()


def stand_in_for_cloudflared(shell, body):
    Path("bin").mkdir(exist_ok=True)
    Path("bin/cloudflared").write_text(f"#!{sys.executable}\nimport os, sys, time\n{body}")
    Path("bin/cloudflared").chmod(0o755)
    shell.env["PATH"] = str(Path("bin").absolute())


@posix_only
def test_a_tunnel_from_a_stand_in(shell):
    script, port = shell.script(SCRIPT), free_port()
    shell.env["PATH"] = str(Path("bin").absolute())
    assert "needs cloudflared" in shell.potluck("host", "--cpu", "--tunnel", script).error()
    stand_in_for_cloudflared(shell, "sys.exit('ERR failed: Post \"https://api.trycloudflare.com/tunnel\": no route')")
    assert "gave no address; it last said: ERR failed" in shell.potluck("host", "--cpu", "--tunnel", script).error()
    with Line(port) as line:
        body = f"""
assert sys.argv[1:3] == ["tunnel", "--config"] and open(sys.argv[3]).read().strip() == "{{}}"
assert sys.argv[4:] == ["--no-autoupdate", "--protocol", "http2", "--url", "http://127.0.0.1:{port}"]
assert "TUNNEL_BASTION" not in os.environ
open("pid", "w").write(str(os.getpid()))
print("INF Terms: https://terms.invalid/\\nINF |  http://127.0.0.1:{line.port}     |", file=sys.stderr, flush=True)
time.sleep(1)
open("connected", "w").close()
print("2026-01-01T00:00:00Z INF Registered tunnel connection connIndex=0", file=sys.stderr, flush=True)
time.sleep(300)"""
        shell.env["TUNNEL_BASTION"] = "true"
        stand_in_for_cloudflared(shell, body)
        host, invite = shell.host("--tunnel", "--listen", f"127.0.0.1:{port}", script)
        assert Path("connected").exists()
        shell.env["COLAB_RELEASE_TAG"] = "release"
        joiner = shell.join(invite, script).succeeds()
        assert host.succeeds().out.endswith("sum 1000000\n")
    assert len(line.seen) > 4_000_000
    assert not psutil.pid_exists(int(Path("pid").read_text()))
    assert (joiner.err.count("Colab, whose terms restrict"), host.err.count("Colab")) == (1, 0)


@posix_only
def test_a_tunnel_that_never_connects_gives_no_invite(shell, monkeypatch):
    lines = "INF |  https://a-b.trycloudflare.com  |", "12:00 ERR Unable to establish connection", "12:00 INF Retrying"
    stand_in_for_cloudflared(shell, f"print(*{lines}, sep='\\n', flush=True)\ntime.sleep(300)")
    monkeypatch.setenv("PATH", shell.env["PATH"])
    monkeypatch.setattr(tunnel, "_PATIENCE_SECONDS", 3)

    async def open_one():
        async with tunnel.open_tunnel("ws://127.0.0.1:9"):
            pass

    with pytest.raises(PotluckError, match=r"could not connect its tunnel; it said: 12:00 ERR Unable to establish"):
        asyncio.run(open_one())


def test_a_tunnel_on_windows_hears_no_ctrl_c(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        options = tunnel._out_of_ctrl_cs_reach()
    assert options == {"creationflags": 0x200}

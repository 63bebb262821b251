"""A reverse proxy that does TLS, as a hospital puts before the console. It listens on loopback alone."""

import http.client
import socket
import ssl
import subprocess
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

_BEHIND = "127.0.0.2"


@contextmanager
def tls_proxy(folder, name, passes_host):
    """Gives its `port`, and the one `behind` it on 127.0.0.2. Unless it `passes_host`, it sends its own."""
    key, certificate = folder / "proxy.key", folder / "proxy.pem"
    request = f"openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={name}".split()
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with socket.create_server((_BEHIND, 0)) as free:
        behind = free.getsockname()[1]

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            headers = dict(self.headers) | {"X-Forwarded-For": self.client_address[0]}
            headers |= {} if passes_host else {"Host": f"127.0.0.1:{behind}"}
            with closing(http.client.HTTPConnection(_BEHIND, behind, timeout=60)) as console:
                console.request(
                    self.command, self.path, self.rfile.read(int(headers.get("Content-Length", 0))), headers
                )
                response = console.getresponse()
                self.send_response_only(response.status)
                for header in response.getheaders():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(response.read())

        do_GET = do_POST = forward

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield SimpleNamespace(port=server.server_port, behind=behind)
        finally:
            server.shutdown()

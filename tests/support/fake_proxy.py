"""A forward HTTP proxy on loopback. It connects only to loopback, whatever host a request names."""

import base64
import contextlib
import socket
import socketserver
import threading
import urllib.parse

PROXY_CREDENTIALS = "user:proxy-password"


class _ProxyHandler(socketserver.StreamRequestHandler):
    def handle(self):
        method, target, _ = self.rfile.readline().decode().split()
        headers = list(iter(self.rfile.readline, b"\r\n"))
        self.server.requests.append((method, target))
        if (
            b"Proxy-Authorization: Basic " + base64.b64encode(PROXY_CREDENTIALS.encode()) + b"\r\n"
            not in headers
        ):
            self.wfile.write(b"HTTP/1.1 407 Unauthorized\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        elif method == "CONNECT":
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
        else:
            url = urllib.parse.urlsplit(target)
            request_line = f"{method} {url.path}{'?' * bool(url.query)}{url.query} HTTP/1.1\r\n".encode()
            with socket.socket() as upstream, contextlib.suppress(ConnectionError):
                upstream.connect(("127.0.0.1", url.port))
                upstream.sendall(b"".join([request_line, *headers, b"Connection: close\r\n\r\n"]))
                while chunk := upstream.recv(2**16):
                    self.wfile.write(chunk)


@contextlib.contextmanager
def start_fake_proxy():
    """Yields a server with `url` and `requests`, a list of (method, target). It refuses CONNECT requests."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _ProxyHandler) as server:
        server.requests = []
        server.url = f"http://{PROXY_CREDENTIALS}@127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

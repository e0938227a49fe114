"""The web server for tests, on the test's loop or in a process of its own, and the names that try its URLs."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from urllib.parse import quote

import aiohttp
import yarl

from clsched.web import serve
from tests.support.servers import whole_lines

SECRET = "0123456789abcdef"
AWKWARD_NAMES = [
    "lab/scan 7/tête",
    "a.zarr/data/c/0",
    "50% of %2F?x=1#{y}+z",
    "../up//and\nover/",
    "<img src=x onerror=\"document.title='run'\">",
]


class Site:
    def __init__(self, root, session):
        self.root, self.session = root, session

    def url(self, route, name, end=".zarr"):
        return f"{self.root}{route}/{quote(name, safe='')}{end}"

    async def get(self, url, method="GET", **headers):
        """Gives the response, with its `body`. The URL is sent as it is written, and may be relative to the root."""
        whole = yarl.URL(url if "://" in url else self.root + url, encoded=True)
        async with self.session.request(method, whole, headers=headers) as response:
            response.body = await response.read()
            return response

    def ask_without_reading(self, path):
        """Gives the socket of a reader that has sent its request and takes little of the reply."""
        url, reader = yarl.URL(self.root), socket.socket()
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.connect((url.host, url.port))
        reader.sendall(f"GET {url.path}{path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        reader.setblocking(False)
        return reader


@contextlib.asynccontextmanager
async def serving(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with serve(client, listener, SECRET), aiohttp.ClientSession() as session:
            yield Site(f"http://127.0.0.1:{listener.getsockname()[1]}/{SECRET}/", session)


@contextlib.contextmanager
def web_process(*arguments, env=None):
    """Gives the process, with the `url` that it printed and `log_text` to get its standard error."""
    command, env = [sys.executable, "-m", "clsched", *map(str, arguments)], os.environ | (env or {})
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=env) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line.startswith("listening on "), whole_lines(log)
            process.url, process.log_text = line.split()[-1], lambda: whole_lines(log)
            yield process
        finally:
            process.kill()

"""A server in a process of its own, and a client for it."""

import base64
import http.client
import io
import json
import re
import subprocess
import zipfile
from contextlib import contextmanager

from tests.support import COMMAND


class Server:
    def __init__(self, process):
        self.process, line = process, process.stderr.readline()
        found = re.search(r"http://([\d.]+):(\d+)", line)
        assert found, line + process.stderr.read()
        self.host, self.port = found[1], int(found[2])

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send(self, route, body=None, headers=None):
        connection = self.connect()
        connection.request("GET" if body is None else "POST", route, body, headers or {})
        response = connection.getresponse()
        return response.status, json.load(response)

    def predict(self, *instances, route="/predict"):
        status, answer = self.send(route, json.dumps({"instances": instances}))
        assert status == 200, answer
        return answer["predictions"]


@contextmanager
def serving(*arguments, command=COMMAND, env=None):
    with subprocess.Popen(
        [*command, "serve", *map(str, arguments)], stderr=subprocess.PIPE, text=True, env=env
    ) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()


def b64(content, **more):
    return {"b64": base64.b64encode(content if isinstance(content, bytes) else content.read_bytes()).decode(), **more}


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, own in files.items():
            archive.writestr(name, own)
    return content.getvalue()

"""A loopback front for gcp-storage-emulator that adds what it lacks: pages, preconditions, faults and latency."""

import http.client
import json
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, urlsplit

from tests.support import free_port

BUCKET = "bucket"


class Front(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.one_at_a_time = threading.Lock()  # the emulator is not safe for threads
        self.reset()

    def reset(self):
        self.failing, self.latency, self.page_size, self.refuse = 0.0, 0.0, 1000, lambda path: None
        self.random, self.seen, self.complaint = random.Random(0), Counter(), "injected"

    def ask(self, method, path, body=b"", headers=None):
        with self.one_at_a_time:
            connection = http.client.HTTPConnection("127.0.0.1", self.upstream)
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            answer = response.status, dict(response.getheaders()), response.read()
            connection.close()
        return answer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle_any(self):
        front, address = self.server, urlsplit(self.path)
        body, query = self.rfile.read(int(self.headers.get("Content-Length", 0))), parse_qs(address.query)
        time.sleep(front.latency)
        fault = (
            front.random.choice([429, 503, "cut"]) if front.random.random() < front.failing else front.refuse(self.path)
        )
        front.seen[fault or "served"] += 1
        if isinstance(fault, int):
            return self.answer(fault, {}, json.dumps({"error": {"message": front.complaint}}).encode())
        if fault and self.command != "GET":
            return None
        if "ifGenerationMatch" in query and int(query["ifGenerationMatch"][0]) != self.generation(address.path, body):
            front.seen["precondition"] += 1
            return self.answer(412, {}, b"{}")
        status, headers, content = front.ask(self.command, self.path, body, dict(self.headers))
        if self.command == "GET" and address.path.endswith("/o") and status == 200:
            items, start = json.loads(content).get("items", []), int(query.get("pageToken", [0])[0])
            more = {"nextPageToken": str(start + front.page_size)} if start + front.page_size < len(items) else {}
            front.seen["page"] += bool(more)
            content = json.dumps({"items": items[start : start + front.page_size], **more}).encode()
        return self.answer(status, headers, content, cut=bool(fault))

    def generation(self, path, body):
        if self.command == "POST":
            described = json.JSONDecoder().raw_decode(body[body.index(b"{") :][:2000].decode("latin-1"))[0]
            path = f"/storage/v1/b/{BUCKET}/o/{quote(described['name'], safe='')}"
        status, _, content = self.server.ask("GET", path)
        return int(json.loads(content)["generation"]) if status == 200 else 0

    def answer(self, status, headers, content, cut=False):
        self.send_response(status)
        for name, value in headers.items():
            if name.lower() not in ("content-length", "date", "server"):
                self.send_header(name, value.replace(f":{self.server.upstream}/", f":{self.server.server_port}/"))
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if cut else content)

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = handle_any


@contextmanager
def serving_gcs():
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "gcp_storage_emulator",
        "start",
        "--host=127.0.0.1",
        f"--port={port}",
        "--in-memory",
        f"--default-bucket={BUCKET}",
    ]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as emulator,
        Front(port) as front,
    ):
        threading.Thread(target=front.serve_forever, daemon=True).start()
        try:
            for _ in range(600):
                try:
                    front.ask("GET", "/")
                    break
                except ConnectionError:
                    time.sleep(0.1)
            yield front
        finally:
            front.shutdown()
            emulator.kill()

"""Reads a dataset as `gs://bucket` through TensorFlow's own client, and prints what it got and the memory that it kept.

The client ignores emulators, so a loopback proxy ends its TLS with a throwaway certificate and serves a local folder.
Run it in a network namespace, with the folder and a scratch folder as arguments.
"""

import json
import os
import re
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import psutil

from scanshard.shards.dataset import Dataset
from scanshard.support.quiet import import_tensorflow


class Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        self.setup()
        self.close_connection = False

    def do_GET(self):
        path = urlsplit(self.path).path
        file = self.server.folder / unquote(path).rpartition("/")[2]
        if path.startswith("/storage/v1/"):
            described = {"size": str(file.stat().st_size), "generation": "1", "updated": "2026-01-01T00:00:00.000Z"}
            status, content = 200, json.dumps(described).encode()
        else:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            content = file.read_bytes()[first : last + 1]
            status = 206 if content else 416
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


def serve(folder, scratch):
    key, certificate = scratch / "key.pem", scratch / "certificate.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-days", "1"]
    request += ["-addext", "subjectAltName=DNS:*.googleapis.com", "-keyout", key, "-out", certificate]
    subprocess.run(request, check=True, capture_output=True)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Proxy)
    server.folder, server.tls = folder, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.tls.load_cert_chain(certificate, key)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in ("no_proxy", "NO_PROXY", "STORAGE_EMULATOR_HOST"):
        os.environ.pop(name, None)
    os.environ |= {"https_proxy": f"http://127.0.0.1:{server.server_port}", "CURL_CA_BUNDLE": str(certificate)}
    os.environ |= {"GOOGLE_AUTH_TOKEN_FOR_TESTING": "token", "NO_GCE_CHECK": "true"}


if __name__ == "__main__":
    folder, scratch = map(Path, sys.argv[1:])
    serve(folder, scratch)
    import_tensorflow()
    from scanshard.feeding import reading
    from scanshard.feeding.reading import untuned

    local = Dataset.open(folder)

    class InBucket(Dataset):
        index, members = local.index, local.members  # the proxy serves TensorFlow's client alone

    dataset, records, memory = InBucket("gs://bucket", local.manifest), 0, []
    for shard in dataset.manifest.shards:
        records += sum(1 for _ in untuned(reading.ShardReader(dataset, [shard]).records()))
        memory.append(psutil.Process().memory_info().rss)
    print(json.dumps({"records": records, "memory": memory}))

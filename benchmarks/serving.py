"""`serve` under 32 clients, beside a plain server that takes one request at a time.

    python -m benchmarks.serving PACKAGE SLICES [SECONDS [PLAIN_SECONDS]]

PACKAGE classifies the CT slices in the folder SLICES into two classes. Every answer is checked against what `predict`
gives. One body in ten is bad. The run ends with SIGTERM while all clients are waiting.
"""

import base64
import http.client
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measure import SCANSHARD, print_table
from tests.support import free_port, probabilities

CLIENTS = 32


def plain_server(package: str, port: int) -> None:
    """What a user would write in an afternoon."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    import pydicom
    from PIL import Image

    form = json.loads(Path(package, "model0/model.json").read_text())["preprocessing"]
    session = onnxruntime.InferenceSession(f"{package}/model0/model.onnx")

    def predict(instance: dict[str, str]) -> dict[str, object]:
        scan = pydicom.dcmread(io.BytesIO(base64.b64decode(instance["b64"])))
        units = np.maximum(scan.pixel_array * np.float32(scan.RescaleSlope) + np.float32(scan.RescaleIntercept), -1024)
        small = np.asarray(Image.fromarray(units).resize((form["width"], form["height"]), Image.Resampling.BOX))
        image = np.stack([np.clip((small - level) / width + 0.5, 0, 1) for level, width in form["windows"]], axis=2)
        return {"id": instance["name"], "probability": session.run(["output"], {"input": image[None]})[0].item()}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            try:
                instances = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["instances"]
                status, answer = 200, {"predictions": list(map(predict, instances))}
            except Exception as error:
                status, answer = 400, {"error": str(error)}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_: object) -> None:
            pass

    HTTPServer.request_queue_size = 128
    HTTPServer(("127.0.0.1", port), Handler).serve_forever()


def body_of(name: str, content: bytes) -> bytes:
    return json.dumps({"instances": [{"name": name, "b64": base64.b64encode(content).decode()}]}).encode()


def load(command: list[str], slices: Path, expected: dict[str, float], seconds: float, close: float) -> list[object]:
    """Returns a row of the table. An answer is wrong unless it has its own name, and is `close` to the expected."""
    good = {name: body_of(name, (slices / name).read_bytes()) for name in expected}
    whole = (slices / min(expected)).read_bytes()
    bad = [
        b"{",
        body_of("cut", whole[: len(whole) // 2]),
        body_of("noise", random.randbytes(5000)),
        b'{"instances":[1]}',
    ]
    port, counts, waits = free_port(), Counter[str](), list[float]()
    server = psutil.Popen([*command, str(port)], stderr=subprocess.DEVNULL)
    while not any(each.status == "LISTEN" for each in server.net_connections()):
        time.sleep(0.1)

    def client(number: int) -> None:
        draw, connection = random.Random(number), http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        while time.monotonic() < end:
            name = None if draw.random() < 0.1 else draw.choice(list(good))
            started = time.monotonic()
            try:
                connection.request("POST", "/predict", good[name] if name else draw.choice(bad))
                answer = json.load(connection.getresponse())
            except (OSError, http.client.HTTPException, ValueError):
                counts["lost"] += started < end - 0.05  # a later one may not have been read when the signal came
                return
            (row,) = answer.get("predictions", [answer])
            is_right = (
                row.get("id") == name and abs(row["probability"] - expected[name]) < close if name else "error" in row
            )
            counts["wrong"] += not is_right
            waits.append(time.monotonic() - started)

    end, memory = time.monotonic() + seconds, []
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, number) for number in range(CLIENTS)]
        while time.monotonic() < end:
            memory.append(server.memory_info().rss / 1e6)
            time.sleep(min(1, max(end - time.monotonic(), 0)))
        server.terminate()
        for each in clients:
            each.result()
    fifths = ", ".join(f"{part.max():.0f}" for part in np.array_split(np.array(memory), 5))
    pace = f"{len(waits):,}", f"{len(waits) / seconds:.0f}", f"{np.percentile(waits, 95) * 1000:.0f}"
    return [*pace, counts["wrong"], fifths, counts["lost"], server.wait()]


def main(package: str, slices: str, seconds: str = "600", plain_seconds: str = "60") -> None:
    with tempfile.TemporaryDirectory() as out:
        subprocess.run([*SCANSHARD, "predict", package, slices, out, "--split=all"], check=True, capture_output=True)
        expected = probabilities(out)
    plain = [sys.executable, "-m", "benchmarks.serving", "--plain", package]
    rows = [
        ["plain", *load(plain, Path(slices), expected, float(plain_seconds), 1)],  # its resizing is another
        ["serve", *load([*SCANSHARD, "serve", package, "--port"], Path(slices), expected, float(seconds), 1e-5)],
    ]
    columns = "Requests", "A second", "95th percentile, ms", "Wrong", "Most MB in each fifth", "Lost at SIGTERM", "Exit"
    print_table(("Server", *columns), rows)


if __name__ == "__main__":
    plain_server(sys.argv[2], int(sys.argv[3])) if sys.argv[1] == "--plain" else main(*sys.argv[1:])

"""A real Jupyter kernel, which listens on socket files alone."""

import os
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass

from jupyter_client.manager import KernelManager

from tests.support import ROOT


@dataclass
class Cell:
    """What a cell has sent to the browser."""

    messages: list

    def of_type(self, name):
        return [each["content"] for each in self.messages if each["msg_type"] == name]

    def stream(self, name):
        return "".join(each["text"] for each in self.of_type("stream") if each["name"] == name)

    @property
    def result(self):
        (result,) = self.of_type("execute_result")
        return result["data"]


@contextmanager
def kernel(folder, *libraries):
    """Yields a function that runs one cell."""
    folder.mkdir(exist_ok=True)
    # This process has imported TensorFlow, which sets variables of its own.
    environment = {name: os.environ[name] for name in ("PATH", "HOME", "NO_GCE_CHECK") if name in os.environ}
    with tempfile.TemporaryDirectory() as own:  # a socket's path must be short
        environment |= {"PYTHONPATH": os.pathsep.join(map(str, (ROOT / "src", ROOT, *libraries))), "IPYTHONDIR": own}
        manager = KernelManager(transport="ipc", connection_file=f"{own}/kernel.json", ip=f"{own}/k")
        manager.start_kernel(cwd=str(folder), env=environment)
        client = manager.client()
        client.start_channels()

        def run(code, fails=False):
            cell = Cell([])
            reply = client.execute_interactive(code, output_hook=cell.messages.append, timeout=600)["content"]
            assert (reply["status"] == "error") == fails, "\n".join(reply.get("traceback", [code]))
            return cell

        try:
            client.wait_for_ready(timeout=120)
            yield run
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)

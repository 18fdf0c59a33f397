"""`serve`: a model behind HTTP, as Vertex AI calls a container, and for plain uploads."""

import logging
import os
import socket
import tempfile
from contextlib import ExitStack, suppress
from typing import Unpack

from scanshard.commands.serving.answering import Answerer
from scanshard.commands.serving.app import UPLOAD_ROUTE, Routes
from scanshard.prediction.package import is_package
from scanshard.support import storage
from scanshard.support.config.keywords import ServeKeywords
from scanshard.support.config.options import ServeOptions
from scanshard.support.config.validation import parse_options
from scanshard.support.errors import ScanshardError, Terminated, one_line
from scanshard.support.host import process_settings
from scanshard.support.messages import log

_USUAL_PORT = 8080


@process_settings()
def serve(model: storage.AnyPath, **options: Unpack[ServeKeywords]) -> None:
    """Answer HTTP requests with a package or a model, until SIGTERM or Ctrl-C. `options` are the command's flags.

    scanshard.serve("package", port=8080)
    """
    import uvicorn

    port = os.environ.get("AIP_HTTP_PORT") or _USUAL_PORT
    checked, name = parse_options(ServeOptions, options), os.fspath(model)
    checked = parse_options(ServeOptions, {**options, "port": port if checked.port is None else checked.port})
    with ExitStack() as stack:
        if storage.is_remote(name) and is_package(storage.absolute(name)):  # or each request would fetch its tokenizer
            storage.copy_folder(storage.absolute(name), name := stack.enter_context(tempfile.TemporaryDirectory()))
        answerer = Answerer(name, checked)
        listener = stack.enter_context(_listening(checked.host, int(checked.port or 0)))
        routes = stack.enter_context(Routes(answerer, checked))
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        log.info("Serving %s at %s. Try: curl --data-binary @FILE %s%s", answerer.name, address, address, UPLOAD_ROUTE)
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)  # what reading says may name a scan
        config = uvicorn.Config(routes.app, log_config=None, log_level="error", access_log=False, lifespan="off")
        with suppress(Terminated, KeyboardInterrupt):  # uvicorn passes the signal on, once all requests are answered
            uvicorn.Server(config).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = one_line(error).partition("] ")[2].partition(" (")[0]
        raise ScanshardError(f"Cannot listen on {host}, port {port} ({cause}). Change --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small answer waits 40 ms
    return listener

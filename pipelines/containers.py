"""The kfp runner that puts each step in our image, on the local Docker or podman."""

import os
from typing import Any

from scanshard.support import storage
from scanshard.support.config.file import Config
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.messages import ERROR_FILE_VARIABLE, VERBOSE_VARIABLE

_PASSED_ON = (VERBOSE_VARIABLE, storage.BILLING_VARIABLE, "STORAGE_EMULATOR_HOST", "GOOGLE_APPLICATION_CREDENTIALS")


def container_runner(config: Config, image: str, error_file: str) -> Any:
    """A failing step writes its message to `error_file`, since podman can lose the end of a container's log."""
    from kfp import local

    try:
        import docker
    except ImportError as error:
        raise ScanshardError('--containers needs Docker\'s client. Install it with: pip install ".[cloud]"') from error
    try:
        client = docker.from_env()
        is_rootless = any("rootless" in option for option in client.info().get("SecurityOptions") or ())
    except (docker.errors.DockerException, OSError) as error:
        raise ScanshardError(
            f"No container engine answers ({one_line(error)[:80]}). Start Docker, "
            "or run `podman system service` and point DOCKER_HOST at its socket."
        ) from error
    try:
        client.images.get(image)
    except docker.errors.ImageNotFound:
        try:
            client.images.pull(image)
        except docker.errors.APIError as error:
            raise ScanshardError(
                f"Cannot pull {image} ({one_line(error)[-120:]}). Build it with `make image`."
            ) from error

    mounts = {
        path: True
        for path in (*config.paths.values(), os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"))
        if path and path.startswith("/") and os.path.exists(path)
    }
    if not storage.is_remote(config.output):
        os.makedirs(config.output, exist_ok=True)
        mounts[config.output] = False
    passed_on = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    return local.DockerRunner(
        mounts=[docker.types.Mount(path, path, "bind", read_only) for path, read_only in mounts.items()],
        user="0:0" if is_rootless else f"{os.getuid()}:{os.getgid()}",  # either way, the files are the user's own
        environment={"HOME": "/tmp", ERROR_FILE_VARIABLE: error_file, **passed_on},
        network_mode="host",
    )

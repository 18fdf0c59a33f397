"""Vertex AI's plain clients, and their errors in our words."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from scanshard.support.config.cloud import CloudOptions
from scanshard.support.errors import ScanshardError, one_line

NEEDS_EXTRA = 'The cloud needs Google\'s libraries. Install them with: pip install ".[cloud]"'
CONSOLE = "https://console.cloud.google.com"


class VertexApi:
    """That of one project and region. Making it refuses a wrong address, and needs no network."""

    def __init__(self, cloud: CloudOptions) -> None:
        self._cloud, self.parent = cloud, f"projects/{cloud.project}/locations/{cloud.region}"
        self._endpoint, self._is_local = _endpoint(cloud)
        try:
            from google.cloud import aiplatform_v1
        except ImportError as error:
            raise ScanshardError(NEEDS_EXTRA) from error
        self.types: Any = aiplatform_v1

    def client(self, service: str) -> Any:
        from google.auth.credentials import AnonymousCredentials

        return getattr(self.types, f"{service}ServiceClient")(
            credentials=AnonymousCredentials() if self._is_local else None,
            transport="rest",
            client_options={"api_endpoint": self._endpoint},
        )

    @contextmanager
    def explained(self) -> Iterator[None]:
        import requests
        from google.api_core import exceptions
        from google.auth.exceptions import GoogleAuthError

        cloud = self._cloud
        try:
            yield
        except (GoogleAuthError, exceptions.Unauthorized) as error:
            raise ScanshardError(
                "Google Cloud credentials are missing or expired. Run `gcloud auth application-default login`."
            ) from error
        except (exceptions.GoogleAPIError, requests.RequestException) as error:
            remedy = "Check the project and the region, and try again."
            if "cloudkms" in str(error):
                remedy = "Give Vertex AI's service agent roles/cloudkms.cryptoKeyEncrypterDecrypter on the key."
            elif re.search("vpc.?service.?controls", str(error), re.IGNORECASE):
                remedy = "Submit from inside the service perimeter, or ask its owner for an ingress rule."
            elif isinstance(error, exceptions.Forbidden):
                remedy = (
                    f"Enable aiplatform.googleapis.com in {cloud.project}, and get roles/aiplatform.user there and "
                    f"roles/iam.serviceAccountUser on {cloud.service_account}."
                )
            elif isinstance(error, exceptions.TooManyRequests):
                remedy = f"Wait, or ask for more quota in {cloud.region} under IAM & Admin > Quotas."
            cause = str(getattr(error, "message", error))
            cause = cause.partition(": ")[2] if cause.startswith(("GET ", "POST ")) else cause
            raise ScanshardError(
                f"Vertex AI refused or did not answer ({one_line(Exception(cause))}). {remedy}"
            ) from error


def _endpoint(cloud: CloudOptions) -> tuple[str, bool]:
    """The API's address, and whether that is on this machine."""
    endpoint = cloud.api_endpoint or f"{cloud.region}-aiplatform.googleapis.com"
    address = urlsplit(endpoint if "://" in endpoint else f"https://{endpoint}")
    is_local = address.hostname in ("127.0.0.1", "localhost")
    if not is_local and not (address.scheme == "https" and str(address.hostname).endswith(".googleapis.com")):
        raise ScanshardError(
            f"cloud.api_endpoint is {endpoint}. Credentials go only to https hosts under googleapis.com."
        )
    return endpoint, is_local

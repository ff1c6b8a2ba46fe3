"""A real MinIO on loopback, and presigned URLs for it."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

import boto3
import httpx
from botocore.config import Config

from harness import background, eventually, free_port, is_listening, run

BUCKET, KEY, SECRET = "archives", "sandkeep-test", "sandkeep-test-secret"
NUMBERS = itertools.count()


@cache
def client_of(endpoint: str, signature: str) -> Any:
    config = Config(signature_version=signature, request_checksum_calculation="when_required")
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return boto3.client("s3", "us-east-1", endpoint_url=endpoint, config=config, **keys)


@dataclass(frozen=True)
class S3:
    port: int
    scheme: str = "http"
    # As boto3 names its versions.
    signature: str = "s3v4"

    @property
    def endpoint(self) -> str:
        return f"{self.scheme}://127.0.0.1:{self.port}"

    @property
    def client(self) -> Any:
        return client_of(self.endpoint, self.signature)

    @property
    def env(self) -> dict[str, str]:
        """What `s3://` needs."""
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        return os.environ | keys | {"AWS_ENDPOINT_URL": self.endpoint}

    def through(self, port: int) -> "S3":
        """The same store, behind a proxy."""
        return replace(self, port=port)

    def new_key(self, suffix: str = ".tar") -> str:
        return f"box{next(NUMBERS)}{suffix}"

    def presign(self, operation: str, key: str, seconds: int = 3600, **more: object) -> str:
        parameters = {"Bucket": BUCKET, "Key": key, **more}
        return str(self.client.generate_presigned_url(operation, parameters, seconds))

    def put_url(self, key: str, **more: Any) -> str:
        return self.presign("put_object", key, **more)

    def get_url(self, key: str, **more: Any) -> str:
        return self.presign("get_object", key, **more)

    def multipart(self, key: str, parts: int, part_size: int = 5 << 20) -> dict[str, Any]:
        """The `multipart` option of an export."""
        upload = self.client.create_multipart_upload(Bucket=BUCKET, Key=key)["UploadId"]
        return {
            "partSize": part_size,
            "partUrls": [
                self.presign("upload_part", key, UploadId=upload, PartNumber=number + 1)
                for number in range(parts)
            ],
            "completeUrl": self.presign("complete_multipart_upload", key, UploadId=upload),
            "abortUrl": self.presign("abort_multipart_upload", key, UploadId=upload),
        }

    def read(self, key: str) -> bytes:
        return bytes(self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read())

    def write(self, key: str, content: bytes) -> None:
        self.client.put_object(Bucket=BUCKET, Key=key, Body=content)

    def has(self, key: str) -> bool:
        return bool(self.client.list_objects_v2(Bucket=BUCKET, Prefix=key)["KeyCount"])

    def open_uploads(self, key: str) -> list[Any]:
        return list(
            self.client.list_multipart_uploads(Bucket=BUCKET, Prefix=key).get("Uploads", [])
        )


@contextmanager
def minio(home: Path, tls: bool = False) -> Iterator[S3]:
    """With `tls`, the certificate to trust is `home/certs/public.crt`."""
    s3, certs = S3(free_port(), "https" if tls else "http"), home / "certs"
    certs.mkdir()
    if tls:
        subject = "-subj /CN=minio -addext subjectAltName=IP:127.0.0.1"
        request = f"req -x509 -newkey rsa:2048 -nodes {subject} -addext basicConstraints=CA:FALSE"
        files = ("-keyout", certs / "private.key", "-out", certs / "public.crt")
        run("openssl", *request.split(), *files)
    (home / "data" / BUCKET).mkdir(parents=True)
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(home)}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_API_REQUESTS_MAX": "1000"}
    argv = ("minio", "server", "--quiet", "-S", certs, "--address", f"127.0.0.1:{s3.port}")
    with background(*argv, home / "data", env=os.environ | settings, stdout=DEVNULL):
        eventually(lambda: is_listening(s3.port), 60)
        eventually(lambda: httpx.put(s3.put_url("ready"), verify=False).is_success, 60)
        yield s3

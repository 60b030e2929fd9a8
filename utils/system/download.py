"""Downloads that resume, and never leave a half-written file under the final name."""

import http.client
import urllib.error
import urllib.request
from pathlib import Path

from repyolo.utils.system.console import progress
from repyolo.utils.system.errors import UserError

CHUNK_BYTES = 2**20
TIMEOUT_SECONDS = 60


def partial_path(destination: Path) -> Path:
    return destination.with_name(destination.name + ".part")


def download(url: str, destination: Path) -> None:
    if not url.startswith(("http://", "https://")):
        raise UserError(f"{url}: only http and https addresses can be downloaded.")
    partial = partial_path(destination)
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            _continue_download(url, partial)
        except urllib.error.HTTPError as error:
            if error.code != http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
            partial.unlink()
            _continue_download(url, partial)
        partial.replace(destination)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"{url}: download failed: {error}. Run the command again to continue, or save the file as {destination}."
        ) from error


def _continue_download(url: str, partial: Path) -> None:
    done = partial.stat().st_size if partial.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={done}-"} if done else {})
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
        if response.status != http.HTTPStatus.PARTIAL_CONTENT:
            done = 0
        total = None if response.length is None else done + response.length
        with (
            partial.open("ab" if done else "wb") as file,
            progress(None, partial.stem, total=total, initial=done, unit="B", unit_scale=True) as bar,
        ):
            while chunk := response.read(CHUNK_BYTES):
                done += file.write(chunk)
                bar.update(len(chunk))
    if total is not None and done != total:
        raise ConnectionError(f"the connection closed after {done:,} of {total:,} bytes")

"""Fetching a data set through torchvision: all of it, checked, or nothing."""

import tempfile
from http.client import HTTPException
from pathlib import Path


def download_idx_files(torchvision_name: str, folder: Path) -> None:
    """Put the unpacked IDX files of `torchvision.datasets.<torchvision_name>` into `folder`.

    Raises:
        OSError: no mirror gave a file with the right checksum. `folder` is then as it was.
    """
    import torchvision  # takes a second, and only a download needs it

    folder.parent.mkdir(parents=True, exist_ok=True)
    # torchvision leaves a failed download where it fell, so it works in a scratch folder on the same disk.
    with tempfile.TemporaryDirectory(prefix=".download-", dir=folder.parent) as scratch:
        try:
            fetched = getattr(torchvision.datasets, torchvision_name)(scratch, download=True)
        except (RuntimeError, OSError, HTTPException) as error:
            raise OSError(f"could not download {torchvision_name}. {str(error).strip()}") from error
        folder.mkdir(exist_ok=True)
        for file in Path(fetched.raw_folder).glob("*-ubyte"):
            file.replace(folder / file.name)

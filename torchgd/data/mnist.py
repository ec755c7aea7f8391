"""MNIST and Fashion-MNIST: finding or fetching their files, and the tensors that they hold."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray
from platformdirs import user_cache_path

from torchgd.data.idx import read_idx

if TYPE_CHECKING:
    import torch
    from torch import Tensor

SAMPLE = Path(__file__).with_name("mnist-sample.npz")
FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")

ImagesAndLabels = tuple[NDArray[np.uint8], NDArray[np.uint8]]
Array = TypeVar("Array")


@dataclass(frozen=True)
class Edition:
    """A data set in MNIST's format. All use the same file names, so only the first labels tell them apart."""

    torchvision_name: str
    classes: tuple[str, ...]
    first_labels: tuple[int, ...]


EDITIONS = {
    "mnist": Edition("MNIST", tuple("0123456789"), (5, 0, 4, 1, 9, 2, 1, 3, 1, 4)),
    "fashion-mnist": Edition(
        "FashionMNIST",
        ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        (9, 0, 0, 3, 0, 2, 7, 2, 5, 5),
    ),
}


@dataclass(frozen=True)
class ImageSet(Generic[Array]):
    """Labelled images, one per row.

    Attributes:
        name: "mnist", "fashion-mnist", or "mnist-sample" for the sample in the package.
        source: the folder or file that was read.
        train, test: (X, y), with pixels from 0 to 1 in X and class indices in y.
        image_shape: the height and width that a row unfolds to.
        classes: the name of each class.
    """

    name: str
    source: Path
    train: tuple[Array, Array]
    test: tuple[Array, Array]
    image_shape: tuple[int, int]
    classes: tuple[str, ...]

    @property
    def is_sample(self) -> bool:
        """Whether this is the sample in the package, standing in for the whole set."""
        return self.source == SAMPLE

    def as_tensors(
        self: ImageSet[Any], device: str | torch.device, shard: tuple[int, int], dtype: torch.dtype | None = None
    ) -> ImageSet[Tensor]:
        """Of a set in NumPy arrays. Arguments as for `load_mnist`."""
        import torch

        X, y = self.train
        rank, ranks = shard
        if ranks > 1:
            own = np.sort(np.random.default_rng(0).permutation(len(y))[rank::ranks])
            X, y = X[own], y[own]
        train, test = (
            (torch.from_numpy(X).to(device, dtype), torch.from_numpy(y).to(device)) for X, y in ((X, y), self.test)
        )
        return replace(self, train=train, test=test)


def load_mnist(
    dataset: str = "mnist",
    data_dir: str | Path | None = None,
    *,
    download: bool = False,
    dtype: torch.dtype | None = None,
    device: str | torch.device = "cpu",
    shard: tuple[int, int] = (0, 1),
) -> ImageSet[Tensor]:
    """Load MNIST or Fashion-MNIST.

    Args:
        dataset: "mnist" or "fashion-mnist".
        data_dir: the only folder to look in. Without it: the folder that `TORCHGD_DATA` names, then the user's cache,
            and for MNIST last the 10,000-digit sample in the package.
        download: fetch the files if they are not found, into `data_dir` or else the cache. Nothing else uses the
            network.
        dtype: of X; float32 by default.
        shard: (i, n) keeps the i-th of n random, equal parts of the training rows, for one rank among n.

    Raises:
        FileNotFoundError: the files, or some of them, are missing.
        ValueError: a file is damaged, or the files do not belong together.

    Example:
        >>> X, y = load_mnist().train
        >>> X.shape[1], X.max().item(), y.max().item()
        (784, 1.0, 9)
    """
    import torch

    precision = np.float64 if dtype == torch.float64 else np.float32
    return read_mnist(dataset, data_dir, download=download, dtype=precision).as_tensors(device, shard, dtype)


def read_mnist(dataset: str, data_dir: str | Path | None, *, download: bool, dtype: DTypeLike) -> ImageSet[np.ndarray]:
    """`load_mnist` without torch."""
    if dataset not in EDITIONS:
        raise ValueError(f"dataset must be one of {', '.join(EDITIONS)}, not {dataset!r}")
    edition = EDITIONS[dataset]
    roots = _folders_to_search(data_dir)
    files = _find(dataset, roots)
    if not files and download:
        _download(edition.torchvision_name, roots[-1] / dataset)
        files = _find(dataset, roots)

    if files:
        name = dataset
        source = files[0].parent
        train, test = _read(dataset, files)
    elif dataset == "mnist" and data_dir is None:
        name = "mnist-sample"
        source = SAMPLE
        with np.load(SAMPLE) as sample:
            train, test = ((sample[f"{part}_images"], sample[f"{part}_labels"]) for part in ("train", "test"))
    else:
        looked = " or ".join(f"{root}{'' if root.is_dir() else ' (not a folder)'}" for root in roots)
        raise FileNotFoundError(
            f"no {dataset} files in {looked}. Use --download to fetch them, or --data-dir to name a folder that holds "
            f"{', '.join(FILES)} (gzipped or not), directly or in {dataset}/ or {edition.torchvision_name}/raw/"
        )

    _, height, width = train[0].shape
    train_rows, test_rows = (
        (np.divide(images.reshape(len(images), -1), 255, dtype=dtype), labels.astype(np.int64))
        for images, labels in (train, test)
    )
    return ImageSet(name, source, train_rows, test_rows, (height, width), edition.classes)


def _folders_to_search(data_dir: str | Path | None) -> list[Path]:
    """In order. A download goes into the last."""
    if data_dir is not None:
        return [Path(data_dir).expanduser()]
    places = (os.environ.get("TORCHGD_DATA"), user_cache_path("torchgd"))
    return [Path(place).expanduser() for place in places if place]


def _download(torchvision_name: str, folder: Path) -> None:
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


def _find(dataset: str, roots: list[Path]) -> list[Path]:
    """The four files, in the order of FILES, from the first folder that has any of them."""
    torchvision_name = EDITIONS[dataset].torchvision_name
    # The root comes last: a subfolder's name says which data set it holds.
    layouts = (dataset, f"{torchvision_name}/raw", torchvision_name, "raw", "")
    for folder in (root / layout for root in roots for layout in layouts):
        found = {name: file for name in FILES if (file := _find_file(folder, name))}
        if not found:
            continue
        if missing := [name for name in FILES if name not in found]:
            raise FileNotFoundError(f"{folder} holds only part of {dataset}: it lacks {', '.join(missing)}")
        return list(found.values())
    return []


def _find_file(folder: Path, name: str) -> Path | None:
    dotted = name.replace("-idx", ".idx")  # the name stored inside the original archives, which some tools restore
    spellings = (folder / spelling for spelling in (name, dotted, f"{name}.gz", f"{dotted}.gz"))
    return next((file for file in spellings if file.is_file()), None)


def _read(dataset: str, files: list[Path]) -> tuple[ImagesAndLabels, ImagesAndLabels]:
    classes = len(EDITIONS[dataset].classes)
    train = _read_split(files[0], files[1], classes)
    test = _read_split(files[2], files[3], classes)
    if train[0].shape[1:] != test[0].shape[1:]:
        raise ValueError(
            f"{files[0]} holds images of shape {train[0].shape[1:]}, but {files[2]} of shape {test[0].shape[1:]}"
        )
    for name, edition in EDITIONS.items():
        if name != dataset and _starts_with(train[1], edition.first_labels):
            raise ValueError(
                f"{files[0].parent} holds {name}, not {dataset}. "
                f"Use --dataset {name}, or keep each data set in a subfolder of its own name"
            )
    if _starts_with(test[1], EDITIONS[dataset].first_labels) and len(test[1]) > len(train[1]):
        raise ValueError(f"the train and t10k files in {files[0].parent} are swapped")
    return train, test


def _read_split(images_file: Path, labels_file: Path, classes: int) -> ImagesAndLabels:
    images, labels = read_idx(images_file), read_idx(labels_file)
    for file, array, kind, dimensions in ((images_file, images, "images", 3), (labels_file, labels, "labels", 1)):
        if array.ndim != dimensions:
            raise ValueError(f"{file} should hold {kind}, but its shape is {array.shape}. Are two files swapped?")
        if not array.size:
            raise ValueError(f"{file} holds no {kind}")
    if len(images) != len(labels):
        raise ValueError(f"{images_file} holds {len(images):,} images, but {labels_file} {len(labels):,} labels")
    if labels.max() >= classes:
        raise ValueError(f"{labels_file} holds the label {labels.max()}, but the classes are 0 to {classes - 1}")
    return images, labels


def _starts_with(labels: NDArray[np.uint8], first: tuple[int, ...]) -> bool:
    return tuple(labels[: len(first)]) == first

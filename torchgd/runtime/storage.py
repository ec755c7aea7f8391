"""Atomic, versioned safetensors files, for models and checkpoints. Reading one runs no code.

A file holds one nest of plain values. Its arrays and tensors are the safetensors entries, and the rest is JSON in the
header. torch loads only for a file that holds tensors. docs/model-format.md is the specification.
"""

from __future__ import annotations

import json
import math
import os
import secrets
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = "torchgd"
VERSION = 3
MODEL_VERSION = 2  # version 3 changed only checkpoints, so the last release still opens our models


def write(path: str | os.PathLike[str], kind: str, content: object) -> None:
    """Replace the file at `path`, whole or not at all.

    Args:
        kind: what the file is for, as "model".
        content: None, booleans, numbers, strings, NumPy arrays and dense tensors, in lists, tuples and dicts.

    Raises:
        TypeError: `content` holds something else.
    """
    tensors: dict[str, np.ndarray | Tensor] = {}
    text = json.dumps(_encode(content, "", tensors), separators=(",", ":"), allow_nan=False)
    version = MODEL_VERSION if kind == "model" else VERSION
    header = {"format": FORMAT, "version": str(version), "kind": kind, "content": text}
    try:
        data = _serialised(tensors, header | {"crc32": _checksum(header, tensors)})
    except SafetensorError as error:
        raise ValueError(f"{path} was not written: {error}") from error
    replace_file(path, data)


def replace_file(path: str | os.PathLike[str], data: bytes) -> None:
    """Write the file whole, or leave what was there."""
    path = Path(path).resolve()  # so that a link is written through, not replaced
    draft = path.with_name(_draft_name(path, secrets.token_hex(8)))
    try:
        with draft.open("xb") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error  # the draft's name would mean nothing
    finally:
        draft.unlink(missing_ok=True)


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _serialised(tensors: dict[str, Any], header: dict[str, str]) -> bytes:
    if not any(map(_is_tensor, tensors.values())):
        return safetensors.numpy.save(tensors, header)
    import torch
    from safetensors.torch import save

    return save({name: torch.as_tensor(tensor) for name, tensor in tensors.items()}, header)


def _draft_name(path: Path, token: str) -> str:
    return f".{zlib.crc32(os.fsencode(path.name)):08x}-{token}.part"


def discard_drafts(path: str | os.PathLike[str]) -> None:
    """Remove what was left by a process that was killed while it wrote this file."""
    path = Path(path).resolve()
    for draft in path.parent.glob(_draft_name(path, "*")):
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str], kind: str) -> Any:
    """The content that `write` was given. Tensors come back on the CPU.

    Raises:
        ValueError: the file is damaged, is of another kind, or has a newer format.
    """
    with _opened(path) as file:
        header = file.metadata()
    has_tensors = '{"$tensor":' in header.get("content", "")
    with _opened(path, "pt" if has_tensors else "np") as file:
        header = file.metadata()
        version = int(header["version"])
        if version <= VERSION and header["kind"] == kind:
            # Copied, since the library maps the file, and the file may change.
            tensors = {name: _copy(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
            if _checksum(header, tensors) != header["crc32"]:
                raise ValueError("its checksum does not match")
            return _decode(json.loads(header["content"]), tensors)
    if version > VERSION:
        raise ValueError(f"{path} has format version {version}, newer than this torchgd's {VERSION}. Upgrade torchgd")
    raise ValueError(f"{path} holds a {header['kind']}, not a {kind}")


def holds(path: str | os.PathLike[str], kind: str) -> bool:
    """Whether the file's header says that it is one of ours, of this kind."""
    try:
        with _opened(path) as file:
            return file.metadata()["kind"] == kind
    except (OSError, ValueError):
        return False


@contextmanager
def blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Report whatever goes wrong with a file's content as damage to that file."""
    try:
        yield
    except (SafetensorError, ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged, or is not a torchgd file: {cause}") from error


@contextmanager
def _opened(path: str | os.PathLike[str], framework: str = "np") -> Iterator[Any]:
    Path(path).open("rb").close()  # Python's errors name the file and the cause
    with blaming(path), safe_open(path, framework) as file:
        if (file.metadata() or {}).get("format") != FORMAT:
            raise ValueError("another program wrote it")
        yield file


def _copy(entry: np.ndarray | Tensor) -> np.ndarray | Tensor:
    """In C order, on the CPU."""
    if isinstance(entry, np.ndarray):
        return np.array(entry, entry.dtype.newbyteorder("="), order="C")
    return entry.detach().cpu().clone(memory_format=sys.modules["torch"].contiguous_format)


def _checksum(header: Mapping[str, str], tensors: Mapping[str, Any]) -> str:
    """Version 1's covers the content and the entries' bytes. Later ones also cover their names, dtypes and shapes."""
    checksum = zlib.crc32(header["content"].encode())
    for name, entry in sorted(tensors.items()):
        if header["version"] != "1":
            dtype = str(entry.dtype).removeprefix("torch.")
            checksum = zlib.crc32(f"{name}:{dtype}:{','.join(map(str, entry.shape))}:".encode(), checksum)
        if math.prod(entry.shape):
            byte = sys.modules["torch"].uint8 if _is_tensor(entry) else np.uint8
            checksum = zlib.crc32(np.asarray(entry.reshape(-1).view(byte)).data, checksum)
    return f"{checksum:08x}"


def _encode(value: Any, name: str, tensors: dict[str, np.ndarray | Tensor]) -> object:
    """`value` as JSON, with its arrays moved to `tensors` under their paths in the nest."""

    def inner(part: object, key: object) -> object:
        if part is None or type(part) in (str, bool, int) or (type(part) is float and math.isfinite(part)):
            return part  # most are so, and need no name
        return _encode(part, f"{name}.{key}".lstrip("."), tensors)

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "UO":
        tag = "$strings" if value.dtype.kind == "U" else "$objects"
        return {tag: inner(value.tolist(), "items")}
    if _is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        while name in tensors or not name:
            name += "_"
        tensors[name] = _copy(value)
        return {"$tensor" if _is_tensor(value) else "$array": name}
    if isinstance(value, list):
        return [part if type(part) is str else inner(part, index) for index, part in enumerate(value)]
    if isinstance(value, tuple):
        return {"$tuple": _encode(list(value), name, tensors)}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: inner(part, key) for key, part in value.items()}
        return {"$pairs": [[inner(key, "key"), inner(part, key)] for key, part in value.items()]}
    raise TypeError(f"{name} is a {type(value).__name__}, which cannot be saved as data")


def _decode(value: Any, tensors: Mapping[str, np.ndarray | Tensor]) -> Any:
    match value:
        case list():
            return [part if type(part) is str else _decode(part, tensors) for part in value]
        case {"$float": text}:
            return float(text)
        case {"$tensor": name}:
            return tensors[name]
        case {"$array": name}:
            return np.asarray(tensors[name])
        case {"$strings": items}:
            return np.array(items, str)
        case {"$objects": items}:
            return np.array(_decode(items, tensors), object)
        case {"$tuple": items}:
            return tuple(_decode(items, tensors))
        case {"$pairs": pairs}:
            return dict(_decode(pairs, tensors))
        case dict():
            return {key: _decode(part, tensors) for key, part in value.items()}
    return value

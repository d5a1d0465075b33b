"""A JSON header and named arrays in one .npz file: written atomically, and read without pickle."""

import errno
import json
import os
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from numpyro_coarea._released import as_stored
from numpyro_coarea.errors import ConstraintError

PathLike = str | os.PathLike


def write(path: PathLike, kind: str, version: int, header: dict, arrays: dict[str, Any]) -> None:
    text = json.dumps({"format": _format(kind), "version": version, **header})
    try:
        target = _target(path)
        prefix = f".partial-{zlib.crc32(os.fsencode(target.name)):08x}-"
        for stale in target.parent.glob(prefix + "*"):  # a killed process leaves its draft
            shutil.rmtree(stale, ignore_errors=True)
        # Beside the target, since a rename is atomic only within one file system.
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=prefix) as folder:
            draft = Path(folder, target.name)
            with draft.open("wb") as file:
                encoded = np.frombuffer(text.encode(), np.uint8)
                np.savez(file, allow_pickle=False, header=encoded, **arrays)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise _unwritable(path, kind, error) from error


def require_writable(path: PathLike, kind: str) -> None:
    """Before long work is done for it."""
    try:
        tempfile.TemporaryFile(dir=_target(path).parent).close()
    except OSError as error:
        raise _unwritable(path, kind, error) from error


def read(path: PathLike, kind: str, version: int) -> tuple[dict, dict[str, np.ndarray]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum does not match")
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(arrays.pop("header").tobytes())
        if header["format"] == _format("checkpoint"):  # two kinds were released under this name
            purpose = "training" if "rounds" in header else "sampling"
            header["format"] = _format(f"{purpose} checkpoint")
        is_ours, is_newer = header["format"] == _format(kind), header["version"] > version
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise ConstraintError(f"Cannot read {path} ({error.strerror}). Check the path.") from error
    except Exception as error:  # A damaged zip file can raise nearly anything.
        raise damaged(path, kind, error) from error
    if not is_ours:
        raise ConstraintError(
            f"{path} is a {header['format']!r} file, not a {kind}. Check the path."
        )
    if is_newer:
        raise ConstraintError(
            f"{path} has format version {header['version']}, and this release reads up to "
            f"{version}. Upgrade numpyro_coarea."
        )
    return header, arrays


def damaged(path: PathLike, kind: str, cause: Exception) -> ConstraintError:
    return ConstraintError(
        f"{path} is damaged, or is not a {kind} file of numpyro_coarea ({type(cause).__name__}: "
        f"{cause}). Restore it from a copy, or make it anew."
    )


def named_leaves(tree: Any) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(tree)
    return {_name(path): np.asarray(leaf) for path, leaf in leaves}


def filled(skeleton: Any, arrays: dict[str, np.ndarray]) -> Any:
    """The inverse of `named_leaves`, for a tree whose leaves have the expected shapes."""

    def leaf(path: Any, like: Any) -> np.ndarray:
        array = arrays[_name(path)]
        if array.shape != like.shape:
            raise ValueError(f"{_name(path)} has shape {array.shape}, not {like.shape}")
        return array

    return jax.tree.map_with_path(leaf, skeleton)


def _target(path: PathLike) -> Path:
    """A rename would replace a link, and not the file that it points to."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    return target


def _unwritable(path: PathLike, kind: str, error: OSError) -> ConstraintError:
    return ConstraintError(
        f"Cannot write the {kind} to {path} ({error.strerror}). Name a file in a folder that "
        "exists and has room."
    )


def _name(path: Any) -> str:
    return as_stored(jax.tree_util.keystr(path, simple=True, separator="."))


def _format(kind: str) -> str:
    return "numpyro_coarea." + kind.replace(" ", "_")

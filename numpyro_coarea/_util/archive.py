"""A JSON header and named arrays in one .npz file: written atomically, and read without pickle."""

import json
import os
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from numpyro_coarea._released import as_stored
from numpyro_coarea.errors import ConstraintError

PathLike = str | os.PathLike


def write(path: PathLike, kind: str, version: int, header: dict, arrays: dict[str, Any]) -> None:
    path = Path(path)
    text = json.dumps({"format": _format(kind), "version": version, **header})
    try:
        # Beside the target, since a rename is atomic only within one file system.
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
            draft = Path(folder, path.name)
            with draft.open("wb") as file:
                encoded = np.frombuffer(text.encode(), np.uint8)
                np.savez(file, allow_pickle=False, header=encoded, **arrays)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise _unwritable(path, kind, error) from error


def require_writable(path: Path, kind: str) -> None:
    """Before long work is done for it."""
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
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


def _unwritable(path: Path, kind: str, error: OSError) -> ConstraintError:
    return ConstraintError(
        f"Cannot write the {kind} to {path} ({error.strerror}). Name a file in a folder that "
        "exists and has room."
    )


def _name(path: Any) -> str:
    return as_stored(jax.tree_util.keystr(path, simple=True, separator="."))


def _format(kind: str) -> str:
    return f"numpyro_coarea.{kind}"

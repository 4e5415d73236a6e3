"""What every result of staging does: it stands for its path, and a `with` block releases it."""

from __future__ import annotations

import abc
import os
from pathlib import Path
from typing import TypeVar

_Self = TypeVar("_Self", bound="Held")


class Held(abc.ABC):
    @property
    @abc.abstractmethod
    def path(self) -> Path: ...

    @abc.abstractmethod
    def release(self) -> None: ...

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str | os.PathLike[str]) -> Path:
        return self.path / name

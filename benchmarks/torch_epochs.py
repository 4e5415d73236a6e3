"""`python torch_epochs.py FOLDER EPOCHS WORKERS` runs a DataLoader, and prints what it saw.

It needs torch and Pillow, and nothing of this project.
"""

import io
import json
import sys
import time
import warnings
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset


class ClassFolders(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, top: Path) -> None:
        folders = enumerate(sorted(top.iterdir()))
        self._samples = [(path, label) for label, folder in folders for path in folder.iterdir()]

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self._samples[index]
        pixels = Image.open(io.BytesIO(path.read_bytes())).tobytes()
        return torch.frombuffer(bytearray(pixels), dtype=torch.uint8), label


def main(folder: str, epochs: int, workers: int) -> None:
    warnings.simplefilter("ignore")  # More workers than cores suit a slow mount.
    moments, images = [time.perf_counter()], 0
    dataset = ClassFolders(Path(folder))
    loader = DataLoader(dataset, 32, shuffle=True, num_workers=workers, persistent_workers=True)
    for _ in range(epochs):
        images += sum(len(batch) for batch, _labels in loader)
        moments.append(time.perf_counter())
    seconds = [moments[epoch + 1] - moments[epoch] for epoch in range(epochs)]
    print(json.dumps({"images": images, "seconds": seconds}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))

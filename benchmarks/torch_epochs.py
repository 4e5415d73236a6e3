"""`python torch_epochs.py FOLDER EPOCHS WORKERS` runs a DataLoader, and prints what it saw.

It needs torch and torchvision, and nothing of this project.
"""

import json
import sys
import time
import warnings

from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import PILToTensor


def main(folder: str, epochs: int, workers: int) -> None:
    warnings.simplefilter("ignore")  # More workers than cores suit a slow mount.
    moments, images = [time.perf_counter()], 0
    dataset = ImageFolder(folder, PILToTensor())
    loader = DataLoader(dataset, 32, shuffle=True, num_workers=workers, persistent_workers=True)
    for _ in range(epochs):
        images += sum(len(batch) for batch, _labels in loader)
        moments.append(time.perf_counter())
    seconds = [moments[epoch + 1] - moments[epoch] for epoch in range(epochs)]
    print(json.dumps({"images": images, "seconds": seconds}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))

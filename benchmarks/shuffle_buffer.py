"""Epoch time and peak memory of tf.data, shuffling decoded images against shuffling names.

    pip install tensorflow pillow
    python -m benchmarks.shuffle_buffer

Only the input pipeline runs, with no model, on local files that are in the page cache.
"""

import argparse
import io
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from PIL import Image

from benchmarks import BenchmarkError

WAYS = ("names", "decoded images")
DISTINCT_PICTURES = 50


def write_images(folder: Path, count: int, size: int) -> list[str]:
    pictures = []
    for seed in range(DISTINCT_PICTURES):
        # Enlarged noise, since plain noise is far slower to decode than a photograph.
        noise = Image.frombytes("RGB", (32, 32), random.Random(seed).randbytes(32 * 32 * 3))
        jpeg = io.BytesIO()
        noise.resize((size, size)).save(jpeg, "JPEG", quality=90)
        pictures.append(jpeg.getvalue())
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        path.write_bytes(pictures[number % DISTINCT_PICTURES])
    return [str(path) for path in paths]


def measure(way: str, paths: list[str], size: int, epochs: int) -> str:
    """One row of the table. Needs a process of its own, whose peak memory it reports."""
    import tensorflow as tf

    from examples.keras_tf_data import batches, decode

    labels = [0] * len(paths)
    if way == "names":
        dataset = batches(paths, labels, size)
    else:
        dataset = (
            tf.data.Dataset.from_tensor_slices((paths, labels))
            .map(lambda path, label: (decode(path, size), label), tf.data.AUTOTUNE)
            .shuffle(len(paths))
            .batch(64)
            .prefetch(2)
        )

    waits, totals = [], []
    for _ in range(epochs):
        start, seen = time.perf_counter(), 0
        for images, _labels in dataset:
            if not seen:
                waits.append(time.perf_counter() - start)
            seen += len(images)
        totals.append(time.perf_counter() - start)
        if seen != len(paths):
            raise BenchmarkError(f"an epoch gave {seen} of {len(paths)} images")
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"| {way} | {listed(totals)} | {listed(waits)} | {peak_mib:,.0f} |"


def listed(seconds: list[float]) -> str:
    return ", ".join(f"{value:.2f}" for value in seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare two places for tf.data's shuffle.")
    parser.add_argument("--images", type=int, default=4000, help="default: 4000")
    parser.add_argument("--size", type=int, default=224, help="side in pixels (default: 224)")
    parser.add_argument("--epochs", type=int, default=2, help="default: 2")
    args = parser.parse_args()
    if min(args.images, args.size, args.epochs) < 1:
        parser.error("every number must be at least 1")

    decoded_mib = args.images * args.size**2 * 3 * 4 / 2**20
    print(
        f"{args.images:,} JPEGs of {args.size} x {args.size}: {decoded_mib:,.0f} MiB as float32\n"
    )
    print("| The buffer holds | Each epoch (s) | Its first batch (s) | Peak memory (MiB) |")
    print("|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        paths = write_images(Path(folder), args.images, args.size)
        for way in WAYS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                row = process.submit(measure, way, paths, args.size, args.epochs).result()
            print(row, flush=True)


if __name__ == "__main__":
    main()

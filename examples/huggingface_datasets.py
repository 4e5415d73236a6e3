"""Load a source of class folders with Hugging Face `datasets`.

pip install datasets pillow
python examples/huggingface_datasets.py s3://bucket/cifar10/train
"""

import argparse
from collections import Counter

import datasets

import stagecache


def describe(row: dict) -> dict:
    return {"width": row["image"].width}


def main(source: str) -> None:
    data = stagecache.stage(source)
    # The Arrow files of this call and of `map` go under ~/.cache/huggingface, or $HF_HOME.
    # Never point `cache_dir` into the staged tree. Nor use `load_from_disk` on it without
    # `keep_in_memory=True`: `map` and `shuffle` would then write beside the data.
    images = datasets.load_dataset("imagefolder", data_dir=str(data), split="train")
    images = images.map(describe).shuffle(seed=0)

    seen = Counter(row["label"] for row in images)
    print(f"{seen.total()} images in {len(seen)} classes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Load, map and read an image folder.")
    parser.add_argument("source", metavar="SOURCE", help="holds CLASS/NAME.jpg")
    main(parser.parse_args().source)

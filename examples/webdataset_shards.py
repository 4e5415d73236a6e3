"""Read a source of WebDataset shards, whose samples are KEY.jpg and KEY.cls.

pip install webdataset torch pillow
python examples/webdataset_shards.py s3://bucket/shards
"""

import argparse
from collections import Counter

import webdataset
from torch.utils.data import DataLoader

import stagecache


def main(source: str) -> None:
    # Without `extract`, the shards stay as they are.
    shards = stagecache.stage(source, include="*.tar").files()
    samples = (
        webdataset.WebDataset(shards, shardshuffle=len(shards))
        .shuffle(1000)  # Before `decode`, so that the buffer holds JPEGs.
        .decode("torchrgb")
        .to_tuple("jpg", "cls")
    )
    # Each worker takes whole shards, and one that gets none raises an error.
    loader = DataLoader(samples, batch_size=None, num_workers=min(2, len(shards)))

    seen = Counter(label for _image, label in loader)
    print(f"{seen.total()} images in {len(seen)} classes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Read WebDataset shards for one epoch.")
    parser.add_argument("source", metavar="SOURCE", help="holds NAME.tar")
    main(parser.parse_args().source)

"""Train Ultralytics YOLO, which writes labels/*.cache beside its data, on a private copy.

pip install ultralytics
python examples/yolo_copy.py s3://bucket/detection --copy-to /scratch/copies
"""

import argparse

from ultralytics import YOLO

import stagecache


def main() -> None:
    parser = argparse.ArgumentParser(description="Train YOLO from scratch for one epoch.")
    parser.add_argument("source", metavar="SOURCE", help="holds data.yaml, images/ and labels/")
    parser.add_argument("--copy-to", default="copies", help="on a local disk (default: copies)")
    parser.add_argument("--size", type=int, default=640, help="in pixels (default: 640)")
    args = parser.parse_args()

    # A rerun on the same data gets the same copy, with the caches that YOLO left in it.
    data = stagecache.stage(args.source, copy_to=args.copy_to)
    # data.yaml must have no `path:` line, so that YOLO looks for the images beside it.
    YOLO("yolo11n.yaml").train(data=data / "data.yaml", epochs=1, imgsz=args.size, plots=False)


if __name__ == "__main__":
    main()

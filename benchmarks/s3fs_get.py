"""`python s3fs_get.py URL FOLDER` copies with s3fs, syncs, and prints the seconds that it took."""

import json
import os
import sys
import time

import s3fs

if __name__ == "__main__":
    source, tree = sys.argv[1:]
    files = s3fs.S3FileSystem()
    files.connect()
    wall, cpu = time.perf_counter(), time.process_time()
    files.get(f"{source}/", f"{tree}/", recursive=True)
    os.sync()
    print(json.dumps({"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}))

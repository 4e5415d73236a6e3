"""A stand-in for S3 that computes its objects, and so can hold millions at little cost.

It checks no signature. A bucket's name says what it holds:

    s3://files-128000           JPEG files of about 1 kB in one folder
    s3://files-128000-in-1000   the same in 1,000 class folders, named as ImageNet's are
    s3://object-2048-mib        one object with a CRC32C, at 80 MB/s on each connection

    GET /_counts                the requests so far
    POST /BUCKET/KEY            gives that file new bytes
"""

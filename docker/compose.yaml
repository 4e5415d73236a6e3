# MinIO, the daemon, and a trainer that holds no cloud keys:
#   export STAGECACHE_TOKEN=$(openssl rand -hex 16)
#   docker compose -f docker/compose.yaml run --rm trainer
name: stagecache

x-image: &image
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-keys: &keys
  AWS_ENDPOINT_URL: http://minio:9000
  AWS_ACCESS_KEY_ID: &user demo-user
  AWS_SECRET_ACCESS_KEY: &password ${MINIO_PASSWORD:-demo-password}

services:
  minio:
    image: ${MINIO_IMAGE:-quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z}
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: *user
      MINIO_ROOT_PASSWORD: *password
    volumes: [objects:/data]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 5s
      retries: 12

  # Uploads a few files, so that there is something to stage.
  seed:
    <<: *image
    entrypoint: [python, -c]
    command:
      - |
        import s3fs
        s3 = s3fs.S3FileSystem()
        s3.makedirs("datasets", exist_ok=True)
        s3.pipe({f"datasets/train/{n}.txt": b"sample %d" % n for n in range(10)})
    environment: *keys
    depends_on:
      minio: { condition: service_healthy }

  stagecache:
    <<: *image
    environment:
      <<: *keys
      STAGECACHE_TOKEN: &token ${STAGECACHE_TOKEN:?set it to a secret of your choice}
      STAGECACHE_MAX_SIZE: 80%
    ports: ["127.0.0.1:8750:8750"]
    volumes: [cache:/var/cache/stagecache]
    restart: unless-stopped
    depends_on:
      minio: { condition: service_healthy }

  # Stands for your own image. Mount the cache at the daemon's path, and run as its user or root.
  trainer:
    <<: *image
    command: [run, "s3://datasets/train", --, ls, -l, "{}"]
    environment:
      STAGECACHE_URL: http://stagecache:8750
      STAGECACHE_TOKEN: *token
    volumes: ["cache:/var/cache/stagecache:ro"]
    healthcheck: { disable: true }
    depends_on:
      seed: { condition: service_completed_successfully }
      stagecache: { condition: service_healthy }

volumes:
  cache:
  objects:

# DATA=/mnt/nvme docker compose -f containers/compose.yaml run --rm gds-store
services:
  gds-store:
    image: gds-store:cuda
    build:
      context: ..
      target: cuda
    command: [gds-store, doctor, /data]
    user: ${RUN_AS:-10001}
    volumes:
      # GDS does not work on the container's own overlayfs.
      - ${DATA:?Set DATA to a folder on ext4 or XFS on an NVMe drive}:/data
      # cuFile looks up drives here.
      - /run/udev:/run/udev:ro
    # Leave these out where GDS goes by P2PDMA, which has no devices.
    devices:
      - /dev/nvidia-fs0
      - /dev/nvidia-fs1
      - /dev/nvidia-fs2
      - /dev/nvidia-fs3
      - /dev/nvidia-fs4
      - /dev/nvidia-fs5
      - /dev/nvidia-fs6
      - /dev/nvidia-fs7
      - /dev/nvidia-fs8
      - /dev/nvidia-fs9
      - /dev/nvidia-fs10
      - /dev/nvidia-fs11
      - /dev/nvidia-fs12
      - /dev/nvidia-fs13
      - /dev/nvidia-fs14
      - /dev/nvidia-fs15
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

# shellcheck shell=bash
need_debian acl attr busybox-static e2fsprogs erofs-utils libcap2-bin openssl rsync squashfs-tools strace time zstd
need_conda minio-server minio
need_python boto3==1.45.14
# For a sandbox to install, as the tests have no network.
once "flask 3.1.3 wheels" pip download -q --dest "$SANDKEEP_TOOLS/wheels" flask==3.1.3

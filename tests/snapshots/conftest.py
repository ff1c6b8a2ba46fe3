import pytest

from harness.overlay import pack
from harness.proxy import proxy


@pytest.fixture
def image(site):
    """An EROFS file with a shell and a few files to change."""
    files = "mkdir -p app/old; echo one >app/config; echo gone >app/old/file"
    return pack(site.tree(files, busybox=True))


@pytest.fixture
def faulty(s3):
    """A proxy in front of MinIO."""
    with proxy(s3.port) as faulty:
        yield faulty


@pytest.fixture
def changes():
    """A script that makes a few blocks' worth of every kind of change to `image`."""
    return """
        rm -r app/old; echo two >>app/config; chmod 750 .; mkdir -p work/deep/er; cd work
        head -c 3000000 /dev/urandom >large; for n in $(seq 40); do seq $n 999 >deep/$n; done
        ln deep/1 deep/er/link; ln -s large symlink; mkfifo fifo; truncate -s 9M sparse
        chown 7:7 deep/2; chmod 4755 deep/2
    """


@pytest.fixture
def source(site, image, changes):
    source = site.overlay(image)
    source.sh(changes)
    return source

"""packaging/build, given the binary under test in place of an optimised one."""

import os
import re
import tempfile
from pathlib import Path

import pytest

from harness import REPO, mounted, run, sandkeep, sh

# The package goes into an overlay on this machine's root, by way of the binary under test.
INSTALL_AND_USE = """
    cd /; cat >sandkeep.deb; dpkg --no-triggers --install sandkeep.deb >&2
    /usr/bin/sandkeep run --save /box.tar -- sh -c 'echo hello >/greeting'
    /usr/bin/sandkeep run --from /box.tar -- cat /greeting
"""


@pytest.fixture(scope="module")
def release():
    with tempfile.TemporaryDirectory(dir="/run") as name, mounted(Path(name), "-t", "tmpfs", "out"):
        settings = {"DPKG_DEB_COMPRESSOR_TYPE": "none", "TMPDIR": name}
        run(REPO / "packaging/build", f"{name}/dist", env=os.environ | settings)
        (package,) = Path(name, "dist").glob("*.deb")
        run("dpkg-deb", "--extract", package, f"{name}/files")
        yield Path(name)


def commands():
    return re.findall(r"^  ([a-z]+) ", sandkeep("--help").stdout, re.MULTILINE)


def test_the_binary_has_the_name_and_the_checksum_that_an_upgrade_fetches(release):
    name = f"sandkeep-linux-{ {'x86_64': 'amd64', 'aarch64': 'arm64'}[os.uname().machine] }"
    assert sh(f"sha256sum --check {name}.sha256", release / "dist") == f"{name}: OK\n"
    assert run("chroot", release / "dist", f"/{name}", "-V").stdout == sandkeep("-V").stdout


def test_the_installed_package_saves_and_restores(release):
    (package,) = release.glob("dist/*.deb")
    with package.open("rb") as content:
        assert (
            sandkeep("run", "--", "sh", "-ec", INSTALL_AND_USE, stdin=content).stdout == "hello\n"
        )


def test_every_command_has_a_man_page_with_its_flags(release):
    pages = release / "files/usr/share/man/man1"
    assert len(commands()) > 8
    for command in {*commands(), "drive mount"} - {"help"}:
        page = pages / f"sandkeep-{command.replace(' ', '-')}.1.gz"
        text = run("man", "--local-file", page, env=os.environ | {"MANWIDTH": "999"}).stdout
        flags = re.findall(
            r"^ +(?:-., )?(--[\w-]+)", sandkeep(*command.split(), "-h").stdout, re.MULTILINE
        )
        assert flags and all(flag in text for flag in flags), page
    assert not list(pages.glob("*-keep.*")) and not list(pages.glob("*-init.*"))


def test_each_help_opens_with_the_commands_summary():
    overview = " ".join(sandkeep("--help").stdout.split())
    for command in set(commands()) - {"help"}:
        summary = sandkeep(command, "-h").stdout.split("\n\n")[0]
        assert " ".join([command, *summary.split()]) in overview


def test_bash_completes_the_public_commands_and_their_flags(release):
    def offered(*words):
        script = f"""source files/usr/share/bash-completion/completions/sandkeep; set +u
            COMP_WORDS=(sandkeep {" ".join(map(repr, words))}); COMP_CWORD={len(words)}
            _sandkeep sandkeep '{words[-1]}' "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}" """
        return set(sh(script, release).split())

    assert {word for word in offered("") if word[0] != "-"} == set(commands())
    assert offered("run", "--la") == {"--lazy"}
    assert offered("drive", "mount", "--read") == {"--read-only"}

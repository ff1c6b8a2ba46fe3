"""`/environment/reload`, and the file of variables that is read at boot."""

import json
import os

import pytest

from harness import sandkeep
from harness.daemon import ok, refused, serve
from harness.s3 import BUCKET

SHOW = "echo ${A-unset} ${B-unset} ${BOOT-unset} ${RELACE_API_KEY-unset}"


@pytest.fixture
def metadata(scratch):
    return scratch / "metadata"


def reload(daemon, metadata, generation=1, **variables):
    metadata.write_text(json.dumps({"generation": generation, "environment": variables}) + "\r\n")
    return daemon.http.post("/environment/reload")


def test_a_reload_reaches_new_commands_and_outlives_a_crash(flags, metadata):
    env = {"BL_METADATA_PATH": metadata, "BOOT": "boot"}
    with serve(*flags, env=env) as daemon:
        assert daemon.sh(SHOW) == "unset unset boot unset\n"
        daemon.start(f"read line; {SHOW}", name="early", stdin=True)
        first = reload(daemon, metadata, A="1", B="é", BOOT="new", RELACE_API_KEY="key")
        assert ok(first) == {"generation": 1, "applied": 4, "removed": 0}
        ok(daemon.http.post("/process/early/stdin", content="\n"))
        assert daemon.get("/process/early/wait")["stdout"] == "unset unset boot unset\n"
        assert {daemon.sh(SHOW) for _ in range(5)} == {"1 é new unset\n"}

        second = reload(daemon, metadata, 2, A="2", SANDBOX_ID="x")
        assert ok(second) == {"generation": 2, "applied": 2, "removed": 3}
        assert daemon.sh(SHOW) == "2 unset boot unset\n"
        assert daemon.sh(SHOW, env={"A": "own"}) == "own unset boot unset\n"
        assert daemon.get("/v1/metadata")["env"]["SANDBOX_ID"] == "x"
        daemon.crash()
    with serve(*flags, env=env) as daemon:
        assert daemon.sh(SHOW) == "2 unset boot unset\n"


def test_a_bad_file_changes_nothing_and_shows_no_value(flags, metadata):
    with serve(*flags, env={"BL_METADATA_PATH": metadata}) as daemon:
        refused(daemon.http.post("/environment/reload"), 404, str(metadata))
        ok(reload(daemon, metadata, A="kept"))
        for bad in ({"B": "hunter2\0"}, {"B=hunter2": ""}, {"": "x"}, {"B": "hunter2" * 20000}):
            refused(reload(daemon, metadata, A="lost", **bad), 500, str(metadata))
        for text in ("", "{", '{"environment": "hunter2"}'):
            metadata.write_text(text)
            refused(daemon.http.post("/environment/reload"), 500, "line 1")
        assert daemon.sh("echo $A") == "kept\n"
        assert "hunter2" not in daemon.log


def test_a_reload_gives_the_daemon_its_store_credentials(site, image, s3):
    with site.box(image).serve(env={"BL_METADATA_PATH": "/run/metadata"}) as daemon:
        content = json.dumps({"generation": 1, "environment": s3.env})
        ok(daemon.http.put("/filesystem//run/metadata", json={"content": content}))
        ok(daemon.http.post("/environment/reload"))
        assert "AWS_SECRET_ACCESS_KEY" not in daemon.sh("env")
        key = s3.new_key()
        ok(daemon.http.post("/archive/export", json={"url": f"s3://{BUCKET}/{key}"}))
        assert s3.has(key)
        ok(daemon.http.post("/environment/reload"))


def test_the_boot_file_adds_to_the_variables_and_sets_flags(flags, scratch):
    fields = [b"A", b"two\nlines", b"B", b"", b"BOOT", b"file", b"RELACE_API_KEY", b"key"]
    (scratch / "env").write_bytes(b"\0".join([*fields, b"DISABLE_TERMINAL", b"true", b"\n"]))
    with serve(*flags, env={"BL_ENV_VAR_PATH": scratch / "env", "BOOT": "given"}) as daemon:
        assert daemon.sh(SHOW) == "two lines given unset\n"
        assert daemon.http.get("/terminal").status_code == 404


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), (b"A\x001\0B", "no value")])
def test_a_bad_boot_file_stops_the_start(flags, scratch, content, cause):
    if content:
        (scratch / "env").write_bytes(content)
    env = os.environ | {"BL_ENV_VAR_PATH": str(scratch / "env")}
    done = sandkeep("serve", "--port", 0, *flags, env=env, check=False, timeout=10)
    assert done.returncode == 1 and "BL_ENV_VAR_PATH" in done.stderr and cause in done.stderr


def test_a_reload_does_not_move_relative_paths_at_the_next_start(flags, metadata, work):
    (work / "file").write_text("here")
    env = {"BL_METADATA_PATH": metadata, "WORKDIR": work}
    with serve(*flags, env=env) as daemon:
        ok(reload(daemon, metadata, WORKDIR="/elsewhere"))
        daemon.crash()
    with serve(*flags, env=env) as daemon:
        assert daemon.get("/filesystem/file")["content"] == "here"


def test_an_empty_setting_counts_as_unset(flags):
    names = """SANDBOX_MAX_LOG_FILE_BYTES SANDBOX_MAX_LOG_BYTES_TOTAL SANDKEEP_LOG_FORMAT
        SANDKEEP_LOG_LEVEL SANDKEEP_LOG_REQUESTS SANDKEEP_STORE DISABLE_TERMINAL""".split()
    with serve(*flags, env=dict.fromkeys(names, "")) as daemon:
        assert daemon.sh("echo kept") == "kept\n"

"""fastapply and reranking, against local stand-ins for Relace and Morph."""

import asyncio
import threading
from contextlib import contextmanager

import pytest

from harness import sh
from harness.daemon import ok, refused, serve
from harness.sdk import sandbox_at
from harness.web import listener

KEY = "sk-stand-in-key"
EDIT = {"codeEdit": "// ... existing code ...\nnew", "model": None}


def merged(vendor, code, finish_reason="stop"):
    if vendor == "RELACE":
        return {"mergedCode": code}
    return {"choices": [{"message": {"content": code}, "finish_reason": finish_reason}]}


@pytest.fixture(params=["RELACE", "MORPH"])
def vendor(request):
    return request.param


@pytest.fixture
def provider():
    with listener() as provider:
        yield provider


@contextmanager
def serving(vendor, provider, work, *flags):
    # As `$(cat key)` leaves a key that was saved on Windows.
    env = {"RELACE_API_KEY": "", "MORPH_API_KEY": "", f"{vendor}_API_KEY": f"{KEY}\r"}
    # A provider on loopback must not be sought behind the sandbox's proxy.
    env |= {"HTTP_PROXY": "http://127.0.0.1:1", "NO_PROXY": "", "no_proxy": ""}
    with serve(*flags, env=env | {f"{vendor}_BASE_URL": provider.url}, cwd=work) as daemon:
        yield daemon


@pytest.fixture
def daemon(vendor, provider, scratch):
    with serving(vendor, provider, scratch, "--codegen-timeout", "2s") as daemon:
        yield daemon


def test_an_edit_is_applied(daemon, vendor, provider, scratch):
    sh("mkdir src; printf 'old\\r\\nline\\r\\n' >src/a.js; chmod 755 src/a.js", scratch)
    provider.answer = lambda call: (200, merged(vendor, "old\nnew"))
    reply = ok(daemon.http.put("/codegen/fastapply/src/a.js", json=EDIT))
    assert (
        (scratch / "src/a.js").read_bytes() == reply["updatedContent"].encode() == b"old\r\nnew\r\n"
    )
    assert (scratch / "src/a.js").stat().st_mode & 0o777 == 0o755
    assert reply["originalContent"] == "old\r\nline\r\n" and reply["success"]
    [call] = provider.calls
    assert call.headers["authorization"] == f"Bearer {KEY}" and KEY not in daemon.sh("env")
    if vendor == "RELACE":
        assert (call.path, reply["provider"]) == ("/v1/code/apply", "relace")
        expected = {"initial_code": "old\r\nline\r\n", "edit_snippet": EDIT["codeEdit"]}
        assert call.json == expected | {"model": "relace-apply-3", "stream": False}
    else:
        assert (call.path, reply["provider"]) == ("/chat/completions", "morphllm")
        content = f"<code>old\r\nline\r\n</code>\n<update>{EDIT['codeEdit']}</update>"
        assert call.json == {
            "model": "auto",
            "messages": [{"role": "user", "content": content}],
            "stream": False,
        }
    ok(daemon.http.put("/codegen/fastapply/new/b.js", json=EDIT))
    assert (scratch / "new/b.js").read_text() == "old\nnew"


def test_a_bad_answer_leaves_the_file(daemon, vendor, provider, scratch):
    file, hang = scratch / "a.js", threading.Event()
    file.write_text("precious")
    answers = {
        "HTTP 401": lambda call: (401, {"error": f"bad key {KEY}"}),
        "is empty": lambda call: (200, merged(vendor, " \n")),
        "no code": lambda call: (200, merged(vendor, None)),
        "cut off": lambda call: (200, b'{"mergedCode": "prec'),
        "leaves parts": lambda call: (200, merged(vendor, EDIT["codeEdit"])),
        "timed out": lambda call: (hang.wait(20) and 200, merged(vendor, "late")),
    }
    if vendor == "MORPH":
        answers["was cut off"] = lambda call: (200, merged(vendor, "prec", "length"))
    for cause, answer in answers.items():
        provider.answer = answer
        reply = daemon.http.put("/codegen/fastapply/a.js", json=EDIT)
        refused(reply, 422, cause)
        assert file.read_text() == "precious" and KEY not in reply.text + daemon.log
    hang.set()

    provider.answer = lambda call: (file.write_text("meantime") and 200, merged(vendor, "new"))
    refused(daemon.http.put("/codegen/fastapply/a.js", json=EDIT), 422, "changed while")
    assert file.read_text() == "meantime"

    provider.calls.clear()
    file.write_bytes(b"\xff\xfe")
    refused(daemon.http.put("/codegen/fastapply/a.js", json=EDIT), 422, "not UTF-8")
    refused(daemon.http.put("/codegen/fastapply/a.js", json={"codeEdit": ""}), 400, "codeEdit")
    assert not provider.calls


def rank_by_content(call):
    """Each file holds its own score."""
    if "codebase" in call.json:
        results = [
            {"filename": it["filename"], "score": float(it["content"])}
            for it in call.json["codebase"]
        ]
    else:
        results = [
            {"index": n, "relevance_score": float(it)}
            for n, it in enumerate(call.json["documents"])
        ]
    return 200, {"results": results}


def test_reranking_sends_only_source_files(daemon, provider, scratch):
    sh(
        """mkdir -p app/{src,.ssh,private,lib/node_modules}; cd app
        echo 0.6 >src/a.ts; echo 0.9 >src/b.js; echo 0.1 >low.ts
        printf 'private/\\r\\n*.log\\r\\n!.env\\r\\n' >.gitignore
        printf 'SECRET\\0' >image.png; ln -s .env link
        echo SECRET | tee .env src/.env.local .ssh/key private/key run.log lib/node_modules/x.js""",
        scratch,
    )
    provider.answer = rank_by_content

    def ranked(path="app", **query):
        reply = ok(daemon.http.get(f"/codegen/reranking/{path}", params={"query": "where"} | query))
        return [(it["path"], it["score"]) for it in reply["files"]]

    assert ranked() == [("app/src/b.js", 0.9), ("app/src/a.ts", 0.6)]
    assert ranked(scoreThreshold=0, filePattern=r"\.ts$") == [
        ("app/src/a.ts", 0.6),
        ("app/low.ts", 0.1),
    ]
    assert ranked("")[0][0] == "app/src/b.js"
    for named in ("app/.ssh", "app/private", f"{scratch}/app/.ssh"):
        assert ranked(named) == []
    assert len(provider.calls) == 3 and "SECRET" not in str(provider.calls)
    refused(daemon.http.get("/codegen/reranking/app/.env?query=a"), 422, "not a directory")
    refused(daemon.http.get("/codegen/reranking/app"), 400, "query")
    refused(daemon.http.get("/codegen/reranking/app?query=a&filePattern=("), 400, "filePattern")


def test_the_workload_users_rights_hold(provider, scratch):
    sh("echo 0.9 | tee open.js closed.js; chmod 600 closed.js", scratch)
    provider.answer = rank_by_content
    with serving("RELACE", provider, scratch, "--user", "nobody") as daemon:
        assert [it["path"] for it in daemon.get("/codegen/reranking/", query="a")["files"]] == [
            "open.js"
        ]
        for path in ("closed.js", "/proc/self/environ"):
            refused(
                daemon.http.put(f"/codegen/fastapply/{path}", json=EDIT), 422, "permission denied"
            )


def test_the_sdk_drives_both(provider, scratch):
    provider.answer = lambda call: (
        rank_by_content(call) if "rank" in call.path else (200, {"mergedCode": "0.8"})
    )

    async def drive(box):
        applied = await box.codegen.fastapply(f"{scratch}/a.js", "edit")
        return applied, await box.codegen.reranking(str(scratch), "where")

    with serving("RELACE", provider, scratch) as daemon:
        applied, ranking = asyncio.run(drive(sandbox_at(daemon.url)))
    assert applied.updated_content == "0.8"
    assert [(it.path, it.score) for it in ranking.files] == [(f"{scratch}/a.js", 0.8)]


def test_without_a_provider_the_answer_is_503():
    with serve(env={"RELACE_API_KEY": "", "MORPH_API_KEY": ""}) as daemon:
        refused(daemon.http.put("/codegen/fastapply/a", json=EDIT), 503, "RELACE_API_KEY")
        refused(daemon.http.get("/codegen/reranking/a?query=a"), 503, "RELACE_API_KEY")

"""`/mcp`, through the official Python client."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, MCPError

from harness import eventually, mounted, sh
from harness.daemon import serve
from harness.web import listener

ALWAYS = """
    processesList processExecute processGet processGetLogs processStop processKill
    fsGetWorkingDirectory fsListDirectory fsReadFile fsWriteFile fsEditFile fsDeleteFileOrDirectory
    codegenFileSearch codegenGrepSearch codegenReadFileRange codegenListDir sandboxListChanges
""".split()


class Tools:
    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def listed(self):
        return {tool.name: tool for tool in self.portal.call(self.client.list_tools).tools}

    def call(self, tool, **arguments):
        result = self.portal.call(self.client.call_tool, tool, arguments)
        assert not result.is_error, result.content
        return result.structured_content

    def error(self, tool, **arguments):
        result = self.portal.call(self.client.call_tool, tool, arguments)
        assert result.is_error, result
        return result.content[0].text


@contextmanager
def connect(daemon, **options):
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(f"{daemon.url}/mcp", **options)) as client,
    ):
        yield Tools(portal, client)


@pytest.fixture
def tools(daemon):
    with connect(daemon) as tools:
        yield tools


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_both_handshakes_list_the_tools(daemon, work, mode):
    with connect(daemon, mode=mode) as tools:
        listed = tools.listed()
        assert sorted(listed) == sorted(ALWAYS)
        execute = listed["processExecute"].input_schema
        assert execute["required"] == ["command"] and "stdin" not in execute["properties"]
        assert listed["fsReadFile"].annotations.read_only_hint
        assert tools.call("fsGetWorkingDirectory") == {"path": str(work)}
        assert "identifier" in tools.error("processGet")
        with pytest.raises(MCPError, match="no tool codegenRerank"):
            tools.call("codegenRerank", path=".", query="x")


def test_it_is_behind_the_token_and_takes_only_posts(token_flags):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    headers = {"Accept": "application/json, text/event-stream", "Host": "box.example"}
    with serve(*token_flags, token="secret") as daemon:
        assert httpx.post(f"{daemon.url}/mcp", json=request).status_code == 401
        assert daemon.http.post("/mcp", json=request, headers=headers).json()["result"]["tools"]
        assert daemon.http.get("/mcp").status_code == 405


def test_processes(tools):
    command = "echo $PWD $A; exit 3"
    done = tools.call("processExecute", command=command, env={"A": "a"}, waitForCompletion=True)
    assert (done["status"], done["exitCode"], done["logs"]) == ("failed", 3, "/ a\n")
    assert tools.call("processGet", identifier=done["pid"])["command"] == command

    slow = {"command": "echo up; sleep 60", "waitForCompletion": True, "timeout": 1}
    assert tools.call("processExecute", name="slow", **slow)["pollRequired"]
    assert tools.call("processGetLogs", identifier="slow") == {"logs": "up\n"}
    assert "already exists" in tools.error("processExecute", name="slow", command="true")
    tools.call("processExecute", name="other", command="sleep 60", workingDir=None)
    assert [it["status"] for it in tools.call("processesList")["processes"]][1:] == ["running"] * 2
    assert tools.call("processKill", identifier="slow") == {"status": "killed"}
    tools.call("processStop", identifier="other")
    eventually(lambda: tools.call("processGet", identifier="other")["status"] == "stopped")
    assert "before it opened" in tools.error("processExecute", command="false", waitForPorts=[81])
    launcher = {"command": "setsid sleep 60 &", "waitForPorts": [81], "timeout": 1}
    assert "waiting for port 81" in tools.error("processExecute", **launcher)
    assert tools.call("processExecute", **launcher | {"command": "sleep 60"})["pollRequired"]


def test_files(tools, work):
    tools.call("fsWriteFile", path="a/b.txt", content="é\n", permissions="600")
    tools.call("fsWriteFile", path="a/dir", isDirectory=True)
    file = tools.call("fsReadFile", path=f"{work}/a/b.txt")
    assert (file["content"], file["permissions"]) == ("é\n", "600")
    listing = tools.call("fsListDirectory", path="a")
    assert listing == tools.call("codegenListDir", relativeWorkspacePath="a")
    names = [[it["name"] for it in listing["directory"][k]] for k in ("files", "subdirectories")]
    assert names == [["b.txt"], ["dir"]]
    (work / "binary").write_bytes(b"\xff\0")
    assert "not UTF-8" in tools.error("fsReadFile", path="binary")
    for nameless in ("", ".", "./", "a/.."):
        refusal = tools.error("fsDeleteFileOrDirectory", path=nameless, recursive=True)
        assert "working directory" in refusal
    assert "not empty" in tools.error("fsDeleteFileOrDirectory", path="a", isDirectory=True)
    tools.call("fsDeleteFileOrDirectory", path="a", isDirectory=True, recursive=True)
    assert not (work / "a").exists()


def test_edits(tools, work):
    file = work / "f"
    file.write_bytes(b"aaa\r\nb\r\nb\r\n")
    for old, cause in (
        ("", "empty"),
        ("x", "same"),
        ("z", "not found"),
        ("b", "once"),
        ("aa", "once"),
    ):
        assert cause in tools.error("fsEditFile", path="f", oldString=old, newString="x")
    tools.call("fsEditFile", path="f", oldString="aaa\nb", newString="1\n2\nb")
    every = tools.call("fsEditFile", path="f", oldString="b", newString="c", replaceAll=True)
    assert every == {"path": str(file), "occurrencesReplaced": 2}
    assert file.read_bytes() == b"1\r\n2\r\nc\r\nc\r\n"

    def edit(n):
        tools.call("fsEditFile", path="f", oldString=f"<{n}>", newString=f"{n},")

    file.write_text("".join(f"<{n}>" for n in range(8)))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(edit, range(8)))
    assert file.read_text() == "0,1,2,3,4,5,6,7,"


def test_edits_side_by_side_of_a_lower_layers_files_all_hold(scratch):
    sh("mkdir lower upper work; for n in $(seq 40); do echo abcdefgh >lower/$n; done", scratch)
    layers = f"lowerdir={scratch}/lower,upperdir={scratch}/upper,workdir={scratch}/work"
    with (
        mounted(scratch / "root", "-t", "overlay", "-o", layers, "overlay") as root,
        serve() as daemon,
        connect(daemon) as tools,
        ThreadPoolExecutor(8) as pool,
    ):

        def edit(file, old):
            tools.call("fsEditFile", path=str(file), oldString=old, newString=old.upper())

        for file in list(root.iterdir()):
            list(pool.map(edit, [file] * 8, "abcdefgh"))
            assert file.read_text() == "ABCDEFGH\n"


def test_searches(tools, work):
    def grep(query, **options):
        found = tools.call("codegenGrepSearch", query=query, **options)["matches"]
        return [(it["data"]["path"]["text"], it["data"]["line_number"]) for it in found]

    sh(
        r"""mkdir src tests node_modules; printf 'fn one()\r\n\r\n  fn Two()\r\n' >src/main.rs
        echo 'fn test()' | tee tests/t.rs notes.md .env >node_modules/x.rs; printf 'fn a()\0' >bin
        seq 100000 199999 >numbers""",
        work,
    )
    main = [("src/main.rs", 1), ("src/main.rs", 3)]
    assert grep(r"fn \w+\(\)$") == [("notes.md", 1), *main, ("tests/t.rs", 1)]
    assert grep("fn", includePattern="*.rs", excludePattern="tests") == main
    assert grep("^fn", includePattern="src/**") == main[:1]
    assert grep("two") == main[1:] and grep("two", caseSensitive=True) == []
    (work / "a.cs").write_text("using A;\r\nusing B;\r\n", "utf-8-sig")
    assert grep("^using") == [("a.cs", 1), ("a.cs", 2)]
    assert grep("^$") == [("src/main.rs", 2)]
    assert grep(r"^\d{1,5}$") == [] and grep("^199999$") == [("numbers", 100000)]
    assert tools.call("codegenGrepSearch", query=r"\d")["truncated"]
    assert "query" in tools.error("codegenGrepSearch", query="(")
    assert tools.call("codegenFileSearch", query="smain")["matches"] == [f"{work}/src/main.rs"]

    lines = {"targetFile": "numbers", "endLineOneIndexedInclusive": 200000}
    tail = tools.call("codegenReadFileRange", startLineOneIndexed=99999, **lines)
    assert (tail["content"], tail["endLine"]) == ("199998\n199999\n", 100000)
    assert "only 100000" in tools.error("codegenReadFileRange", startLineOneIndexed=100001, **lines)


def test_a_provider_adds_its_tools(flags, work):
    answer = {"mergedCode": "new\n", "results": [{"filename": "f.py", "score": 0.9}]}
    (work / "f.py").write_text("old\n")
    with listener() as relace:
        relace.answer = lambda call: (200, answer)
        env = {"RELACE_API_KEY": "key", "RELACE_BASE_URL": relace.url}
        with serve(*flags, env=env, cwd=work) as daemon, connect(daemon) as tools:
            assert set(tools.listed()) - set(ALWAYS) == {"codegenEditFile", "codegenRerank"}
            tools.call("codegenEditFile", targetFile="f.py", instructions="renew", codeEdit="new")
            ranked = tools.call("codegenRerank", path=".", query="what")["files"]
            assert ranked == [{"path": f"{work}/f.py", "content": "new\n", "score": 0.9}]


def test_changes_are_listed(site, image):
    with site.run(image) as box, connect(box.daemon) as tools:
        box.daemon.sh("cd /app; echo changed >config; rm old; echo 12345 >new; touch /apple")
        listed = tools.call("sandboxListChanges", path="/app")
        kinds = {it["path"]: it["kind"] for it in listed["changes"] if it["path"] != "/app"}
        assert kinds == {"/app/config": "modified", "/app/new": "added", "/app/old": "deleted"}
        cut = tools.call("sandboxListChanges", limit=1)
        assert len(cut["changes"]) == 1 and cut["total"] > listed["total"]
        box.daemon.sh("rm -r /app")
        gone = tools.call("sandboxListChanges", path="/app/config")["changes"]
        assert [(it["path"], it["kind"]) for it in gone] == [("/app", "deleted")]


def test_tools_have_only_the_workload_users_rights(flags, work):
    (work / "private").write_text("secret")
    (work / "private").chmod(0o600)
    with serve(*flags, "--user", "nobody", cwd=work) as daemon, connect(daemon) as tools:
        assert "permission denied" in tools.error("fsReadFile", path="private")
        assert tools.call("codegenGrepSearch", query="secret")["matches"] == []
        assert "needs a token" in tools.error("sandboxListChanges")

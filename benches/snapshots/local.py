"""Diffs, and archives in files, beside rsync, GNU tar and zstd."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness import SANDKEEP, mounted, run, sandkeep, sh
from harness.daemon import Daemon, ok
from measure import Contender, Running, command, race, script, warm_memory
from results import Section
from snapshots.setting import CHANGES, TAR, Setting, export, floor, image, pid_of
from workloads import DEPS, forget_cache

DIFFS, EXPORTS = Section("Diff"), Section("Export to a file")
RESTORES = Section("Restore from a file")


def list_changes(daemon: Daemon) -> None:
    call = {"name": "sandboxListChanges", "arguments": {}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
    accept = {"Accept": "application/json, text/event-stream"}
    assert "lodash" in str(ok(daemon.http.post("/mcp", json=request, headers=accept)))


def diff(setting: Setting) -> None:
    small = replace(setting, image=image("small", DEPS / "lodash"))
    for size, it in (("", setting), (", image a hundredth the size", small)):
        with it.apart() as site:
            plain, box = it.changed(site, "edit"), site.box(it.image)
            box.overlay.sh(CHANGES["edit"])
            inside = command(*box.prefix, "/run/sandkeep-binary", "diff", "/")
            with box.serve() as daemon:
                dry_run, served = partial(export, daemon, dryRun=True), pid_of(daemon)
                costs = race(
                    Contender("command", command(SANDKEEP, "diff", plain.root)),
                    Contender("command, upper layer hidden", inside),
                    Contender("REST, hidden", dry_run, servers=served),
                    Contender("MCP, hidden", partial(list_changes, daemon), servers=served),
                    Contender(
                        "rsync", script(f"rsync -aHAXni --delete {plain.root}/ {plain.lower}/")
                    ),
                    rounds=it.rounds,
                )
        rsync = costs.pop("rsync")
        for name, ours in costs.items():
            DIFFS.compare(f"edit, {name}{size}", ours, "rsync", rsync, None if size else 200)


def files(setting: Setting, workload: str) -> None:
    with setting.apart() as site:
        source = setting.changed(site, workload)
        ours, theirs = site.base / "ours.tar", site.base / "theirs.tar"
        if workload in ("deps", "venv", "target"):
            compressed(setting, workload, source.root, source.upper, site.base / "a.tar.zst")
        # One archive at a time, so that the largest workloads fit in memory.
        clear = partial(sh, "rm -f ./*.tar", site.base)
        make = command(SANDKEEP, "export", source.root, ours)
        tar = script(f"{TAR} -cf {theirs} -C {source.upper} .")
        size = shutil.disk_usage(source.upper).used
        warm_memory(size)
        costs = race(
            Contender("floor", partial(floor, "export", source.upper, ours), clear),
            Contender("ours", make, clear),
            Contender("tar", tar, clear),
            rounds=setting.rounds,
        )
        EXPORTS.compare(workload, costs["ours"], "tar -c", costs["tar"], 2, costs["floor"])
        peak = costs["ours"].peak_mib or 0

        def extract() -> object:
            return script(f"{TAR} -xf {ours} -C {setting.target.root}")()

        def restore() -> object:
            return command(SANDKEEP, "restore", ours, setting.target.root)()

        def restore_piped() -> object:
            return script(f"cat {ours} | {SANDKEEP} restore - {setting.target.root}")()

        def bare(layer: str) -> object:
            return floor("restore", source.upper, ours, getattr(setting.target, layer))

        clear()
        make()
        fresh = setting.fresh_target
        contenders = [
            Contender("floor", partial(bare, "root"), fresh),
            Contender("tar", extract, fresh),
            Contender("mounted", restore, fresh),
            Contender("floor beneath", partial(bare, "upper"), fresh),
            Contender("run", lambda: Running(setting.first_command("--from", ours)), fresh),
        ]
        if workload in ("deps", "big"):
            contenders.append(Contender("pipe", restore_piped, fresh))
        warm_memory(size)
        costs = race(*contenders, rounds=setting.rounds)
        setting.leftovers.close()
        peer = ("tar -x", costs["tar"])
        RESTORES.compare(f"{workload}, into an overlay", costs["mounted"], *peer, 2, costs["floor"])
        RESTORES.compare(
            f"{workload}, `run --from`", costs["run"], *peer, 3, costs["floor beneath"]
        )
        if "pipe" in costs:
            RESTORES.compare(f"{workload}, from a pipe", costs["pipe"], *peer)
        entries = json.loads(sandkeep("inspect", ours, "--json").stdout)["manifest"]["added"]
        peak = max(peak, costs["mounted"].peak_mib or 0)
        job = f"{workload} ({entries:,} entries), export or restore"
        Section("Memory of snapshots").value(job, peak, "MiB", 64 + entries * 300 / 2**20)


def compressed(setting: Setting, workload: str, root: Path, upper: Path, archive: Path) -> None:
    clear = partial(archive.unlink, missing_ok=True)
    costs = race(
        Contender("ours", command(SANDKEEP, "export", root, archive), clear),
        Contender("floor", partial(floor, "export", upper, archive), clear),
        Contender("zstd", script(f"{TAR} -c -C {upper} . | zstd -qT0 -3 >{archive}"), clear),
        rounds=setting.rounds,
    )
    clear()
    peer = ("tar, zstd -T0", costs["zstd"])
    EXPORTS.compare(f"{workload}, compressed", costs["ours"], *peer, 1.5, costs["floor"])


def cold(setting: Setting) -> None:
    """The upper layer is on ext4, in a file on a real disk, and nothing of it is cached."""
    with setting.apart() as site:
        disk = setting.image.with_name("cold.ext4")
        site.stack.callback(disk.unlink)
        run("mkfs.ext4", "-qF", "-N", 100000, disk, "2G")
        storage = site.stack.enter_context(mounted(site.directory("ext4"), "-o", "loop", disk))
        lower, root, archive = site.mount(setting.image), site.directory("root"), site.base / "a"
        upper = storage / "upper"
        sh(f"mkdir upper work; cd upper; {CHANGES['deps']}", storage, timeout=600)
        layers = f"lowerdir={lower},upperdir={upper},workdir={storage}/work"

        def chill() -> None:
            setting.leftovers.close()
            archive.unlink(missing_ok=True)
            forget_cache(storage)
            setting.leftovers.enter_context(mounted(root, "-t", "overlay", "-o", layers, "overlay"))

        costs = race(
            Contender("ours", command(SANDKEEP, "export", root, archive), chill),
            Contender("tar", script(f"{TAR} -cf {archive} -C {upper} ."), chill),
            rounds=setting.rounds,
        )
        setting.leftovers.close()
    EXPORTS.compare("deps, on ext4 with a cold cache", costs["ours"], "tar -c", costs["tar"], 2)

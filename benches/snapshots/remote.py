"""Archives in MinIO, beside curl, and the checkpoints and lazy restores that use them."""

import os
import statistics
import subprocess
from functools import partial
from pathlib import Path

from harness import SANDKEEP, background, eventually, sandkeep, sh
from harness.daemon import Daemon, ok
from harness.overlay import Overlay
from harness.s3 import BUCKET, S3
from measure import Contender, Running, Sample, command, race, sample, script, typical
from results import Section
from snapshots.setting import CHANGES, TAR, Setting, export, floor, pid_of
from workloads import DEPS

TRANSFERS, CHECKPOINTS = Section("Snapshots through S3"), Section("Checkpoints")
# As many connections as sandkeep has, with two pieces for each.
PARALLEL_CURL, PIECES = "curl -Z --parallel-max 12 --parallel-immediate", 24


def in_parts(store: S3, archive: Path) -> str:
    """A command that sends the finished archive."""
    sh(f"split -n{PIECES} {archive} {archive}-", archive.parent)
    parts = archive.parent.glob(f"{archive.name}-*")
    puts = " ".join(f"-T {it} '{store.put_url(it.name)}'" for it in parts)
    return f"{PARALLEL_CURL} -sf {puts}"


def upload_floor(name: str, tree: Path, sending: str, sink: object = "/dev/null") -> Contender:
    """Nothing can be sent before the scan, since the manifest comes first."""
    return Contender(name, script(f"$FLOOR export {tree} {sink} | (read; {sending}; cat)"))


def after_freeze(root: Path, bare: Contender) -> Contender:
    """An export by REST first makes the root read-only, upon which the kernel drops its cached names."""
    freeze = command("mount", "--options-mode", "ignore", "-o", "remount,ro", root)
    return Contender(bare.name, lambda: (freeze(), bare.job()))


def uploads(setting: Setting, store: S3, where: str) -> None:
    is_near, rest = store is setting.s3, "REST, multipart, upper layer hidden"
    with setting.apart() as site:
        box, theirs = site.box(setting.image), site.base / "theirs.tar"
        source = setting.changed(site, "deps")
        box.overlay.sh(CHANGES["deps"])
        sh(f"{TAR} -cf {theirs} -C {source.upper} .", site.base)
        save = partial(command, SANDKEEP, "export", source.root)
        whole = f"curl -sfT {theirs} '{store.put_url('theirs.tar')}'"
        parts, presigned = in_parts(store, theirs), list[object]()
        through_overlay = upload_floor(f"floor of {rest}", box.overlay.root / "node_modules", parts)
        with box.serve() as daemon:
            contenders = [
                Contender("curl", script(whole)),
                upload_floor("floor of `s3://`", source.upper, parts),
                after_freeze(box.overlay.root, through_overlay),
                Contender("`s3://`", save(f"s3://{BUCKET}/ours.tar", env=store.env)),
                Contender(
                    rest,
                    lambda: export(daemon, multipart=presigned.pop()),
                    lambda: presigned.append(store.multipart("ours.tar", 40, 32 << 20)),
                    pid_of(daemon),
                ),
            ]
            if is_near:
                contenders.append(upload_floor("floor of one PUT", source.upper, whole))
                contenders.append(Contender("one PUT", save(store.put_url("ours.tar"))))
            costs = race(*contenders, rounds=setting.rounds)
        compressed_upload(setting, store, where, source, site.base / "theirs.tar.zst")
    curl = costs.pop("curl")
    for how in (name for name in costs if not name.startswith("floor")):
        job, target = f"export deps {where}, {how}", 1 / 1.15 if is_near else 4
        TRANSFERS.compare(job, costs[how], "curl -T alone", curl, target, costs[f"floor of {how}"])


def compressed_upload(
    setting: Setting, store: S3, where: str, source: Overlay, staged: Path
) -> None:
    stage = f"{TAR} -c -C {source.upper} . | zstd -qT0 -3 >{staged}"
    sh(f"{stage}; ln -s /dev/null null.zst", staged.parent)
    theirs = f"{stage}; curl -sfT {staged} '{store.put_url(staged.name)}'"
    ours = command(SANDKEEP, "export", source.root, f"s3://{BUCKET}/ours.tar.zst", env=store.env)
    costs = race(
        Contender("ours", ours),
        Contender("zstd", script(theirs)),
        upload_floor("floor", source.upper, in_parts(store, staged), staged.with_name("null.zst")),
        rounds=setting.rounds,
    )
    job = f"export deps {where}, `s3://`, compressed"
    TRANSFERS.compare(
        job, costs["ours"], "tar, zstd -T0, curl -T", costs["zstd"], 1.5, costs["floor"]
    )


def downloads(setting: Setting, store: S3, where: str) -> None:
    url, daemons = store.get_url("ours.tar"), list[Daemon]()

    def extract() -> object:
        theirs = store.get_url("theirs.tar")
        return script(f"curl -sf '{theirs}' | {TAR} -x -C {setting.target.root}")()

    def fresh_daemon() -> None:
        setting.leftovers.close()
        box = setting.leftovers.enter_context(setting.apart()).box(setting.image)
        daemons[:] = [setting.leftovers.enter_context(box.serve())]

    def bare() -> Sample:
        size = store.client.head_object(Bucket=BUCKET, Key="ours.tar")["ContentLength"]
        step = size // PIECES + 1
        ranges = [f"-sf -r {at}-{at + step - 1} -o /dev/null {url}" for at in range(0, size, step)]
        curl = f"{PARALLEL_CURL} {' --next '.join(ranges)}"
        making = (os.environ["FLOOR"], "restore", DEPS, "/dev/null", setting.target.root)
        with background(*making, stdout=subprocess.PIPE) as maker:
            assert maker.stdout and maker.stdout.readline()
            cost = sample(lambda: (command(*curl.split())(), maker.wait()))
            assert maker.returncode == 0
        return cost

    first_read = "grep -m1 version /node_modules/typescript/package.json"
    costs = race(
        Contender("floor", bare, setting.fresh_target),
        Contender("curl", extract, setting.fresh_target),
        Contender(
            "command",
            lambda: command(SANDKEEP, "restore", url, setting.target.root)(),
            setting.fresh_target,
        ),
        Contender(
            "REST",
            lambda: ok(daemons[0].http.post("/archive/import", json={"url": url})),
            fresh_daemon,
            lambda: [daemons[0].process.pid],
        ),
        Contender(
            "lazy",
            lambda: Running(setting.first_command("--lazy", "--from", url, script=first_read)),
            setting.leftovers.close,
        ),
        rounds=setting.rounds,
    )
    setting.leftovers.close()
    peer, target = ("curl, tar -x", costs["curl"]), 2 if store is setting.s3 else 4
    for how in ("command", "REST"):
        TRANSFERS.compare(f"restore deps {where}, {how}", costs[how], *peer, target, costs["floor"])
    TRANSFERS.compare(f"first command, lazy restore of deps {where}", costs["lazy"], *peer, 20)


def transfers(setting: Setting, is_far: bool) -> None:
    store, where = (setting.far, "over the slow link") if is_far else (setting.s3, "on loopback")
    uploads(setting, store, where)
    downloads(setting, store, where)


def lazy_big(setting: Setting) -> None:
    for workload in ("deps", "big"):
        with setting.apart() as site:
            root = setting.changed(site, workload).root
            sandkeep("export", root, f"s3://{BUCKET}/{workload}.tar", env=setting.s3.env)

    def start(store: S3, workload: str, file: str) -> Contender:
        flags, read = (
            ("--lazy", "--from", store.get_url(f"{workload}.tar")),
            f"head -c9 {file} | wc",
        )
        return Contender(
            workload,
            lambda: Running(setting.first_command(*flags, script=read)),
            setting.leftovers.close,
        )

    for store, where in ((setting.s3, "on loopback"), (setting.far, "over the slow link")):
        deps = start(store, "deps", "/node_modules/typescript/package.json")
        costs = race(deps, start(store, "big", "/3"), rounds=setting.rounds)
        job = f"first command, lazy restore of big {where}"
        TRANSFERS.compare(job, costs["big"], "the same of deps", costs["deps"], 1)
    setting.leftovers.close()


def edit_and_checkpoint(setting: Setting, daemon: Daemon, layout: str, root: Path) -> None:
    s3, steps, scans = setting.s3, [], []
    daemon.start("while :; do sleep 0.1; done")
    full = export(daemon, url=s3.put_url("0.tar"), live=True)
    for number in range(setting.rounds + 2):
        daemon.sh("echo // >>/node_modules/lodash/map.js")
        request = {"url": s3.put_url(f"{number + 1}.tar"), "parent": s3.get_url(f"{number}.tar")}
        steps.append(export(daemon, live=True, **request))
        scans.append(floor("scan", root / "node_modules"))
    pause = statistics.median(step["pauseMs"] for step in steps)
    CHECKPOINTS.value(f"pause for all of deps, {layout}", full["pauseMs"], "ms")
    job = f"pause for an increment after one edit, {layout}"
    CHECKPOINTS.value(job, pause, "ms", 150, floor=typical(scans))
    share = steps[-1]["size"] / full["size"] * 1e6
    CHECKPOINTS.value("that increment's share of the whole", share, "ppm", 1000)


def checkpoints(setting: Setting) -> None:
    s3, read_all = setting.s3, "find /node_modules -type f -print0 | xargs -0 cat >/dev/null"
    with setting.apart() as site:
        box = site.box(setting.image)
        box.overlay.sh(CHANGES["deps"])
        with box.serve() as daemon:
            edit_and_checkpoint(setting, daemon, "upper layer hidden", box.overlay.root)
    with setting.apart() as site:
        state = site.tmpfs("size=100%") / "state"
        with site.run(setting.image, "--state", state) as sandbox:
            sh(CHANGES["deps"], sandbox.root)
            edit_and_checkpoint(setting, sandbox.daemon, "under `run`", state / "upper")

        flags = ("--from", s3.get_url("0.tar"))
        with (
            site.run(setting.image, *flags) as eager,
            site.run(setting.image, *flags, "--lazy") as lazy,
        ):
            eventually(
                lambda: lazy.daemon.get("/archive/status")["restore"]["state"] == "succeeded", 60
            )
            readers = [
                Contender(name, partial(it.daemon.sh, read_all))
                for name, it in (("lazy", lazy), ("eager", eager))
            ]
            for turn, rounds in (("first", 1), ("again", setting.rounds)):
                costs = race(*readers, rounds=rounds)
                job = f"read all of deps after a lazy download, {turn}"
                CHECKPOINTS.compare(job, costs["lazy"], "restored in full", costs["eager"])

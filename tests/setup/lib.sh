# shellcheck shell=bash
# Shared by tests/run, benches/run and .ci/run. Every installer returns at once when it has
# nothing to do. Debian's packages go to the system; everything else goes to $SANDKEEP_TOOLS.

export SANDKEEP_TOOLS=${SANDKEEP_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/sandkeep-tools}
export PATH=$SANDKEEP_TOOLS/venv/bin:$SANDKEEP_TOOLS/bin:$PATH:/usr/sbin:/sbin
export DO_NOT_TRACK=1 PYTHONDONTWRITEBYTECODE=1

die() {
  echo "$0: $*" >&2
  exit 1
}

# once KEY COMMAND...: runs COMMAND unless it has already succeeded for KEY.
once() {
  local stamp
  stamp=$SANDKEEP_TOOLS/stamps/$(sha256sum <<<"$1" | cut -c1-24)
  shift
  [[ -e $stamp ]] && return
  "$@"
  touch "$stamp"
}

need_debian() {
  local installed
  installed=$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed) || true
  ((installed == $#)) && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

# need_conda SPEC PROGRAM: puts PROGRAM of the conda-forge package SPEC on the PATH.
need_conda() {
  local prefix=$SANDKEEP_TOOLS/conda/$2
  command -v micromamba >/dev/null || die "micromamba is needed to install $1 from conda-forge"
  once "conda $1" micromamba create -y -q -p "$prefix" --override-channels -c conda-forge "$1"
  ln -sf "$prefix/bin/$2" "$SANDKEEP_TOOLS/bin/$2"
}

need_python() {
  [[ -e $SANDKEEP_TOOLS/venv/bin/pip ]] || python3 -m venv "$SANDKEEP_TOOLS/venv"
  once "pip $*" pip install -q "$@"
}

# need_crate NAME VERSION. Built outside the checkout, whose settings would make it static.
need_crate() {
  once "crate $*" env -C / cargo install -q --locked --root "$SANDKEEP_TOOLS" "$1@$2"
}

install_everything() {
  ((EUID == 0)) || die "run this as root: it mounts overlays and FUSE filesystems"
  mkdir -p "$SANDKEEP_TOOLS"/{bin,stamps}
  need_debian g++ python3-venv iproute2 util-linux procps curl tini
  need_python pytest==9.2.0 pytest-timeout==2.4.0 httpx==0.29.0
  local needs
  for needs in tests/*/needs.sh; do
    # shellcheck source=/dev/null
    source "$needs"
  done
}

# build_executable NAME CARGO-ARGS...: prints its path.
build_executable() {
  cargo build "${@:2}" --message-format=json-render-diagnostics |
    sed -n 's/.*"executable":"\([^"]*\/'"$1"'\)".*/\1/p'
}

# build_sandkeep PROFILE
build_sandkeep() {
  build_executable sandkeep --profile "$1"
}

# Runs a command in mount, PID and network namespaces of its own, with a private /run, so that no
# mount, process or port outlives it.
isolated() {
  SANDKEEP_ISOLATED=1 unshare --mount --pid --net --fork --kill-child --mount-proc \
    tini -- sh -ec 'ip link set lo up; mount -t tmpfs -o mode=755 run /run; exec "$@"' sh "$@"
}

# shellcheck shell=bash
need_debian bindfs
BARE_FUSE=${BARE_FUSE:-$(build_executable bare-fuse --release --example bare-fuse)}
export BARE_FUSE

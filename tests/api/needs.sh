# shellcheck shell=bash
need_debian acl attr busybox-static
need_python blaxel==0.4.24 'k8s-agent-sandbox[async]==1.0.11' grpcio==1.86.1 grpcio-reflection==1.86.1 \
  protobuf==7.37.1 schemathesis==4.32.5
node -e 'process.exit(parseInt(process.versions.node) < 26 ? 1 : 0)' || die "the tests need Node.js 26 or later"
once "npm @blaxel/core 0.3.21" npm install --prefix "$SANDKEEP_TOOLS/blaxel-js" --silent \
  --ignore-scripts --no-audit --no-fund @blaxel/core@0.3.21

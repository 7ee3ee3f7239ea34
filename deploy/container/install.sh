#!/usr/bin/env bash
# All of the image's set-up: installs this checkout in /opt/slotstream, as root on a bare Debian 12.
# DEVICE is cpu or cuda. TORCH_INDEX is where torch comes from; empty means pip's own index.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
prefix=/opt/slotstream
case ${DEVICE:=cpu} in
  cpu) : "${TORCH_INDEX=https://download.pytorch.org/whl/cpu}" ;;
  cuda) KEEP_COMPILER=1 ;; # Triton builds its launchers with it.
  *) echo "DEVICE is cpu or cuda, not $DEVICE" >&2 && exit 2 ;;
esac
export DEBIAN_FRONTEND=noninteractive PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=$checkout/constraints.txt

apt-get update
apt-get install --yes --no-install-recommends ca-certificates curl python3 libgomp1
apt-get install --yes --no-install-recommends g++ python3-venv
if [ "${KEEP_COMPILER:-0}" = 1 ]; then
  apt-get install --yes --no-install-recommends python3-dev
fi

python3 -m venv $prefix
$prefix/bin/pip install --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
# From a copy, because pip builds in place and the checkout is read-only.
copy=$(mktemp -d)
cp -r "$checkout"/{LICENSE,README.md,pyproject.toml} "$copy"
cp -r "$checkout"/{cache_daemon,decoder_svc,encoder_svc,model_runtime,protos,slotstream} "$copy"
$prefix/bin/pip install "${copy}[wyoming]"
rm -r "$copy"
$prefix/bin/python -P -m model_runtime.kernels
install "$checkout/deploy/container/slotstream-ready" $prefix/bin

if [ "${KEEP_COMPILER:-0}" != 1 ]; then
  apt-get purge --yes --autoremove g++ python3-venv
fi
apt-get clean
rm -rf /var/lib/apt/lists/*

groupadd --gid 10001 slotstream
useradd --uid 10001 --gid 10001 --home-dir /nonexistent --shell /usr/sbin/nologin slotstream
# Writable by group 0 too, for platforms that choose the user's id themselves.
install -d -o 10001 -g 0 -m 775 /var/lib/slotstream

#!/usr/bin/env bash
# Installs this checkout, and what it needs, on a Debian or Ubuntu node whose python3 is 3.11 or
# later. Safe to run again.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
state=~/.slotstream

apt_install() {
  # A new cloud machine may still be running its own updates.
  sudo apt-get -o DPkg::Lock::Timeout=600 update
  sudo DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install --yes "$@"
}

command -v redis-server >/dev/null || apt_install redis-server
command -v g++ >/dev/null || apt_install g++

install -d -m 700 "$state"
if [ ! -x "$state/venv/bin/pip" ]; then
  # The headers are for the compiled decoder step.
  apt_install python3-venv python3-dev
  python3 -m venv "$state/venv"
fi
rm -rf "$checkout/build"
"$state/venv/bin/pip" install --quiet --constraint "$checkout/constraints.txt" "$checkout"

line="source '$checkout/deploy/env.sh'"
grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >>~/.bashrc

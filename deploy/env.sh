# shellcheck shell=bash
# Sourced by the scripts beside it, and by ~/.bashrc so that `ray down` and `ray exec` work.
export PATH="$HOME/.slotstream/venv/bin:$PATH"
export RAY_USAGE_STATS_ENABLED=0
export RAY_USAGE_STATS_REPORT_URL=disabled://

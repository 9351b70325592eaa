#!/bin/sh
# job.sh JOB BUSYBOX INPUT [WRAPPER]...: runs a real, branchy program over a text file.

job=$1 busybox=$2 input=$3
shift 3
# shellcheck disable=SC2016 # awk's own variables
case $job in
awk) exec "$@" "$busybox" awk '{ for (i = 1; i <= NF; i++) seen[$i]++ }' "$input" ;;
bzip2) exec "$@" "$busybox" bzip2 -c "$input" ;;
gzip) exec "$@" "$busybox" gzip -9 -c "$input" ;;
sort) exec "$@" "$busybox" sort "$input" ;;
esac >/dev/null

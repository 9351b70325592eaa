#!/bin/sh
# job.sh JOB BUSYBOX INPUT [WRAPPER]...: runs a real, branchy program over a text file.
# xz, which has two threads, is taken with its libraries from busybox's folder.

job=$1 busybox=$2 input=$3
shift 3
# shellcheck disable=SC2016 # awk's own variables
case $job in
awk) exec "$@" "$busybox" awk '{ for (i = 1; i <= NF; i++) seen[$i]++ }' "$input" ;;
bzip2) exec "$@" "$busybox" bzip2 -c "$input" ;;
gzip) exec "$@" "$busybox" gzip -9 -c "$input" ;;
xz)
	folder=${busybox%/*}
	exec "$@" "$folder/ld-linux-x86-64.so.2" --library-path "$folder" "$folder/xz" -T2 --block-size=256KiB -c "$input"
	;;
sort) exec "$@" "$busybox" sort "$input" ;;
esac >/dev/null

#!/bin/sh
# The kernel's own test of cache monitoring. It passes any result within 2 MB, so the span is 10 MiB.

. /guest-tests/lib.sh

resctrl_tests -t cmt -n 10 >tap.txt 2>&1
grep -E 'span|diff|occu' tap.txt
same cmt "$(grep -E '^(not )?ok' tap.txt)" 'ok 1 CMT: test'
finish

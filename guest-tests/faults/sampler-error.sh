#!/bin/sh
# After an alert that reports an error, the driver ends that recording. The next one starts afresh.

. /guest-tests/faults/lib.sh

for _ in first second; do
	sample 10007 4 10000000
	verdict sampling-starts "$samples samples" test "$samples" -gt 0
	same sampling-stops "$last_samples" 0
done
finish_fault

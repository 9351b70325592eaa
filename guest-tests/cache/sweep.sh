#!/bin/sh
# sweep.sh EVENT:KIB:WRITE:SHARE...: sweeping that many KiB makes the event occur for SHARE percent
# of the lines touched.

. /guest-tests/lib.sh

for case; do
	IFS=: read -r event kib write share <<-END
		$case
	END
	rounds=$((262144 / kib))
	short=$(count "$event:u" workload sweep "$kib" 1 "$write")
	long=$(count "$event:u" workload sweep "$kib" $((1 + rounds)) "$write")
	near "$event-$kib-kib" "$(awk "BEGIN { printf \"%.2f\", 100 * ($long - $short) / ($rounds * $kib * 16) }")" "$share" 3
done
finish

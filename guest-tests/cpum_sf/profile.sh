#!/bin/sh
# profile.sh EVENT:RATE:SCOPE...: profiles the 75/25 job in each way, such as cycles:-F4000:-a.
# No rate here is above 10 kHz, and no sample is throttled.

. /guest-tests/cpum_sf/lib.sh

for way; do
	IFS=: read -r event rate scope <<-END
		$way
	END
	check_split "$way" 2 "$event" "$rate" ${scope:+"$scope"} workload split 40000000
done

# Each sample's mode must agree with where its address is.
kernel_symbols shown
record modes rB0000 -c 50021 workload half_system 300
tabulate
kernel=$(samples_in 'workload +\\[k\\] [a-z_]') user=$(samples_in 'workload +\\[\\.\\] [a-z_]')
verdict kernel-samples "$kernel" test "$kernel" -ge 50
verdict user-samples "$user" test "$user" -ge 50
near samples-with-symbols $((kernel + user)) "$(samples_in .)" 2%
same kernel-code-in-user-mode "$(samples_in '\\[\\.\\] .*chacha')" 0
same user-code-in-kernel-mode "$(samples_in '\\[k\\] half_system')" 0
finish_sampling

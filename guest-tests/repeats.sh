#!/bin/sh
# repeats.sh ROUNDS: counts and samples again and again, for the rules to watch.

. /guest-tests/lib.sh
. /guest-tests/rounds.sh

# shellcheck disable=SC2317 # `succeeds` calls it
round() {
	set -e
	count_round
	[ $(($1 % 2)) = 0 ] && how=-c100003 || how=-F1000
	perf record -q -B -N --no-bpf-event -o perf.data -e cycles "$how" sh -c "$JOB"
}

for number in $(seq "$1"); do
	succeeds "round-$number" round "$number"
done
same sampled-event "$(perf evlist -i perf.data | head -n 1)" cycles
finish

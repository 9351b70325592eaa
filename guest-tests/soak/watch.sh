#!/bin/sh
# watch.sh LABEL GUEST-KIB COMMAND...: runs a machine, and as its guest starts each round states
# `kib/LABEL/NAME` and `descriptors/LABEL/NAME` for its process and that one's children.

label=$1 guest_kib=$2
shift 2

# The anonymous memory of a process, but for two mappings of fixed size that fill up by themselves:
# the guest's RAM, and QEMU's buffer of translated code.
kib() {
	awk -v guest="$guest_kib" '
		/^[0-9a-f]+-/ { skip = $2 == "rwxp" }
		$1 == "Size:" && !skip && !found && $2 >= guest { skip = found = 1 }
		($1 == "Anonymous:" || $1 == "Swap:") && !skip { sum += $2 }
		END { print sum + 0 }' "$1/smaps"
}

measure() {
	for status in "/proc/$1/status" $(grep -l -s -E "^PPid:[[:space:]]+$1\$" /proc/[0-9]*/status); do
		folder=${status%/*}
		read -r name <"$folder/comm"
		echo "fact kib/$label/$name $(kib "$folder")"
		set -- "$folder"/fd/*
		echo "fact descriptors/$label/$name $#"
	done
}

{
	sh -c 'echo $$; exec "$@"' sh "$@"
	echo "status $?"
} | {
	read -r pid
	while IFS= read -r line; do
		case $line in
		"status "*) exit "${line#* }" ;;
		"round "*) measure "$pid" ;;
		esac
		printf '%s\n' "$line"
	done
	exit 1
}

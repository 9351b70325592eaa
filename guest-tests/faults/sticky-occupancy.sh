#!/bin/sh
# A freed RMID stays in limbo for as long as its occupancy is above the threshold.

. /guest-tests/faults/resctrl.sh

threshold=$RESCTRL/info/L3_MON/max_threshold_occupancy
cd "$RESCTRL"/mon_groups || exit 1
# shellcheck disable=SC2046 # one name for each remaining RMID
mkdir $(seq 3 "$(cat "$RESCTRL"/info/L3_MON/num_rmids)")
echo $((352 * 1024)) >"$threshold"
sh -c 'echo $$ >job/tasks'
rmdir job
# The driver looks at limbo once a second.
sleep 1.5
refusal=$(mkdir again 2>&1)
verdict stays-in-limbo "$refusal" test "${refusal%busy}" != "$refusal"
echo $((448 * 1024)) >"$threshold"
tries=0
until [ -d again ] || mkdir again 2>/dev/null || [ $((tries += 1)) -gt 100 ]; do sleep 0.2; done
succeeds leaves-limbo test -d again
finish_fault

/* A job that watches its own count, to show that a snapshot neither loses nor adds to it. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "workload.h"

static volatile sig_atomic_t ended;

static void end(int signal)
{
	(void)signal;
	ended = 1;
}

/*
 * steady ROUNDS: until SIGTERM, runs the known loop in slices and reads its user-mode instructions
 * after each. Prints the slices, and the least and the most that the count moved in one.
 */
JOB(steady)
{
	struct perf_event_attr attr = {
		.size = sizeof(attr),
		.type = PERF_TYPE_HARDWARE,
		.config = PERF_COUNT_HW_INSTRUCTIONS,
		.pinned = 1,
		.exclude_kernel = 1,
		.exclude_hv = 1,
		.exclude_guest = 1,
	};
	int event = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
	REQUIRE(event >= 0);
	signal(SIGTERM, end);

	int64_t before, after, least = INT64_MAX, most = INT64_MIN, slices = 0;
	REQUIRE(read(event, &before, sizeof(before)) == sizeof(before));
	for (; !ended; before = after, slices++) {
		known_loop(arg[0]);
		REQUIRE(read(event, &after, sizeof(after)) == sizeof(after));
		least = after - before < least ? after - before : least;
		most = after - before > most ? after - before : most;
	}
	printf("%" PRId64 " %" PRId64 " %" PRId64 "\n", slices, least, most);
	return 0;
}

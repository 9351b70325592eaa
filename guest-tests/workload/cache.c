/* Jobs whose cache misses are known. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "workload.h"

/* Filling a buffer is one round over it. */
__attribute__((noipa)) static void *filled(uint64_t kib)
{
	return memset(aligned_alloc(4096, kib << 10), 1, kib << 10);
}

static inline void sweep(volatile char *buffer, uint64_t kib, uint64_t rounds, int write)
{
	for (uint64_t round = 0; round < rounds; round++)
		for (size_t at = 0; at < kib << 10; at += 64)
			if (write)
				buffer[at] = 0;
			else
				(void)buffer[at];
}

/* sweep KIB ROUNDS WRITE: touches each line of a buffer in order, that many times. */
JOB(sweep)
{
	sweep(filled(arg[0]), arg[0], arg[1], arg[2]);
	return 0;
}

/*
 * sweep_in_group KIB ROUNDS FLUSH_KIB: first pushes the buffer out of the caches with a larger one,
 * and joins the resctrl group whose `tasks` is standard output. The group gets the rounds alone.
 */
JOB(sweep_in_group)
{
	char *buffer = filled(arg[0]);

	free(filled(arg[2]));
	REQUIRE(dprintf(STDOUT_FILENO, "%d\n", getpid()) > 0);
	sweep(buffer, arg[0], arg[1], 0);
	return 0;
}

/* Jobs whose cache misses are known. */
#include <stdlib.h>
#include <string.h>

#include "workload.h"

/* sweep KIB ROUNDS WRITE: touches each line of a buffer in order, that many times. */
JOB(sweep)
{
	size_t size = arg[0] << 10;
	volatile char *buffer = memset(aligned_alloc(4096, size), 1, size);

	for (uint64_t round = 0; round < arg[1]; round++)
		for (size_t at = 0; at < size; at += 64)
			if (arg[2])
				buffer[at] = 0;
			else
				(void)buffer[at];
	return 0;
}

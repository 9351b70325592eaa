#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "workload.h"

#define MAX_JOBS 64
#define MAX_ARGUMENTS 8

static struct {
	const char *name;
	int (*run)(const uint64_t *arg);
} jobs[MAX_JOBS];
static int job_count;

void register_job(const char *name, int (*run)(const uint64_t *arg))
{
	REQUIRE(job_count < MAX_JOBS);
	jobs[job_count].name = name;
	jobs[job_count++].run = run;
}

void require(int holds, const char *what)
{
	if (!holds) {
		fprintf(stderr, "workload: not true: %s\n", what);
		exit(1);
	}
}

volatile struct perf_event_mmap_page *map_own_counter(uint64_t config1)
{
	struct perf_event_attr attr = {
		.size = sizeof(attr),
		.type = PERF_TYPE_HARDWARE,
		.config = PERF_COUNT_HW_INSTRUCTIONS,
		.config1 = config1,
		.exclude_kernel = 1,
		.exclude_hv = 1,
	};
	int event = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
	REQUIRE(event >= 0);
	void *page = mmap(NULL, getpagesize(), PROT_READ, MAP_SHARED, event, 0);
	REQUIRE(page != MAP_FAILED);
	return page;
}

uint64_t read_own_counter(volatile struct perf_event_mmap_page *page, uint64_t (*read_register)(uint32_t index))
{
	uint64_t count;
	uint32_t sequence;

	do {
		sequence = page->lock;
		uint32_t index = page->index;
		int spare = 64 - page->pmc_width;

		count = page->offset;
		if (index)
			count += (int64_t)(read_register(index - 1) << spare) >> spare;
	} while (page->lock != sequence);
	return count;
}

int main(int argc, char **argv)
{
	uint64_t arg[MAX_ARGUMENTS] = {0};

	REQUIRE(argc >= 2 && argc - 2 <= MAX_ARGUMENTS);
	for (int i = 2; i < argc; i++)
		arg[i - 2] = strtoull(argv[i], NULL, 0);
	for (int i = 0; i < job_count; i++)
		if (!strcmp(jobs[i].name, argv[1]))
			return jobs[i].run(arg);
	fprintf(stderr, "workload: no job %s\n", argv[1]);
	return 2;
}

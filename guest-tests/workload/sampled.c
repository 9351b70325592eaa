/* A job that samples itself, so that a fault's effect can be read off without perf's own noise. */
#include <inttypes.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "workload.h"

#define RING_PAGES 256

/*
 * sampled PERIOD SLICES ROUNDS PAUSE_ROUNDS SLEEP_MICROSECONDS: runs the known loop in slices, and
 * samples its user-mode cycles. After each slice it disables the event, keeps busy, and sleeps.
 * Prints the count, the samples, those in the last quarter of the slices, and the mean number of
 * cycles from an overflow to its sample.
 */
JOB(sampled)
{
	struct perf_event_attr attr = {
		.size = sizeof(attr),
		.type = PERF_TYPE_HARDWARE,
		.config = PERF_COUNT_HW_CPU_CYCLES,
		.sample_period = arg[0],
		.sample_type = PERF_SAMPLE_READ,
		.disabled = 1,
		.exclude_kernel = 1,
		.exclude_hv = 1,
		.exclude_guest = 1,
	};
	int event = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
	REQUIRE(event >= 0);
	struct perf_event_mmap_page *page =
		mmap(NULL, (1 + RING_PAGES) * getpagesize(), PROT_READ | PROT_WRITE, MAP_SHARED, event, 0);
	REQUIRE(page != MAP_FAILED);

	uint64_t last_quarter = 0;
	for (uint64_t left = arg[1]; left; left--) {
		if (left == arg[1] / 4)
			last_quarter = page->data_head;
		REQUIRE(!ioctl(event, PERF_EVENT_IOC_ENABLE, 0));
		known_loop(arg[2]);
		REQUIRE(!ioctl(event, PERF_EVENT_IOC_DISABLE, 0));
		known_loop(1 + arg[3]);
		if (arg[4])
			usleep(arg[4]);
	}

	/* The tail never moves, so the ring never wraps. */
	uint64_t count, samples = 0, late_samples = 0, skid = 0;
	for (uint64_t at = 0; at < page->data_head;) {
		struct {
			struct perf_event_header header;
			uint64_t count;
		} *record = (void *)((char *)page + page->data_offset + at);

		if (record->header.type == PERF_RECORD_SAMPLE) {
			samples++;
			late_samples += at >= last_quarter;
			skid += record->count % arg[0];
		}
		at += record->header.size;
	}
	REQUIRE(read(event, &count, sizeof(count)) == sizeof(count));
	printf("%" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64 "\n", count, samples, late_samples,
	       samples ? skid / samples : 0);
	return 0;
}

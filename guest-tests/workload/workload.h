/* Jobs whose behaviour is known, for the guest tests: `workload JOB [NUMBER]...` */
#pragma once

#include <linux/perf_event.h>
#include <stdint.h>

/* Defines a job. `arg` holds its numbers, then zeros. It returns its exit status. */
#define JOB(name)                                                                   \
	static int name##_job(const uint64_t *arg);                                 \
	__attribute__((constructor)) static void name##_register(void)              \
	{                                                                           \
		register_job(#name, name##_job);                                    \
	}                                                                           \
	static int name##_job(__attribute__((unused)) const uint64_t *arg)

void register_job(const char *name, int (*run)(const uint64_t *arg));

/* Ends the job with a message and status 1 unless `condition` holds. */
#define REQUIRE(condition) require(condition, #condition)
void require(int holds, const char *what);

#define LOOP_INSTRUCTIONS 4

/* Runs LOOP_INSTRUCTIONS instructions, one of them a branch, `rounds` times (at least once). */
static inline __attribute__((always_inline)) void known_loop(uint64_t rounds)
{
	uint64_t a = 0;
#if defined(__x86_64__)
	asm volatile("1: add $3, %1; xor %0, %1; dec %0; jnz 1b" : "+r"(rounds), "+r"(a) : : "cc");
#elif defined(__aarch64__)
	asm volatile("1: add %1, %1, 3; eor %1, %1, %0; subs %0, %0, 1; b.ne 1b"
		     : "+r"(rounds), "+r"(a) : : "cc");
#elif defined(__s390x__)
	asm volatile("1: aghi %1,3; xgr %1,%0; aghi %0,-1; jne 1b" : "+d"(rounds), "+d"(a) : : "cc");
#endif
}

/* Counts this thread's user-mode instructions, and maps the event's page. */
volatile struct perf_event_mmap_page *map_own_counter(uint64_t config1);

/* That event's count, from its page and the architecture's instruction for reading a counter. */
uint64_t read_own_counter(volatile struct perf_event_mmap_page *page, uint64_t (*read_register)(uint32_t index));

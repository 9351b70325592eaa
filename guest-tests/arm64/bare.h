/*
 * Tests that run on QEMU's virt machine with no kernel, for what Linux gives no way to try.
 * They print the same lines as lib.sh. Each PMU's folder supplies the functions at the end.
 */
#pragma once

#include <stdint.h>

#define STRING(text) #text
#define MRS(name) ({ uint64_t read_; asm volatile("mrs %0, " STRING(name) : "=r"(read_) : : "memory"); read_; })
#define MSR(name, value) asm volatile("msr " STRING(name) ", %0; isb" : : "r"((uint64_t)(value)) : "memory")

/* The class of exception that a statement raises. */
#define RAISES(statement) ({ last_class = NOTHING; statement; last_class; })
enum { UNDEFINED = 0, SYSTEM_REGISTER_TRAP = 0x18, NOTHING = 0xff };
extern volatile unsigned last_class, last_level;

void same(const char *name, uint64_t actual, uint64_t expected);

/* Carries on at another exception level, with interrupts masked. */
void move_to_level(unsigned level);

/* The device tree's name for the PMU. */
extern const char compatible[];
int is_counting(void);
/* Starts a counter that interrupts after that many instructions. */
void overflow_after(uint64_t instructions);
/* Does what a handler must, so that the interrupt is no longer asserted. */
void clear_overflow(void);
/* The PMU's own checks. They start at the highest level. */
void check_pmu(unsigned level);

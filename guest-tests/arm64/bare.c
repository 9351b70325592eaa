/* The runtime of the bare tests, and the checks that hold for both PMUs. */
#include "bare.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define UART 0x9000000
#define GICD 0x8000000
#define GICC 0x8010000
#define GICR 0x80a0000
#define GICR_SGI (GICR + 0x10000)
#define TREE ((const char *)0x40000000)
/* Outside the program, so that it lasts through a reset. */
#define BOOTS REGISTER(0x44000000)
#define PMU_INTID 23
#define PSCI_SYSTEM_OFF 0x84000008
#define PSCI_SYSTEM_RESET 0x84000009
#define MASKED_AT(level) (0x3c0 | (level) << 2)
enum { SVC = 0x15, HVC = 0x16 };

/* The program runs on SP_EL0 at every level, and each handler on its level's own stack. */
asm(".globl _start\n"
    "_start: mov x0, 0x43000000; mov sp, x0; msr spsel, 0; mov x0, 0x42000000; mov sp, x0; b main\n"
    ".balign 2048\n"
    "vectors: .rept 8\n"
    "	.balign 128; stp x0, x30, [sp, -160]!; adr x0, on_exception; b 1f\n"
    "	.balign 128; stp x0, x30, [sp, -160]!; adr x0, on_interrupt; b 1f\n"
    ".endr\n"
    "1: .irp n, 1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18; str x\\n, [sp, 8 + 8 * \\n]; .endr\n"
    "blr x0\n"
    ".irp n, 1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18; ldr x\\n, [sp, 8 + 8 * \\n]; .endr\n"
    "ldp x0, x30, [sp], 160; eret");
extern const char vectors[];

volatile unsigned last_class, last_level;
static volatile unsigned interrupts, interrupts_to_ignore;
static unsigned current_level, has_gicv3;

static void print(const char *text)
{
	while (*text)
		REGISTER(UART) = *text++;
}

static void print_number(uint64_t number)
{
	if (number >= 10)
		print_number(number / 10);
	REGISTER(UART) = '0' + number % 10;
}

void same(const char *name, uint64_t actual, uint64_t expected)
{
	print(actual == expected ? "ok " : "FAIL ");
	print(name);
	print(": ");
	print_number(actual);
	print(", expected ");
	print_number(expected);
	print("\n");
}

/* A call returns at the level that it reached. Any other instruction is skipped. */
void on_exception(void)
{
	last_level = MRS(currentel) >> 2;
	last_class = (last_level == 2 ? MRS(esr_el2) : MRS(esr_el1)) >> 26;
	if (last_class == HVC)
		MSR(spsr_el2, MASKED_AT(2));
	else if (last_class == SVC)
		MSR(spsr_el1, MASKED_AT(1));
	else if (last_level == 2)
		MSR(elr_el2, MRS(elr_el2) + 4);
	else
		MSR(elr_el1, MRS(elr_el1) + 4);
}

void on_interrupt(void)
{
	uint32_t id = has_gicv3 ? MRS(icc_iar1_el1) : REGISTER(GICC + 0xc);

	if (id == PMU_INTID && ++interrupts > interrupts_to_ignore)
		clear_overflow();
	if (has_gicv3)
		MSR(icc_eoir1_el1, id);
	else
		REGISTER(GICC + 0x10) = id;
}

#define RETURN_TO(level, from)                                                                 \
	asm volatile("msr spsr_" #from ", %0; adr x9, 1f; msr elr_" #from ", x9; eret; 1:"     \
		     : : "r"((uint64_t)MASKED_AT(level)) : "x9", "memory")

void move_to_level(unsigned level)
{
	if (current_level == 0 && level > 0)
		asm volatile("svc 0" : : : "memory");
	if (current_level < 2 && level == 2)
		asm volatile("hvc 0" : : : "memory");
	if (current_level == 2 && level < 2)
		RETURN_TO(level, el2);
	if (current_level == 1 && level == 0)
		RETURN_TO(level, el1);
	current_level = level;
}

static void enable_pmu_interrupt(void)
{
	has_gicv3 = MRS(id_aa64pfr0_el1) >> 24 & 15;
	if (has_gicv3) {
		REGISTER(GICD) = 0x12; /* Affinity routing, and group 1. */
		REGISTER(GICR + 0x14) = 0; /* GICR_WAKER */
		REGISTER(GICR_SGI + 0x80) = 1 << PMU_INTID; /* GICR_IGROUPR0 */
		REGISTER(GICR_SGI + 0x100) = 1 << PMU_INTID; /* GICR_ISENABLER0 */
		MSR(icc_pmr_el1, 0xff);
		MSR(icc_igrpen1_el1, 1);
	} else {
		REGISTER(GICD) = REGISTER(GICC) = 1;
		REGISTER(GICD + 0x100) = 1 << PMU_INTID; /* GICD_ISENABLER0 */
		REGISTER(GICC + 4) = 0xff; /* GICC_PMR */
	}
}

static void spin(void)
{
	for (volatile int round = 0; round < 10000; round++)
		;
}

/* How many interrupts come while they are unmasked for a while, if the handler ignores some. */
static unsigned interrupts_ignoring(unsigned ignored)
{
	interrupts = 0;
	interrupts_to_ignore = ignored;
	asm volatile("msr daifclr, 2");
	spin();
	asm volatile("msr daifset, 2");
	return interrupts;
}

static void check_interrupt_is_a_level(void)
{
	enable_pmu_interrupt();
	overflow_after(1000);
	same("cleared-overflow-interrupts-once", interrupts_ignoring(0), 1);
	overflow_after(1000);
	same("pending-overflow-interrupts-again", interrupts_ignoring(4), 5);
	overflow_after(1000);
	spin();
	clear_overflow();
	same("overflow-cleared-while-masked-never-interrupts", interrupts_ignoring(0), 0);
}

static int tree_has(const char *text)
{
	for (const char *at = TREE; at < TREE + (1 << 16); at++)
		for (int i = 0; at[i] == text[i];)
			if (!text[++i])
				return 1;
	return 0;
}

void main(void)
{
	unsigned highest = current_level = MRS(currentel) >> 2;

	MSR(vbar_el1, vectors);
	if (highest == 2) {
		MSR(vbar_el2, vectors);
		MSR(sp_el1, 0x43800000);
		MSR(hcr_el2, 1ul << 31); /* EL1 is AArch64. */
	}
	same("device-tree-has-the-pmu", tree_has(compatible), 1);
	same("stopped-after-reset", is_counting(), 0);
	check_pmu(highest);
	move_to_level(1);
	check_interrupt_is_a_level();

	/* Everything runs again after a reset that finds the PMU counting. */
	overflow_after(1000000);
	if (BOOTS)
		print("finished\n");
	register uint64_t function asm("x0") = BOOTS++ ? PSCI_SYSTEM_OFF : PSCI_SYSTEM_RESET;
	if (highest == 2)
		asm volatile("smc 0" : : "r"(function));
	else
		asm volatile("hvc 0" : : "r"(function));
	for (;;)
		asm volatile("wfi");
}

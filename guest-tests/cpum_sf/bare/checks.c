/* A guest with two CPUs and no kernel, for what Linux never does or cannot show. It prints as lib.sh does. */
#include <stdint.h>

#define AT(type, address) (*(volatile type *)(address))
#define ALERT AT(uint32_t, 0x80)
#define EXTERNAL_CODE AT(uint16_t, 0x86)
#define PROGRAM_CODE AT(uint16_t, 0x8e)
#define EXTERNAL_OLD_PSW ((volatile uint64_t *)0x130)
#define PROGRAM_OLD_PSW ((volatile uint64_t *)0x150)
#define EXTERNAL_NEW_PSW ((volatile uint64_t *)0x1b0)
#define RECOVERY_PSW ((volatile uint64_t *)0x210)

#define DISABLED 0x0000000180000000
#define ENABLED_WAIT 0x0102000180000000
#define SUBCLASS 0x20
#define INVALID_ENTRY_ADDRESS 0x80000000
#define INCORRECT_TABLE_ENTRY 0x40000000
#define PROGRAM_REQUEST 0x20000000

enum order { SENSE = 1, RESTART = 6, INITIAL_CPU_RESET = 0xb, SET_ARCHITECTURE = 0x12 };

#define TABLE 0x100000ul
#define BLOCK 0x101000ul
#define TRAILER (BLOCK + 4032)
#define OUTSIDE (1ul << 50)
#define ACTIVE 0x202
#define INTERVAL 1001
#define PER_BLOCK 126

/* Runs an instruction and gives its condition code. */
#define CC(text, ...)                                                                          \
	({                                                                                     \
		int cc;                                                                        \
		asm volatile(text "\nipm %0; srl %0,28" : "=&d"(cc) : __VA_ARGS__ : "cc", "memory"); \
		cc;                                                                            \
	})
#define CHECK(condition) print((condition) ? "ok " : "FAIL ", #condition)

static void print(const char *verdict, const char *text)
{
	static volatile struct {
		uint16_t length, header[3], event_length;
		uint8_t type, flags[3];
		char text[256];
	} __attribute__((aligned(4096))) sccb;
	int end = 0;

	while (*verdict)
		sccb.text[end++] = *verdict++;
	while (*text)
		sccb.text[end++] = *text++;
	sccb.text[end++] = '\n';
	sccb.length = end + 14, sccb.event_length = end + 6, sccb.type = 0x1a;
	CC(".insn rre,0xb2200000,%1,%2", "d"(0x760005), "d"(&sccb));
}

static void open_console(void)
{
	static uint32_t __attribute__((aligned(4096))) masks[7] = {28 << 16, 0, 4, 0, 0x40};

	CC(".insn rre,0xb2200000,%1,%2", "d"(0x780005), "d"(masks));
}

static int lsctl(uint64_t controls, uint64_t interval, uint64_t tear, uint64_t dear)
{
	uint64_t request[4] = {controls, interval, tear, dear};

	return CC("lsctl %1", "Q"(request));
}

static void load_cr0(uint64_t value)
{
	CC("lctlg 0,0,%1", "Q"(value));
}

static uint64_t clock(void)
{
	uint64_t now;

	asm volatile("stck %0" : "=Q"(now) : : "cc");
	return now;
}

/* Runs a loop of four instructions, of four bytes each, for that many intervals. Returns its address. */
static uint64_t spin(uint64_t intervals)
{
	uint64_t rounds = intervals * INTERVAL / 4, address;

	asm volatile("larl %1,1f; 1: aghi %1,1; aghi %1,-1; aghi %0,-1; jne 1b"
		     : "+d"(rounds), "=&d"(address) : : "cc", "memory");
	return address;
}

/* Starts on a ring of one empty block that asks for an alert, with no interruption seen. */
static void start(uint64_t entry, uint64_t link)
{
	lsctl(0, 0, 0, 0);
	AT(uint64_t, TABLE) = entry, AT(uint64_t, TABLE + 8) = link;
	AT(uint64_t, TRAILER) = 1ul << 62, AT(uint64_t, TRAILER + 8) = 0;
	ALERT = EXTERNAL_CODE = 0;
	lsctl(ACTIVE, INTERVAL, TABLE, entry);
}

/* Opens the external mask for a moment. Returns the address at which it was first open. */
static uint64_t open_mask(void)
{
	uint64_t address;

	asm volatile("larl %0,1f; stosm 0x220,1; 1: stnsm 0x220,0xfe" : "=d"(address) : : "memory");
	return address;
}

static int exception_of_qsi(uint64_t address)
{
	PROGRAM_CODE = 0;
	CC("qsi 0(%1)", "a"(address));
	return PROGRAM_CODE;
}

static void instructions(void)
{
	uint64_t information[8];

	PROGRAM_OLD_PSW[1] = 0x1234;
	CHECK(CC("cghi %2,5; qsi 0(%1)", "a"(information), "d"(4l)) == 1);
	CHECK(CC("cghi %2,5; qctri 0(%1)", "a"(information), "d"(6l)) == 2);
	CHECK(CC("cghi %2,5; exrl 0,1f; j 2f; 1: qsi 0(%1); 2:", "a"(information), "d"(5l)) == 0);
	CHECK(information[1] == 800);
	CHECK(PROGRAM_OLD_PSW[1] == 0x1234 && PROGRAM_CODE == 0);
	CHECK(exception_of_qsi(TABLE + 4) == 6);
	CHECK(exception_of_qsi(OUTSIDE) == 5);
	CHECK(lsctl(ACTIVE, 0, TABLE, BLOCK) == 3);
}

static void counters(void)
{
	uint64_t inactive = 0x20000, active = 0x20002, set[6], value;

	CHECK(CC("lcctl %1", "Q"(inactive)) == 0);
	CHECK(CC("scctr %1,%2", "d"(1000l), "d"(1l)) == 0);
	CC("lcctl %1; nopr; nopr; lcctl %2", "Q"(active), "Q"(inactive));
	asm volatile("ecctr %0,%1" : "=d"(value) : "d"(1l) : "cc");
	CHECK(value == 1003);
	CHECK(CC(".insn rsy,0xeb0000000017,%1,1,-5000(%2)", "d"(6l), "a"((char *)set + 5000)) == 0);
	CHECK(set[0] == 3 && set[1] == 1003);
}

static void samples(void)
{
	uint64_t parameter = 0xfeed, in_turn = 0;

	CC("lpp %1", "Q"(parameter));
	start(BLOCK, TABLE | 1);
	uint64_t before = clock(), loop = spin(PER_BLOCK + 10), after = clock();
	lsctl(0, 0, 0, 0);
	/* The interval is one more than a multiple of the loop's length. */
	for (uint64_t entry = BLOCK + 32; entry + 32 < TRAILER; entry += 32)
		in_turn += AT(uint64_t, entry + 40) == loop + (AT(uint64_t, entry + 8) - loop + 4) % 16;
	CHECK(in_turn == PER_BLOCK - 2);
	CHECK(AT(uint64_t, BLOCK + 24) == parameter);
	CHECK(AT(uint64_t, TRAILER + 8) == 10);
	CHECK(before <= AT(uint64_t, TRAILER + 17) && AT(uint64_t, TRAILER + 17) <= after);
}

static void masks(void)
{
	uint64_t wait[2] = {ENABLED_WAIT}, cr0 = SUBCLASS, next;

	load_cr0(SUBCLASS);
	start(BLOCK, TABLE | 1);
	spin(2 * PER_BLOCK);
	CHECK(EXTERNAL_CODE == 0);
	next = open_mask();
	CHECK(EXTERNAL_CODE == 0x1407 && ALERT == PROGRAM_REQUEST && EXTERNAL_OLD_PSW[1] == next);

	load_cr0(0);
	start(BLOCK, TABLE | 1);
	CC("stosm 0x220,%1", "i"(1));
	spin(2 * PER_BLOCK);
	CHECK(ALERT == 0);
	asm volatile("larl %0,1f; lctlg 0,0,%1; 1:" : "=&d"(next) : "Q"(cr0) : "memory");
	CHECK(ALERT == PROGRAM_REQUEST && EXTERNAL_OLD_PSW[1] == next);

	start(BLOCK, TABLE | 1);
	spin(2 * PER_BLOCK);
	asm volatile("larl %0,1f; stg %0,8(%1); lpswe 0(%1); 1:" : "=&d"(next) : "a"(wait) : "cc", "memory");
	CHECK(ALERT == PROGRAM_REQUEST && EXTERNAL_OLD_PSW[0] == ENABLED_WAIT);
}

static uint32_t alert_for(uint64_t entry, uint64_t link)
{
	start(entry, link);
	spin(2 * PER_BLOCK);
	open_mask();
	return ALERT;
}

static void hostility(void)
{
	uint64_t scratch;

	CHECK(alert_for(TABLE | 1, 0) == INCORRECT_TABLE_ENTRY);
	CHECK(alert_for(BLOCK + 8, 0) == INCORRECT_TABLE_ENTRY);
	CHECK(alert_for(0, 0) == INVALID_ENTRY_ADDRESS);
	CHECK(alert_for(OUTSIDE, 0) == INVALID_ENTRY_ADDRESS);
	CHECK(alert_for(BLOCK, OUTSIDE | 1) == (PROGRAM_REQUEST | INVALID_ENTRY_ADDRESS));

	/* A handler whose address does not fit its 24-bit mode. */
	start(OUTSIDE, 0);
	spin(2);
	EXTERNAL_NEW_PSW[0] = PROGRAM_CODE = 0, EXTERNAL_NEW_PSW[1] = OUTSIDE;
	RECOVERY_PSW[0] = DISABLED;
	asm volatile("larl %0,1f; stg %0,0x218; stosm 0x220,1; 1:" : "=&d"(scratch) : : "cc", "memory");
	CHECK(PROGRAM_CODE == 6 && PROGRAM_OLD_PSW[1] == OUTSIDE);
}

static int sampling_state(void)
{
	uint64_t information[8];

	CC("qsi 0(%1)", "a"(information));
	return information[0] >> 32 & ACTIVE;
}

static void signal_processor(uint64_t cpu, uint64_t order)
{
	register uint64_t parameter asm("r1") = 1;

	asm volatile("1: sigp %0,%1,0(%2); jh 1b" : "+d"(parameter) : "d"(cpu), "a"(order) : "cc", "memory");
}

static volatile int state_found;

/* Says what state it found the sampler in, and leaves it active. */
void second_cpu(void)
{
	int state = sampling_state();

	start(BLOCK, TABLE | 1);
	state_found = state;
}

static int state_after(uint64_t order)
{
	state_found = -1;
	signal_processor(1, order);
	signal_processor(1, RESTART);
	while (state_found < 0)
		;
	return state_found;
}

/* A newly started program must not find the sampler writing into its memory. */
static void resets(void)
{
	start(BLOCK, TABLE | 1);
	signal_processor(0, SET_ARCHITECTURE);
	CHECK(sampling_state() == 0);
	CHECK(state_after(SENSE) == 0);
	CHECK(state_after(SENSE) == ACTIVE);
	CHECK(state_after(INITIAL_CPU_RESET) == 0);
	/* QEMU exits only once no CPU is running. */
	signal_processor(1, INITIAL_CPU_RESET);
}

void main(void)
{
	open_console();
	instructions();
	counters();
	samples();
	masks();
	hostility();
	resets();
	print("finished", "");
}

#include <fcntl.h>
#include <linux/reboot.h>
#include <stdio.h>
#include <string.h>
#include <sys/reboot.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "workload.h"

/* kexec: boots /vmlinuz with the present initramfs, and the command line on standard input. */
JOB(kexec)
{
	char line[2048];

	REQUIRE(fgets(line, sizeof(line), stdin) != NULL);
	line[strcspn(line, "\n")] = 0;
	REQUIRE(syscall(SYS_kexec_file_load, open("/vmlinuz", O_RDONLY),
			open("/sys/firmware/initrd", O_RDONLY), strlen(line) + 1, line, 0) == 0);
	REQUIRE(reboot(LINUX_REBOOT_CMD_KEXEC) == 0);
	return 1;
}

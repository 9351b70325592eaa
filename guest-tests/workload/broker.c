/* Jobs for the tests of the broker. */
#include <errno.h>
#include <linux/capability.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "workload.h"

/* greet: sends GET_FEATURES to the broker at $SOCKET, and says whether it answers. */
JOB(greet)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	uint32_t request[3] = {1, 1, 0}, reply[5];
	int broker = socket(AF_UNIX, SOCK_STREAM, 0);

	(void)arg;
	snprintf(address.sun_path, sizeof(address.sun_path), "%s", getenv("SOCKET"));
	REQUIRE(connect(broker, (struct sockaddr *)&address, sizeof(address)) == 0);
	int served = send(broker, request, sizeof(request), MSG_NOSIGNAL) > 0 && read(broker, reply, sizeof(reply)) > 0;
	puts(served ? "served" : "turned away");
	return 0;
}

/* with_capabilities MASK: runs the shell's $COMMAND with no capability but those. */
JOB(with_capabilities)
{
	for (int capability = 0; capability < 64; capability++)
		if (!(arg[0] >> capability & 1))
			REQUIRE(prctl(PR_CAPBSET_DROP, capability) == 0 || errno == EINVAL);
	return execl("/bin/sh", "sh", "-c", getenv("COMMAND"), NULL);
}

/*
 * take_turns ROUNDS: two processes wake each other that many times. One of them first joins the
 * resctrl group whose `tasks` is standard output.
 */
JOB(take_turns)
{
	int ends[2];
	char byte = 0;

	REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
	int child = fork() == 0;
	if (child)
		REQUIRE(dprintf(STDOUT_FILENO, "%d\n", getpid()) > 0);
	for (uint64_t round = 0; round < arg[0]; round++)
		REQUIRE(write(ends[child], &byte, 1) == 1 && read(ends[child], &byte, 1) == 1);
	wait(NULL);
	return 0;
}

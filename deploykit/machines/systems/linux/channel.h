/* A program's end of a connection to channel.py. It works under qemu too. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* Gives -1 if nothing answers. */
static int open_channel(void) {
    const char *path = getenv("DEPLOYKIT_CHANNEL");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path ? path : "");
    const int channel = socket(AF_UNIX, SOCK_STREAM, 0);
    if (!connect(channel, (struct sockaddr *)&address, sizeof address)) return channel;
    close(channel);
    return -1;
}

static void close_channel(int channel) { close(channel); }
static int sent(int channel, const void *data, size_t bytes) { return send(channel, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes; }
static int received(int channel, void *data, size_t bytes) { return recv(channel, data, bytes, MSG_WAITALL) == (ssize_t)bytes; }

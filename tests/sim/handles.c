// A real driver resolves a handle in the kernel. Here the exporter has a
// thread that hands out descriptors on an abstract Unix socket.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "gpu.h"

struct handle {
    uint64_t process, address, id, pid_namespace, unused[2];
    int32_t pid, unused_too[3]; // where HIP has it
};

static uint64_t process;

static struct sockaddr_un name_of(uint64_t owner) {
    struct sockaddr_un name = {AF_UNIX, ""};
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "hetlink-sim-%llx", (unsigned long long)owner);
    return name;
}

static uint64_t pid_namespace(void) {
    struct stat file;
    return stat("/proc/self/ns/pid", &file) ? 0 : file.st_ino;
}

// Sends *fd, or receives it.
static bool pass(int socket, int *fd, bool sending) {
    char control[CMSG_SPACE(sizeof *fd)] __attribute__((aligned(8))) = "", byte = 0;
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1}, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    struct cmsghdr *rights = (struct cmsghdr *)control;
    if (!sending) return recvmsg(socket, &message, MSG_CMSG_CLOEXEC) == 1 && rights->cmsg_len && memcpy(fd, CMSG_DATA(rights), sizeof *fd);
    *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof *fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), fd, sizeof *fd);
    return sendmsg(socket, &message, MSG_NOSIGNAL) == 1;
}

static void *serve(void *listener) {
    for (int client; (client = accept4((intptr_t)listener, NULL, NULL, SOCK_CLOEXEC)) >= 0; close(client)) {
        struct handle h;
        struct sim_pointer p;
        if (read(client, &h, sizeof h) == sizeof h && sim_describe(h.address, &p) && p.id == h.id) pass(client, &p.fd, true);
    }
    return NULL;
}

static void start(void) {
    if (getrandom(&process, sizeof process, 0) != sizeof process) abort();
    struct sockaddr_un name = name_of(process);
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(listener, (struct sockaddr *)&name, sizeof name) || listen(listener, 64)) abort();
    sim_spawn(serve, (void *)(intptr_t)listener);
}

int sim_handle_get(uint64_t address, void *handle) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct sim_pointer p;
    if (sim_has_fault("export") || !sim_describe(address, &p) || p.kind != SIM_DEVICE) return SIM_INVALID;
    pthread_once(&once, start);
    memcpy(handle, &(struct handle){.process = process, .address = p.base, .id = p.id, .pid_namespace = pid_namespace(), .pid = getpid()}, sizeof(struct handle));
    return SIM_OK;
}

int sim_handle_open(int gpu, const void *handle, bool like_cuda, uint64_t *address) {
    static struct { uint64_t process, theirs, ours, id; } opened[1024]; // by our window
    struct handle h;
    struct sim_pointer p;
    memcpy(&h, handle, sizeof h);
    if (like_cuda && h.pid_namespace != pid_namespace()) return SIM_INVALID;
    for (int i = 0; like_cuda && i < 1024; i++)
        if (opened[i].process == h.process && opened[i].theirs == h.address && opened[i].id != h.id && sim_describe(opened[i].ours, &p) && p.kind == SIM_IMPORTED)
            return SIM_ALREADY_MAPPED;
    struct sockaddr_un name = name_of(h.process);
    int owner = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), fd, result = SIM_INVALID;
    if (h.process != process && connect(owner, (struct sockaddr *)&name, sizeof name) == 0 &&
        send(owner, &h, sizeof h, MSG_NOSIGNAL) == sizeof h && pass(owner, &fd, false))
        result = sim_import(gpu, fd, address), close(fd);
    close(owner);
    if (result == SIM_OK) opened[(*address >> 31) % 1024] = (__typeof__(*opened)){h.process, h.address, *address, h.id};
    return result;
}

#include "endpoint.h"

#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

int rank;
struct fid_ep *ep;
struct fid_cq *cq;
fi_addr_t last_source;

static int sockets[RANKS][RANKS];
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;

void start_ranks(void) {
    for (int a = 0; a < RANKS; a++)
        for (int b = 0, pair[2]; b < a; b++) {
            CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) == 0);
            sockets[a][b] = pair[0], sockets[b][a] = pair[1];
        }
    for (int next = 1; next < RANKS && rank == 0; next++)
        if (fork() == 0) rank = next, prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(60);
}

static void share(void *all, size_t size) {
    for (int peer = 0; peer < RANKS; peer++) CHECK(peer == rank || write(sockets[rank][peer], (char *)all + rank * size, size) > 0);
    for (int peer = 0; peer < RANKS; peer++) {
        while (peer != rank && poll(&(struct pollfd){sockets[rank][peer], POLLIN, 0}, 1, 1) <= 0) fi_cq_read(cq, NULL, 0);
        CHECK(peer == rank || read(sockets[rank][peer], (char *)all + peer * size, size) > 0);
    }
}

void barrier(void) { share((char[RANKS]){0}, 1); }

void open_endpoint(uint64_t caps) {
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_MSG | FI_TAGGED | FI_SOURCE | caps, hints->ep_attr->type = FI_EP_RDM, hints->fabric_attr->prov_name = strdup("hetlink");
    CHECK(fi_getinfo(FI_VERSION(1, 10), NULL, NULL, 0, hints, &info) == 0 && fi_fabric(info->fabric_attr, &fabric, NULL) == 0);
    CHECK(fi_domain(fabric, info, &domain, NULL) == 0 && fi_endpoint(domain, info, &ep, NULL) == 0);
    CHECK(fi_send(ep, "", 0, NULL, 0, NULL) == -FI_EOPBADSTATE);
    CHECK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC}, &cq, NULL) == 0);
    CHECK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL) == 0);
    CHECK(fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV) == 0 && fi_ep_bind(ep, &av->fid, 0) == 0 && fi_enable(ep) == 0);
    size_t size = 0;
    CHECK(fi_getname(&ep->fid, NULL, &size) == -FI_ETOOSMALL && size <= FI_NAME_MAX); // oneCCL takes no more
    char *names = calloc(RANKS, size);
    CHECK(fi_getname(&ep->fid, names + rank * size, &size) == 0);
    share(names, size);
    CHECK(fi_av_insert(av, names, RANKS, NULL, 0, NULL) == RANKS);
    fi_addr_t damaged;
    names[9] ^= 1;
    CHECK(fi_av_insert(av, names, 1, &damaged, 0, NULL) == 0 && damaged == FI_ADDR_NOTAVAIL);
    fi_freeinfo(hints), fi_freeinfo(info), free(names);
}

void close_endpoint(void) {
    struct fid *all[] = {&ep->fid, &av->fid, &cq->fid, &domain->fid, &fabric->fid};
    for (int i = 0; i < 5; i++) CHECK(fi_close(all[i]) == 0);
    for (int status; rank == 0 && wait(&status) > 0;) CHECK(status == 0 || status == SIGKILL);
}

struct fi_cq_tagged_entry completed(void) {
    struct fi_cq_tagged_entry entry;
    CHECK(fi_cq_sreadfrom(cq, &entry, 1, &last_source, NULL, -1) == 1);
    return entry;
}

struct fi_cq_err_entry failed(int code) {
    struct fi_cq_err_entry entry = {0};
    CHECK(fi_cq_sread(cq, &entry, 1, NULL, -1) == -FI_EAVAIL && fi_cq_readerr(cq, &entry, 0) == 1);
    CHECK(entry.err == code);
    return entry;
}

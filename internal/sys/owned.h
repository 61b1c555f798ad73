// The descriptors that a forked child must not keep. Each call that makes one
// returns it, or a negated errno.
#ifndef HETLINK_OWNED_H
#define HETLINK_OWNED_H

int hl_socket(int domain);
int hl_accept(int listener);
void hl_own(int fd);
void hl_disown(int fd);

#endif

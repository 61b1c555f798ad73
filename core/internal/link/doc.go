// Package link owns all that a process has with one peer: numbered frames, acknowledgements, replay and credit. On that it
// offers channels, which carry ordered messages between the hosts' buffers and registered ones. It calls handshake, lane, codec and wire.
//
// A link belongs to the process that dialed it. Two processes that dial each other thus have two links, which needs no tie-break,
// and the side that redials is always one whose address is known to work. The acceptor opens channels on it only if it cannot dial.
//
// A link has several connections, each a socket, a pair of queues in a memfd, or an RDMA queue pair:
//
//   - The primary carries control frames, all acknowledgements and small messages. The caller's thread writes them,
//     and a caller that polls also reads them, so no thread has to wake. When nobody polls, a goroutine does.
//   - The others, one for every two cores and 2 to 8 in all, are dialed when large messages first flow. They are spread
//     over the paths to the acceptor's interfaces. Each takes the next chunk when it has room, and channels take turns.
//
// A message is sent only once its receive is posted, so it is read straight into its destination. A send completes when it is
// acknowledged, so its own buffer serves for replay. An eager send is copied instead, because credit and an acknowledgement
// would triple the system calls of a small message.
//
// On TCP a large chunk may travel packed: packing.go says how, and trials.go when.
//
// When a connection breaks, each side says how many frames it got, and sends the rest again on another. RDMA is
// no link of its own, but further paths of one on TCP, so failover in either direction is that same replay.
//
// Locks are taken in this order: a connection's reading, a connection's writing, the
// link's mu, the node's or a listener's mu. None is held while waiting for the network.
package link

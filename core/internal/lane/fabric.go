package lane

import (
	"github.com/hetlink/hetlink/core/internal/gpu"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
)

// Fabric is a Lane whose connections also write straight into registered memory, as RDMA does. It has
// no sockets of its own: each connection starts on one of a remote Dialable's. A link uses those as rails.
type Fabric interface {
	Lane
	// Ports lists those that may be used. A wire.NICs has a bit for each.
	Ports() []Port
	// Near returns the ports for a GPU, or with nil for the host.
	Near(gpu.GPU) wire.NICs
	// NewPeer returns what the connections to one process share.
	NewPeer() Peer
	// Register makes a region for a peer, or for nil. It fails only for a GPU's memory that no port can use.
	Register(Peer, Buffer) (Registration, error)
	// Prove probes a GPU, the first time. It fails if no port reaches its memory, and reports whether one does by dma-buf.
	Prove(gpu.GPU) (dmaBuf bool, err error)
	// Allows says why the settings keep GPUDirect from a GPU, if they do. Unless one is set, a FIFO needs its ports nearby, and a message does not.
	Allows(g gpu.GPU, forFIFO bool) error
	// Reaches fails unless each of a GPU's nearest ports has passed Prove.
	Reaches(gpu.GPU) error
	// Pairs returns how many connections for large chunks the settings want on a rail, or 0.
	Pairs() int
	// MayBorrow reports whether the host's memory may be registered unasked.
	MayBorrow() bool
}

// Port is one port of a Fabric.
type Port struct {
	Name, PCIPath string
	Speed         int // in Mbit/s
}

// Peer opens a Fabric's connections to one process. Each is a Placer and a Remote.
type Peer interface {
	// ChoosePorts chooses ports for a rail, or with wire.MaxRails for the spare. Each turn gives the next thing to try.
	ChoosePorts(own, theirs wire.NICs, rail, turn int, class uint8) (Opener, error)
	// Accept is the Opener of the other side.
	Accept(socket *sys.Socket, session wire.Key) (Conn, error)
}

// Opener makes a connection of an authenticated socket. After an error the caller still owns the socket.
type Opener func(socket *sys.Socket, session wire.Key) (Conn, error)

// Buffer is memory that will be used for a while.
type Buffer struct {
	Address, Size uint64
	Receives      bool        // only then can the peer reach it
	GPU           gpu.GPU     // nil for the host
	DMABuf        *gpu.DMABuf // if the caller has one, which stays the caller's
}

// Registration lets a Fabric use a Buffer in place.
type Registration interface {
	// Keys appends what the peer needs to write to it.
	Keys(wire.Keys) wire.Keys
	// Store and Fetch copy to and from a part of a buffer on a GPU, from its start upwards.
	Store(part, from []byte) error
	Fetch(to, part []byte) error
	// Withdraw returns once no connection can touch it. A write that is under way breaks its connection.
	Withdraw()
	// Renew does that too, and then gets new keys.
	Renew()
	// Close withdraws it and lets go of the memory.
	Close()
}

// Placer is a Conn that writes into the peer's registered memory. What it writes next follows those
// bytes: the peer reads it only once they are there, and its GPU can see them.
type Placer interface {
	// CanAim reports whether it has keys to a buffer and to one of the peer's. Any goroutine may ask.
	CanAim(from Registration, keys wire.Keys) bool
	// Aim prepares the write of part of that buffer to an address, and reports as CanAim does.
	Aim(from Registration, part []byte, address uint64, keys wire.Keys, toGPU bool) bool
	// TryPlace adds that write to the next TryWrite, and reports whether there was room.
	TryPlace() (bool, error)
	// Halt returns once the connection touches no more memory. It may first give what was written some time to leave.
	Halt(drain bool)
	// IsUnanswered reports whether one of its errors means that the whole path is dead.
	IsUnanswered(error) bool
}

// Package lane owns the contract between the core and the ways of moving bytes.
// The lanes live below it and call nothing above the link, nor the link itself. Only package all names them.
package lane

import (
	"golang.org/x/sys/unix"

	"github.com/hetlink/hetlink/core/internal/metrics"
	"github.com/hetlink/hetlink/core/internal/wire"
	"github.com/hetlink/hetlink/internal/sys"
)

// Lane is one way to reach a peer. What it can do is told by the further interfaces that it has: Dialable, Fabric or Mapper.
type Lane interface {
	// Info describes the lane.
	Info() Info
	// Close gives back what it holds, and removes what it has left in the file system.
	Close()
}

// Dialable is a Lane with sockets. Each of its connections starts as one, on which the handshake runs before the lane takes over.
type Dialable interface {
	Lane
	// Listen opens the process's sockets and enters them in its address.
	Listen(self *wire.Address) ([]*sys.Socket, error)
	// Relisten opens the sockets that the host's changes call for, besides those that are open, and updates the address.
	Relisten(self *wire.Address, open []*sys.Socket) []*sys.Socket
	// Addrs returns where the peer may be listening, best first.
	Addrs(peer wire.Address) []unix.Sockaddr
	// Open makes a connection of an authenticated socket, once the path has passed
	// any probe it needs. Only its two ends know the session's key. After an
	// error the caller still owns the socket.
	Open(socket *sys.Socket, dialer bool, session wire.Key) (Conn, error)
}

// Info describes a lane.
type Info struct {
	Name    string
	Local   bool // its sockets can carry descriptors
	Hoards  bool // its connections read ahead, and announce nothing of what they hold
	Traffic *metrics.Traffic
}

// Conn is an ordered, reliable pipe of bytes in each direction. One reader
// and one writer may use it at a time, and neither is ever blocked by it.
type Conn interface {
	// TryRead fills a and then b with what has arrived, and returns 0 if
	// nothing has. It fails only once all that arrived has been read.
	TryRead(a, b []byte) (int, error)
	// TryWrite sends as much of a and then b as there is room for. The next
	// write must go on with the bytes that were left.
	TryWrite(a, b []byte) (int, error)
	// UntilRead calls try, and again whenever more may have arrived, until it
	// returns true or the connection is closed. Before it returns false, try must
	// have read everything. Its argument means nothing.
	UntilRead(try func(uintptr) bool) error
	// UntilWritten is UntilRead for room to write.
	UntilWritten(try func(uintptr) bool) error
	// Mute spares the peer the cost of waking UntilRead, while somebody
	// polls anyway. Only UntilRead's try calls it, and must unmute and read again before it sleeps.
	Mute(on bool)
	// Close ends the connection. No TryRead or TryWrite may run during or after it.
	Close()
}

// Lender is a Conn that can send without a copy.
type Lender interface {
	// TryLend is TryWrite, but b is read at any time until the peer has it.
	TryLend(a, b []byte) (int, error)
	// Revoke breaks the connection. Packets that are on their way may still refer to what was lent.
	Revoke()
}

// Remote is a Conn over a network, which may fail without a word. None of
// its methods may run during or after Close.
type Remote interface {
	// Progress says how far the peer's host has got with what was written,
	// whether or not its process runs.
	Progress() Progress
	// Reset ends the connection in a way that the peer can tell from an exit.
	Reset()
	// Connected is false after either end's Reset.
	Connected() bool
}

// Progress is the state of a Remote's writes.
type Progress struct {
	Delivered uint64 // bytes
	Pending   bool   // there are more
	Awaiting  bool   // and the peer's host owes an answer
}

// Bell keeps one wake-up for a goroutine that receives from it.
type Bell chan struct{}

// NewBell returns one that has not rung.
func NewBell() Bell { return make(Bell, 1) }

// Ring never blocks.
func (b Bell) Ring() {
	select {
	case b <- struct{}{}:
	default:
	}
}

package gpu

// LevelZero is an Intel GPU, as a library needs it that works on a SYCL queue.
type LevelZero interface {
	// Handles returns Level Zero's.
	Handles() (context, device uintptr)
	// Holds reports whether an address is the GPU's own memory, and not the host's or shared with it.
	Holds(address uint64) bool
	NewMarks() Marks
}

// Marks are events that order streams with another runtime's work. One thread at a time may use them.
type Marks interface {
	// Mark returns an event that is signalled after all that a stream holds.
	Mark(stream uintptr) (event uintptr, err error)
	// Reached reports whether one has been.
	Reached(mark uintptr) bool
	// Recycle takes back one that has been, and that nothing waits for any more.
	Recycle(mark uintptr) error
	// Follow makes a stream's later work wait for the other runtime's event.
	Follow(stream, event uintptr) error
	// Followed reports whether every stream has got past those.
	Followed() bool
	Close()
}

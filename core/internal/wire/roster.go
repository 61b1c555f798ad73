package wire

// MaxRanks bounds a communicator.
const MaxRanks = 1 << 16

// MaxMember bounds an encoded Member.
const MaxMember = 2048

const maxName = 255

// Vendor says whose memory a rank has.
type Vendor uint8

// The vendors. A key has room for eight.
const (
	Host Vendor = 0
	CUDA Vendor = 1
	ROCm Vendor = 2
	XPU  Vendor = 3
)

func (v Vendor) String() string { return nameOf(v, "host", "cuda", "rocm", "xpu") }

// The features of a member.
const (
	FeatureIPC       = 1 << iota // it may use the IPC lane
	FeaturePeerFIFOs             // another GPU may write a FIFO that lies in its own
	FeatureLight                 // it will make no collective on this communicator
	FeatureStays                 // it wants a communicator of ours even if the ranks are one island
	FeatureSockets               // its library has been told to use TCP between hosts
	FeatureCopies                // it expects to do without the kernel
	FeatureDirect                // its FIFOs to other hosts can lie in its GPU's memory
)

// Member is what a rank tells the root, and the root tells every rank.
type Member struct {
	Rank, Size uint32
	Features   uint64
	Vendor     Vendor
	GPU        [16]byte // its UUID
	Speed      uint32   // of its NIC in Mbit/s, or 0
	Address    Address
	Host       string
	Machine    string // equal on ranks that could share a GPU
	Library    string // the vendor library and its version, if one is loaded
	Island     string
	Algorithm  string // that it asks for
}

// Append encodes the member.
func (m Member) Append(b []byte) []byte {
	b = appendFixed(b, m.Rank, m.Size, m.Features, m.Vendor, m.GPU, m.Speed)
	b = appendBlob(b, m.Address.Append(nil), MaxAddress)
	for _, name := range []string{m.Host, m.Machine, m.Library, m.Island, m.Algorithm} {
		b = appendBlob(b, name, maxName)
	}
	return b
}

// ParseMember decodes a member.
func ParseMember(b []byte) (m Member, err error) {
	r := reader{rest: b}
	r.fixed(&m.Rank, &m.Size, &m.Features, &m.Vendor, &m.GPU, &m.Speed)
	m.Address, m.Host, m.Machine, m.Library, m.Island, m.Algorithm = r.address(), printable(r.text()), r.text(), r.text(), r.text(), r.text()
	if m.Size > MaxRanks || m.Rank >= m.Size {
		return m, ErrMalformed
	}
	return m, r.err()
}

// Roster is the root's answer once every rank has joined.
type Roster struct {
	OneIsland bool // the vendor's library takes the whole communicator
	Sizes     Sizes
	Members   []Member // by rank
}

// MaxRoster bounds the encoded roster of a communicator.
func MaxRoster(size int) int { return (size + 1) * (MaxMember + 2) }

// Append encodes the roster.
func (r Roster) Append(b []byte) []byte {
	b = appendFixed(b, r.OneIsland, r.Sizes, uint32(len(r.Members)))
	for _, m := range r.Members {
		b = appendBlob(b, m.Append(nil), MaxMember)
	}
	return b
}

// ParseRoster decodes the roster of a communicator of the given size.
func ParseRoster(b []byte, size int) (roster Roster, err error) {
	r := reader{rest: b}
	r.fixed(&roster.OneIsland, &roster.Sizes)
	if r.u32() != uint32(size) || !roster.Sizes.valid() {
		return Roster{}, ErrMalformed
	}
	for rank := range size {
		m, err := ParseMember(r.blob())
		if err != nil || int(m.Rank) != rank {
			return Roster{}, ErrMalformed
		}
		roster.Members = append(roster.Members, m)
	}
	return roster, nil
}

// Tags of the messages that build a communicator and keep it informed.
const (
	TagMember = 1 // rank to root
	TagRoster = 2 // root to rank
	TagReady  = 4 // rank to root, and back once all have. It may carry an island's id
	TagWorks  = 5 // between neighbours, both ways at once: a step in making their FIFO worked here
	TagFails  = 6 // in its place: a Reason why not
	TagLost   = 7 // rank to previous rank: a Reason that names a lost rank
	TagSide   = 8 // dialer to acceptor, on any channel: a side socket is open, or a Reason why not

	TagCalls  = 34 // rank to previous rank: its calls that are made of transfers, each a Made
	TagDialMe = 35 // rank to previous rank, and on round the ring: a Visit from a rank that cannot dial the one in its colour
)

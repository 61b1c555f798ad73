package amdgpu

// Place says whose a memory is.
type Place bool

// The places. The CPU may use the host's memory while a kernel runs.
const (
	Device Place = false
	Host   Place = true
)

type region struct {
	bytes []byte
	place Place
}

// Regions lie far apart, and each crosses a multiple of 4 GiB so that a lost carry shows.
const (
	regionShift = 33
	regionLead  = 4096
	ldsWindow   = 1 << 56 // the flat address of a block's LDS
)

// Map lets the GPU use memory of whole cache lines. The address depends only on the number of earlier calls.
func (m *Machine) Map(bytes []byte, place Place) (address uint64) {
	m.regions = append(m.regions, region{bytes, place})
	return uint64(len(m.regions))<<regionShift - regionLead
}

//go:norace
func (m *Machine) locate(address uint64, size int) ([]byte, Place) {
	i, offset := (address+regionLead)>>regionShift-1, int((address+regionLead)%(1<<regionShift))
	if i >= uint64(len(m.regions)) || offset+size > len(m.regions[i].bytes) {
		return nil, Device
	}
	return m.regions[i].bytes[offset:][:size], m.regions[i].place
}

// Bytes returns the memory at an address, or nil if there is not so much.
func (m *Machine) Bytes(address uint64, size int) []byte {
	bytes, _ := m.locate(address, size)
	return bytes
}

//go:norace
func (m *Machine) placeOf(address uint64) Place {
	_, place := m.locate(address, 1)
	return place
}

//go:norace
func (m *Machine) lineAt(address uint64) *[lineSize]byte {
	bytes, _ := m.locate(address&^(lineSize-1), lineSize)
	if bytes == nil {
		fail("an access to %#x is outside all memory", address)
	}
	return (*[lineSize]byte)(bytes)
}

func (m *Machine) tellHost(address uint64) {
	if m.Host != nil && m.placeOf(address) == Host {
		m.Host(address)
	}
}

package wire

import "fmt"

// Where the fields of an ExpertSignature start. A value that is too large for its own wraps around.
const (
	choicesAt = 16 // after the words of a token
	mostAt    = 22
)

// ExpertSignature returns that of a Dispatch or a Combine of tokens with so many bytes. Most is 0 outside the low-latency mode.
func ExpertSignature(c Collective, bytes, choices, most, experts uint64) Signature {
	return Signature(bytes/4%(1<<choicesAt)|choices<<choicesAt|most<<mostAt)&countMask | Signature(experts)<<rootAt&rootMask | Signature(c)<<kindAt
}

func (s Signature) describeExperts() string {
	text := fmt.Sprintf("%s of tokens of %d bytes among %d experts", collectiveNames[s.Kind()], 4*uint64(s%(1<<choicesAt)), uint16(s>>rootAt))
	if choices := uint64(s % (1 << mostAt) >> choicesAt); choices > 0 {
		text += fmt.Sprintf(", each with %d choices", choices)
	}
	if most := uint64(s & countMask >> mostAt); most > 0 {
		text += fmt.Sprintf(", and at most %d from a rank", most)
	}
	return text
}

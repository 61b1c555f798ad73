package calls

// #include "verbs.h"
import "C"

// Verb is one of those in verbs.h.
type Verb int

const (
	allReduce     Verb = C.HL_ALL_REDUCE
	reduceScatter Verb = C.HL_REDUCE_SCATTER
	reduce        Verb = C.HL_REDUCE
	allGather     Verb = C.HL_ALL_GATHER
	broadcast     Verb = C.HL_BROADCAST
	send          Verb = C.HL_SEND
	receive       Verb = C.HL_RECV
	gather        Verb = C.HL_GATHER
	scatter       Verb = C.HL_SCATTER
	allToAll      Verb = C.HL_ALL_TO_ALL
)

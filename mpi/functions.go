package mpi

// #include "call.h"
import "C"

import (
	"fmt"
	"strings"
	"sync/atomic"
	"unsafe"
)

// role is what an argument is for.
type role uint8

const (
	other role = iota
	sendBuffer
	sendCount
	sendOffsets
	sendType
	destination
	receiveBuffer
	receiveCount
	receiveOffsets
	receiveType
	source
	hostBuffer // which must not be a GPU's
	otherCount
	operation
	root
	comm
	window
	file
	status
	request  // the address of one, or of an array
	requests // how many that has
	flag
	index // or how many have ended
	roles

	// What turns a role of the sent side into the received side's.
	receiving = receiveBuffer - sendBuffer
)

// notation spells arguments below. A capital stands for both sides.
var notation = map[string][]role{
	"_": {other}, "s": {sendBuffer}, "sn": {sendCount}, "sd": {sendOffsets}, "st": {sendType}, "to": {destination},
	"r": {receiveBuffer}, "rn": {receiveCount}, "rd": {receiveOffsets}, "rt": {receiveType}, "from": {source},
	"B": {sendBuffer, receiveBuffer}, "N": {sendCount, receiveCount}, "T": {sendType, receiveType},
	"host": {hostBuffer}, "n": {otherCount}, "op": {operation}, "root": {root}, "comm": {comm}, "win": {window}, "file": {file},
	"status": {status}, "req": {request}, "reqs": {requests}, "flag": {flag}, "index": {index},
}

// shape is how a side's counts lay out its buffer.
type shape uint8

const (
	one    shape = iota // block
	each                // peer has a block of that count
	listed              // each has its own count and offset
	typed               // and its own type, with the offset in bytes
	summed              // each has its own count, and the blocks follow each other
	own                 // this rank's count in such a list
)

// kind is what a function's forms have in common.
type kind struct {
	arguments       string
	run             func(*call) int
	standIn         func(*call) int // for a library that lacks it
	sends, receives shape
	carry           carrier // for a collective that hetlink can run

	toRoot, fromRoot bool
	uneven           bool // a rank does not know how much the others move
	neighbours       bool
	scattersSum      bool // its blocks are for the ranks of its own group
	keeps            bool // it may read the receive buffer, or leave a part of that alone without saying which
	message          bool // its status says how much it has received
	suitsTransport   bool // the library hands its buffers to UCX untouched
}

// function is one that the shim exports.
type function struct {
	kind
	name       string
	roles      []role     // the first of each argument
	at         [roles]int // 1 + the argument
	wide       bool       // it has large counts
	persistent bool
}

func (f *function) has(r role) bool { return f.at[r] > 0 }

var (
	functions []*function
	places    = map[string]int{}
)

// define adds functions, each with its form for large counts.
func define(names string, k kind, more string) {
	if k.run == nil {
		k.run = move
	}
	for name := range strings.FieldsSeq(names) {
		f := function{kind: k, name: "MPI_" + name, persistent: strings.HasSuffix(name, "_init")}
		for i, word := range strings.Fields(k.arguments + " " + more) {
			f.roles = append(f.roles, notation[word][0])
			for _, r := range notation[word] {
				f.at[r] = 1 + i
			}
		}
		if f.persistent {
			f.carry = nil // hetlink's communicator needs one order of calls on all ranks
		}
		wide := f
		wide.name, wide.wide = f.name+"_c", true
		places[f.name], places[wide.name] = len(functions), len(functions)+1
		functions = append(functions, &f, &wide)
	}
}

func functionOf(from *C.struct_hl_mpi_function) *function {
	known := (*uint32)(unsafe.Pointer(&from.known))
	if atomic.LoadUint32(known) == 0 {
		name := strings.NewReplacer("PMPI_", "MPI_", "MPIX_", "MPI_").Replace(C.GoString(from.name))
		place, found := places[name]
		if !found || len(functions[place].roles) != int(from.arity) {
			panic(fmt.Sprintf("the shim's %s of %d arguments is not in the table", name, from.arity))
		}
		atomic.StoreUint32(known, uint32(1+place))
	}
	return functions[atomic.LoadUint32(known)-1]
}

func init() {
	defineCollectives()
	defineMessages()
	defineFiles()
	defineRefused()
	defineRequests()
	define("Barrier", kind{run: barrier}, "comm")
	define("Session_finalize", kind{run: endSession}, "_")
	define("Finalize", kind{run: finalize}, "")
}

func defineCollectives() {
	const even, toList, lists, sums = "s sn st r rn rt", "s sn st r rn rd rt", "s sn sd st r rn rd rt", "s r N T op"
	for name, k := range map[string]kind{
		"Bcast":                {arguments: "B N T root", fromRoot: true, carry: broadcast},
		"Gather":               {arguments: even + " root", receives: each, toRoot: true, carry: exchange},
		"Gatherv":              {arguments: toList + " root", receives: listed, toRoot: true, uneven: true, carry: exchange},
		"Scatter":              {arguments: even + " root", sends: each, fromRoot: true, carry: exchange},
		"Scatterv":             {arguments: "s sn sd st r rn rt root", sends: listed, fromRoot: true, uneven: true, carry: exchange},
		"Allgather":            {arguments: even, receives: each, carry: allGather},
		"Allgatherv":           {arguments: toList, receives: listed, carry: allGather},
		"Alltoall":             {arguments: even, sends: each, receives: each, carry: exchange},
		"Alltoallv":            {arguments: lists, sends: listed, receives: listed, uneven: true, carry: exchange},
		"Alltoallw":            {arguments: lists, sends: typed, receives: typed, uneven: true, carry: exchange},
		"Reduce":               {arguments: sums + " root", toRoot: true, carry: reduce},
		"Allreduce":            {arguments: sums, carry: reduce},
		"Reduce_scatter":       {arguments: sums, sends: summed, receives: own, scattersSum: true, carry: reduceScatter},
		"Reduce_scatter_block": {arguments: sums, sends: each, scattersSum: true, carry: reduceScatter},
		"Scan":                 {arguments: sums},
		"Exscan":               {arguments: sums, keeps: true},
		"Neighbor_allgather":   {arguments: even, receives: each},
		"Neighbor_allgatherv":  {arguments: toList, receives: listed},
		"Neighbor_alltoall":    {arguments: even, sends: each, receives: each},
		"Neighbor_alltoallv":   {arguments: lists, sends: listed, receives: listed},
		"Neighbor_alltoallw":   {arguments: lists, sends: typed, receives: typed},
	} {
		if strings.HasPrefix(name, "Neighbor") {
			k.neighbours, k.keeps = true, true // a neighbour may be MPI_PROC_NULL
		}
		define(name, k, "comm")
		define("I"+strings.ToLower(name), k, "comm req")
		define(name+"_init", k, "comm _ req")
	}
}

func defineMessages() {
	const sending, receiving = "s sn st to _", "r rn rt from _"
	send, receive := kind{arguments: sending, suitsTransport: true}, kind{arguments: receiving, message: true, suitsTransport: true}
	define("Send Ssend Rsend", send, "comm")
	define("Isend Issend Irsend Send_init Ssend_init Rsend_init", send, "comm req")
	define("Bsend", kind{arguments: sending}, "comm")
	define("Ibsend Bsend_init", kind{arguments: sending}, "comm req")
	define("Recv", receive, "comm status")
	define("Irecv Recv_init", receive, "comm req")
	receive.arguments = "r rn rt _"
	define("Mrecv", receive, "status")
	define("Imrecv", receive, "req")
	receive.arguments = sending + " " + receiving
	define("Sendrecv", receive, "comm status")
	define("Isendrecv", kind{arguments: receive.arguments, keeps: true}, "comm req") // MPICH leaves its status empty
	define("Sendrecv_replace", kind{keeps: true}, "r rn rt _ _ _ _ comm status")
	define("Isendrecv_replace", kind{keeps: true}, "r rn rt _ _ _ _ comm req")

	define("Pack", kind{keeps: true}, "s sn st r rn _ comm")
	define("Unpack", kind{}, "s sn _ r rn rt comm")
	define("Pack_external", kind{keeps: true, run: withLongSize(receiveCount)}, "_ s sn st r rn _")
	define("Unpack_external", kind{run: withLongSize(sendCount)}, "_ s sn _ r rn rt")
	define("Reduce_local", kind{keeps: true}, "s r N T _")
}

// withLongSize is for a function whose buffer's size is an MPI_Aint in both its forms.
func withLongSize(size role) func(*call) int {
	return func(c *call) int {
		c.longSize = size
		return move(c)
	}
}

func defineFiles() {
	for verb, buffer := range map[string]string{"read": "r rn rt", "write": "s sn st"} {
		named := strings.NewReplacer("*", "File_"+verb, "+", "File_i"+verb).Replace
		define(named("* *_all *_shared *_ordered"), kind{keeps: true}, "file "+buffer+" status")
		define(named("*_at *_at_all"), kind{keeps: true}, "file _ "+buffer+" status")
		define(named("+ +_all +_shared"), kind{run: refuse}, "file host n _ _") // MPICH 3 would never say that one has ended
		define(named("+_at +_at_all"), kind{run: refuse}, "file _ host n _ _")
		define(named("*_all_begin *_ordered_begin"), kind{run: refuse}, "file host n _")
		define(named("*_at_all_begin"), kind{run: refuse}, "file _ host n _")
	}
}

func defineRefused() {
	const origin, target = "host n _ ", "_ _ n _ "
	for names, arguments := range map[string]string{
		"Put Get":               origin + target + "win",
		"Rput Rget":             origin + target + "win _",
		"Accumulate":            origin + target + "_ win",
		"Raccumulate":           origin + target + "_ win _",
		"Get_accumulate":        origin + origin + target + "_ win",
		"Rget_accumulate":       origin + origin + target + "_ win _",
		"Fetch_and_op":          "host host _ _ _ _ win",
		"Compare_and_swap":      "host host host _ _ _ win",
		"Win_create":            "host _ n _ comm _",
		"Win_attach":            "win host _",
		"Buffer_attach":         "host n",
		"Psend_init Precv_init": "host _ _ _ _ _ comm _ _",
	} {
		define(names, kind{run: refuse}, arguments)
	}
}

func defineRequests() {
	define("Wait", kind{run: waitForAll}, "req _")
	define("Waitall", kind{run: waitForAll}, "reqs req _")
	define("Test", kind{run: testAll}, "req flag _")
	define("Request_get_status", kind{run: testByValue}, "_ flag _")
	define("Testall", kind{run: testAll}, "reqs req flag _")
	define("Testany", kind{run: testSome}, "reqs req index flag _")
	define("Testsome", kind{run: testSome}, "reqs req index _ _")
	define("Request_get_status_all", kind{run: testAll, standIn: getStatusOfAll}, "reqs req flag status")
	define("Request_get_status_any", kind{run: testSome, standIn: getStatusOfSome}, "reqs req index flag status")
	define("Request_get_status_some", kind{run: testSome, standIn: getStatusOfSome}, "reqs req index _ status")
	define("Waitany", kind{run: waitForAny}, "reqs req index status")
	define("Waitsome", kind{run: waitForSome}, "reqs req index _ _")
	define("Start", kind{run: start}, "req")
	define("Startall", kind{run: start}, "reqs req")
	define("Request_free", kind{run: free}, "req")
}

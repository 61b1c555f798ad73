package wire

// OrderKind says what the owner of GPU memory asks of the process that maps it.
type OrderKind uint8

// The orders on the socket of an IPC path.
const (
	Import OrderKind = 1 // map the handle; its one span gives its number and length
	Forget OrderKind = 2 // unmap the spans' allocations
	Echo   OrderKind = 3 // copy the one span to your own GPU, and from there to just behind it
	Pull   OrderKind = 4 // copy the spans, in turn, to the receive that is waiting
)

// MaxImports bounds the allocations that one path has mapped, and the spans of an order.
const MaxImports = 256

// Span is part of an allocation, which the owner has numbered.
type Span struct{ Number, Offset, Length uint64 }

// Append encodes the span.
func (s Span) Append(b []byte) []byte {
	return le.AppendUint64(le.AppendUint64(le.AppendUint64(b, s.Number), s.Offset), s.Length)
}

// ParseSpan decodes a span. Fields that are missing are 0, which is no number.
func ParseSpan(b []byte) Span { return (&reader{rest: b}).span() }

func (r *reader) span() Span { return Span{r.u64(), r.u64(), r.u64()} }

// Order is one request on an IPC path. Its answer is a Reason, or empty for success.
type Order struct {
	Kind    OrderKind
	WithFD  bool // a descriptor follows
	Patient bool // in a Forget: answer once the memory is unmapped
	Spans   []Span
	Handle  [64]byte // in an Import; only the vendor's driver reads it
}

// Append encodes the order.
func (o Order) Append(b []byte) []byte {
	flags := byte(0)
	if o.WithFD {
		flags |= 1
	}
	if o.Patient {
		flags |= 2
	}
	b = le.AppendUint16(append(b, byte(o.Kind), flags), uint16(len(o.Spans)))
	for _, s := range o.Spans {
		b = s.Append(b)
	}
	if o.Kind == Import {
		b = append(b, o.Handle[:]...)
	}
	return b
}

// ParseOrder decodes an order. It appends the spans to room.
func ParseOrder(b []byte, room []Span) (Order, error) {
	r := reader{rest: b}
	kind, flags, count := r.u8(), r.u8(), r.u16()
	o := Order{Kind: OrderKind(kind), WithFD: flags&1 != 0, Patient: flags&2 != 0, Spans: room}
	if count > MaxImports || (count != 1 && (o.Kind == Import || o.Kind == Echo)) {
		return o, ErrMalformed
	}
	for range count {
		o.Spans = append(o.Spans, r.span())
	}
	if o.Kind == Import {
		o.Handle = [64]byte(r.take(len(o.Handle)))
	}
	return o, r.err()
}

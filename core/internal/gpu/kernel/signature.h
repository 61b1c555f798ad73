// Signatures, as in wire/signature.go.

enum { ROOT_AT = 34, LAP_AT = 44, EMPTIES_AT = 47, TYPE_AT = 50, KIND_AT = 54, NUMBER_AT = 59, BROADCAST_KIND = 4 };

INLINE u64 transfer_signature(u64 bytes) {
    u64 exact = (u64)1 << (ROOT_AT - 1);
    return bytes < exact ? bytes : exact | (bytes + bytes / exact * 0x9e3779b1) % exact;
}

OUTLINE int agrees_loosely(u64 a, u64 b) {
    u64 differ = a ^ b, number = (u64)31 << NUMBER_AT, kind = (u64)31 << KIND_AT, type = (u64)15 << TYPE_AT;
    u64 transfers = (a & kind) >> KIND_AT < BROADCAST_KIND, epoch = transfers * 1023 << ROOT_AT, lap = transfers * 7 << LAP_AT, empties = transfers * 7 << EMPTIES_AT;
    if (!(a & number) || !(b & number)) differ &= ~(number | lap);
    if (!(a & epoch) || !(b & epoch)) differ &= ~epoch;
    if (!(a & empties) || !(b & empties)) differ &= ~empties;
    if (!(a & type) || !(b & type)) differ &= ~type;
    if (!(a & kind) || !(b & kind)) differ &= ((u64)1 << ROOT_AT) - 1;
    return differ == 0;
}

INLINE int agrees(u64 a, u64 b) { return a == b || agrees_loosely(a, b); }

// The two things that C cannot do: pass on a call whose arguments are unknown, and leave its caller's address in place.
//
//   hl_stubs  each asks hl_screen where to go, given its number, its registers and its stack
//   dlsym     goes where hl_choose_dlsym says; the C library's own looks at who called it
#include "shim.h"

#define TEXT(x) #x
#define NUMBER(x) TEXT(x)

#if defined(__x86_64__)
__asm__(".text\n.balign 16\n.globl hl_stubs\n.hidden hl_stubs\nhl_stubs:\n"
        ".cfi_startproc\n.set n, 0\n.rept " NUMBER(HL_STUBS) "\n"
        "endbr64; mov $n, %r11d; jmp 1f; .balign 16; .set n, n + 1\n"
        ".endr\n"
        "1: sub $184, %rsp; .cfi_adjust_cfa_offset 184\n"
        "mov %rdi, (%rsp); mov %rsi, 8(%rsp); mov %rdx, 16(%rsp); mov %rcx, 24(%rsp); mov %r8, 32(%rsp); mov %r9, 40(%rsp); mov %rax, 176(%rsp)\n"
        ".irp i, 0, 1, 2, 3, 4, 5, 6, 7; movups %xmm\\i, 48 + 16 * \\i(%rsp); .endr\n"
        "mov %r11d, %edi; mov %rsp, %rsi; lea 192(%rsp), %rdx; call hl_screen; mov %rax, %r11\n"
        ".irp i, 0, 1, 2, 3, 4, 5, 6, 7; movups 48 + 16 * \\i(%rsp), %xmm\\i; .endr\n"
        "mov (%rsp), %rdi; mov 8(%rsp), %rsi; mov 16(%rsp), %rdx; mov 24(%rsp), %rcx; mov 32(%rsp), %r8; mov 40(%rsp), %r9; mov 176(%rsp), %rax\n"
        "add $184, %rsp; .cfi_adjust_cfa_offset -184\n"
        "jmp *%r11\n.cfi_endproc\n"

        ".globl dlsym\n.type dlsym, @function\ndlsym:\n.cfi_startproc\n"
        "endbr64; sub $24, %rsp; .cfi_adjust_cfa_offset 24\n"
        "mov %rdi, (%rsp); mov %rsi, 8(%rsp); call hl_choose_dlsym; mov (%rsp), %rdi; mov 8(%rsp), %rsi\n"
        "add $24, %rsp; .cfi_adjust_cfa_offset -24\n"
        "jmp *%rax\n.cfi_endproc\n.size dlsym, . - dlsym\n");
#elif defined(__aarch64__)
__asm__(".text\n.balign 16\n.globl hl_stubs\n.hidden hl_stubs\nhl_stubs:\n"
        ".set n, 0\n.rept " NUMBER(HL_STUBS) "\n"
        "hint 34; mov w9, n; b 1f; .balign 16; .set n, n + 1\n"
        ".endr\n"
        "1: sub sp, sp, 208; stp x0, x1, [sp]; stp x2, x3, [sp, 16]; stp x4, x5, [sp, 32]; stp x6, x7, [sp, 48]; stp x8, x30, [sp, 64]\n"
        "stp q0, q1, [sp, 80]; stp q2, q3, [sp, 112]; stp q4, q5, [sp, 144]; stp q6, q7, [sp, 176]\n"
        "mov w0, w9; mov x1, sp; add x2, sp, 208; bl hl_screen; mov x16, x0\n"
        "ldp q0, q1, [sp, 80]; ldp q2, q3, [sp, 112]; ldp q4, q5, [sp, 144]; ldp q6, q7, [sp, 176]\n"
        "ldp x0, x1, [sp]; ldp x2, x3, [sp, 16]; ldp x4, x5, [sp, 32]; ldp x6, x7, [sp, 48]; ldp x8, x30, [sp, 64]; add sp, sp, 208\n"
        "br x16\n"

        ".globl dlsym\n.type dlsym, %function\ndlsym:\n"
        "hint 34; stp x0, x1, [sp, -32]!; str x30, [sp, 16]; bl hl_choose_dlsym; mov x16, x0; ldr x30, [sp, 16]; ldp x0, x1, [sp], 32\n"
        "br x16\n.size dlsym, . - dlsym\n");
#endif

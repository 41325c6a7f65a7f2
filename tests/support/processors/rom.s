# The firmware of a PC that runs one function. bochs.py defines the names that are not set here.
# It leaves two words at REPORT: RETURNED or the number of an exception, and the address at fault.

        .set PAE, 1 << 5
        .set OSFXSR, 1 << 9
        .set OSXSAVE, 1 << 18
        .set EFER, 0xc0000080
        .set LONG_MODE, 1 << 8
        .set PROTECTED_AND_PAGED, 1 << 0 | 1 << 31
        .set ROM, 0xf0000
        .set CODE_SEGMENT, 8
        .set EXCEPTIONS, 32
        .set HANDLER_BYTES, 16

        .code16
begin:  movl $PAE | OSFXSR | OSXSAVE, %eax
        movl %eax, %cr4
        movl $PAGE_TABLES, %eax
        movl %eax, %cr3
        movl $EFER, %ecx
        movl $LONG_MODE, %eax
        xorl %edx, %edx
        wrmsr
        lgdtl %cs:segments_place - begin
        lidtl %cs:gates_place - begin
        movl $PROTECTED_AND_PAGED, %eax
        movl %eax, %cr0
        ljmpl $CODE_SEGMENT, $ROM + wide - begin

        .code64
wide:   movl $0xd, %eax                 # Turn on every kind of register that the processor has.
        xorl %ecx, %ecx
        cpuid
        xorl %ecx, %ecx
        xsetbv
        movl $STACK_TOP, %esp
        movl $PROGRAM, %eax
        call *%rax
        movl $RETURNED, %eax
report: movq %rax, REPORT
        movq %cr2, %rax
        movq %rax, REPORT + 8
        xchgw %bx, %bx                  # Bochs's debugger takes over here.

        .balign HANDLER_BYTES
handlers:
        .set number, 0
        .rept EXCEPTIONS
        movl $number, %eax
        jmp report
        .balign HANDLER_BYTES
        .set number, number + 1
        .endr

gates:
        .set number, 0
        .rept EXCEPTIONS
        .word handlers - begin + number * HANDLER_BYTES, CODE_SEGMENT
        .word 0x8e00, ROM >> 16         # present, for an interrupt
        .quad 0
        .set number, number + 1
        .endr

segments:
        .quad 0, 0x00209b0000000000     # present, executable, 64 bits
segments_place:
        .word 2 * 8 - 1
        .long ROM + segments - begin
gates_place:
        .word EXCEPTIONS * 16 - 1
        .long ROM + gates - begin

        .code16
        .org 0xfff0                     # A processor starts here.
        ljmp $ROM >> 4, $0
        .org 0x10000

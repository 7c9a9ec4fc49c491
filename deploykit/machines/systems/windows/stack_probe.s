# Touches each page of a frame of %rax bytes, so that Windows grows the stack. MSVC's runtime has it under another name.
	.text
	.globl	___chkstk_ms
	.seh_proc ___chkstk_ms
___chkstk_ms:
	pushq	%rcx
	.seh_pushreg %rcx
	.seh_endprologue
	xorl	%ecx, %ecx
1:	subq	$4096, %rcx
	testb	%cl, 16(%rsp,%rcx)
	addq	%rax, %rcx
	jle	2f
	subq	%rax, %rcx
	jmp	1b
2:	popq	%rcx
	retq
	.seh_endproc

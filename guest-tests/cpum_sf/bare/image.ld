OUTPUT_FORMAT(binary)
SECTIONS {
	.image 0 : { *(.head) *(.text*) *(.rodata*) *(.data*) *(.bss*) }
	/DISCARD/ : { *(*) }
}
